"""Adapters outside a run: PEFT's folders, in and out, and merging into the frozen weights."""

import math
import re
from pathlib import Path
from typing import Any, get_args

import ml_dtypes  # noqa: F401  teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from common.config.keys import Settings, parse_settings
from common.config.schema import ModelConfig, Target
from common.errors import InputError
from common.files import read_json, write_json
from common.model.lora import adapted_matrices
from common.model.parameters import Kind, Parameter, StateReader, parameters, read_whole, with_zero_moments

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Options that say nothing about what the adapter computes. Any other must be off.
_HARMLESS = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "target_modules", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "layers_pattern", "ensure_weight_tying"),
)
_OFF: dict[str, tuple[Any, ...]] = {
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "orthogonal", "eva"),  # the others rewrite the base weights
}


def peft_settings(folder: Path) -> Settings:
    """`lora.rank`, `alpha` and `targets`."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"lora.init_from={folder} has no {CONFIG}; give a folder that PEFT saved")
    content = read_json(folder / CONFIG)
    if content.get("peft_type") != "LORA":
        raise InputError(f"{folder / CONFIG} has peft_type {content.get('peft_type')!r}; only LORA can be trained")
    for name, value in content.items():
        is_off = value in _OFF[name] if name in _OFF else not value
        if name not in _HARMLESS and not is_off:
            raise InputError(
                f"{folder / CONFIG} sets {name}={value!r:.100}, which changes the mathematics; merge that adapter "
                "with PEFT, and give the result as checkpoint.init_from"
            )
    asked = content.get("target_modules") or ["q_proj", "v_proj"]
    try:
        targets = [target for target in get_args(Target) if _is_target(f"model.layers.0.{_module(target)}", asked)]
        rank, alpha = content.get("r", 8), content.get("lora_alpha", 8)
        alpha *= math.sqrt(rank) if content.get("use_rslora") else 1
        if not (targets and rank):
            raise InputError("it adapts none of the blocks' projections")
        return parse_settings({"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets})
    except (InputError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{folder / CONFIG} cannot be used: {error}; check r, lora_alpha and target_modules") from None


def peft_reader(folder: Path, model: ModelConfig) -> StateReader:
    """PEFT itself only warns of tensors that do not fit."""
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}. A pickled adapter is never loaded: save it again with PEFT")
    try:
        found = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"cannot read {folder / WEIGHTS}: {error}; copy it again") from None
    expected = {_tensor_name(entry): entry.shape for entry in parameters(model) if entry.is_adapter}
    for name in sorted(found.keys() | expected.keys()):
        shape = found[name].shape if name in found else None
        if shape != expected.get(name):
            raise InputError(
                f"{folder / WEIGHTS} has {name} as {shape or 'missing'}, but this model needs "
                f"{expected.get(name, 'none')}; give an adapter of this base, on the same projections of every block"
            )
        if not np.isfinite(found[name]).all():
            raise InputError(f"{folder / WEIGHTS} holds NaN or infinity in {name}; use an earlier save")

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        values = found[_tensor_name(parameter)].ravel()[start:stop]
        return values.astype(np.promote_types(values.dtype, np.float32))

    return with_zero_moments(read)


def write_peft(folder: Path, read: StateReader, model: ModelConfig, dtype: str, base: str | None) -> None:
    adapters = [entry for entry in parameters(model) if entry.is_adapter]
    tensors = {_tensor_name(entry): read_whole(read, "weights", entry).astype(dtype) for entry in adapters}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    lora = model.lora
    adapted = {entry.leaf.split("_")[1] for entry in adapters}  # experts have none
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": [f"{target}_proj" for target in lora.targets if target in adapted],
    }
    write_json(folder / CONFIG, description)


def merged(read: StateReader, model: ModelConfig) -> StateReader:
    """Reads the model that has no adapters and computes the same."""
    table = {entry.name: entry for entry in parameters(model)}
    parts_of = adapted_matrices(model)

    def read_merged(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        values = read(kind, table.get(parameter.name, parameter), start, stop)
        if kind != "weights" or parameter.leaf not in parts_of:
            return values
        width = parameter.shape[1]
        first, last = start // width, -(-stop // width)
        changes = []
        row = 0
        for part in parts_of[parameter.leaf]:
            rows = range(part.rows)[max(0, first - row) : max(0, last - row)]
            row += part.rows
            if part.is_adapted and rows:
                a, b = (read_whole(read, kind, table[f"layers.{parameter.layer}.{leaf}"]) for leaf in (part.a, part.b))
                changes.append(model.lora.scale * b[rows.start : rows.stop] @ a)
            else:
                changes.append(np.zeros((len(rows), width), np.float32))
        return values + np.concatenate(changes).ravel()[start % width :][: stop - start]

    return read_merged


def _module(target: str) -> str:
    return f"{'self_attn' if target in ('q', 'k', 'v', 'o') else 'mlp'}.{target}_proj"


def _tensor_name(entry: Parameter) -> str:
    _, target, side = entry.leaf.split("_")
    return f"base_model.model.model.layers.{entry.layer}.{_module(target)}.lora_{side.upper()}.weight"


def _is_target(module: str, asked: str | list[str]) -> bool:
    """A text is a regular expression, and a list holds ends of names."""
    if isinstance(asked, str):
        return asked == "all-linear" or bool(re.fullmatch(asked, module))
    return any(module == end or module.endswith(f".{end}") for end in asked)

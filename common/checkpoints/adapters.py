"""Adapters outside a run: PEFT's folders, in and out, and merging into the frozen weights."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from common.config.keys import Settings, parse_settings
from common.config.schema import ModelConfig
from common.errors import InputError
from common.files import read_json, write_json
from common.model.families.base import Family, Wrapper
from common.model.lora import TOKEN_ROWS, token_slots, trained_tokens
from common.model.parameters import Adapter, Kind, Parameter, StateReader, read_whole, with_zero_moments
from common.model.parts.experts import SHARED
from common.model.table import parameters

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Options that say nothing about what the adapter computes. Any other must be off.
_HARMLESS = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "target_modules", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "layers_pattern", "ensure_weight_tying", "trainable_token_indices"),
)
_OFF: dict[str, tuple[Any, ...]] = {
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "orthogonal", "eva"),  # the others rewrite the base weights
}
_TOKEN_MODULES = {"embed": "embed_tokens", "head": "lm_head"}
_PREFIX = "base_model.model."
_PLAIN = Family()


class _Linear(NamedTuple):
    """One of transformers' that has an adapter. It is a part of our matrix, or the whole if the family stacks too."""

    module: str  # within its layer
    name: str  # of its tensors in a PEFT folder, without their endings
    shape: tuple[int, int]
    adapters: list[tuple[str, str, slice]]  # the names of our A and B, and the rows that they change


def peft_settings(folder: Path, family: Family = _PLAIN) -> Settings:
    """`lora.rank`, `alpha`, `targets` and `dropout`, and `tokens` if it has trained any."""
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
        modules = family.adaptable()
        adapted = [name for name in modules if _is_target(f"{family.layers}.0.{modules[name]}", asked, family)]
        targets = list(dict.fromkeys(name.removeprefix(SHARED) for name in adapted))
        rank, alpha = content.get("r", 8), content.get("lora_alpha", 8)
        alpha *= math.sqrt(rank) if content.get("use_rslora") else 1
        if not (targets and rank):
            raise InputError("it adapts none of the blocks' projections")
        settings = {"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets}
        settings["lora.dropout"] = content.get("lora_dropout") or 0
        if tokens := sorted(set().union(*_tokens_by_matrix(content).values())):
            settings["lora.tokens"] = tokens
        return parse_settings(settings)
    except (InputError, TypeError, ValueError, re.error) as error:
        raise InputError(
            f"{folder / CONFIG} cannot be used: {error}; check r, lora_alpha, lora_dropout, target_modules and "
            "trainable_token_indices"
        ) from None


def peft_reader(
    folder: Path, model: ModelConfig, base: StateReader, family: Family = _PLAIN, warn: Callable[[str], None] = print
) -> StateReader:
    """PEFT stores a token's whole row, so its change needs the `base`. A row that the folder lacks starts unchanged."""
    table = {entry.name: entry for entry in parameters(model)}
    tokens = _tokens_that_fit(folder, model)
    linears = list(_adapted(model, family))
    expected: dict[str, tuple[int, ...]] = {
        _rows_name(leaf, family): (len(ids), model.d_model) for leaf, ids in tokens.items()
    }
    for linear in linears:
        expected[f"{linear.name}.lora_A.weight"] = (model.lora.rank, linear.shape[1])
        expected[f"{linear.name}.lora_B.weight"] = (linear.shape[0], model.lora.rank)
    found = _of_the_text_model(folder, model, family, warn)
    _require_tensors(folder, found, expected)
    values = {}
    for linear in linears:
        for a, b, rows in linear.adapters:
            values[a], values[b] = found[f"{linear.name}.lora_A.weight"], found[f"{linear.name}.lora_B.weight"][rows]
    for leaf, ids in tokens.items():
        changes = values[TOKEN_ROWS[leaf]] = np.zeros(table[TOKEN_ROWS[leaf]].shape)
        trained = found[_rows_name(leaf, family)].astype(np.float64)
        changes[token_slots(model)[ids]] = trained - _rows(base, table[leaf], ids)

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        if parameter.name not in values:
            return np.zeros(stop - start, np.float32)
        part = values[parameter.name].ravel()[start:stop]
        return part.astype(np.promote_types(part.dtype, np.float32))

    return with_zero_moments(read)


def _of_the_text_model(
    folder: Path, model: ModelConfig, family: Family, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """PEFT adapts a vision tower too if its modules have the same names. Training on text leaves those at zero."""
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}. A pickled adapter is never loaded: save it again with PEFT")
    try:
        found = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"cannot read {folder / WEIGHTS}: {error}; copy it again") from None
    found = {family.as_written(name.removeprefix(_PREFIX)): values for name, values in found.items()}
    carried = {name for name in found if family.carries(name, model)}
    if learnt := [name for name in carried if ".lora_A." not in name and found[name].any()]:
        raise InputError(
            f"{folder / WEIGHTS} has trained {min(learnt)}, but {family.carried} is only carried; merge that adapter "
            "with PEFT, and give the result as checkpoint.init_from"
        )
    if carried:
        warn(f"the adapters of {folder} on {family.carried} are still zero, and are left out")
    return {_PREFIX + family.in_memory(name): values for name, values in found.items() if name not in carried}


def _require_tensors(folder: Path, found: dict[str, np.ndarray], expected: dict[str, tuple[int, ...]]) -> None:
    """PEFT itself only warns of tensors that do not fit."""
    for name in sorted(found.keys() | expected.keys()):
        shape = found[name].shape if name in found else None
        if shape != expected.get(name):
            raise InputError(
                f"{folder / WEIGHTS} has {name} as {shape or 'missing'}, but this model needs "
                f"{expected.get(name, 'none')}; give an adapter of this base, on the same projections of every block"
            )
        if not np.isfinite(found[name]).all():
            raise InputError(f"{folder / WEIGHTS} holds NaN or infinity in {name}; use an earlier save")


def _tokens_by_matrix(content: dict[str, Any]) -> dict[str, list[int]]:
    """In the order of the stored rows. A plain list is the embedding's, and a table goes by the ends of names."""
    asked = content.get("trainable_token_indices") or {}
    tokens = {}
    for end, ids in (asked if isinstance(asked, dict) else {"embed_tokens": asked}).items():
        leaves = [leaf for leaf, module in _TOKEN_MODULES.items() if module.endswith(end.rpartition(".")[2])]
        if len(leaves) != 1:
            raise InputError(f"it trains tokens of {end!r}, which is neither embed_tokens nor lm_head")
        if not all(type(token) is int for token in ids) or len(set(ids)) < len(ids):
            raise InputError(f"the tokens of {end} are not a list of different ids")
        tokens[leaves[0]] = ids
    return tokens


def _tokens_that_fit(folder: Path, model: ModelConfig) -> dict[str, list[int]]:
    tokens = _tokens_by_matrix(read_json(folder / CONFIG))
    if model.tie_embeddings and "head" in tokens and tokens.pop("head") != tokens.get("embed"):
        raise InputError(
            f"{folder / CONFIG} trains other tokens in the head than in the embedding, which this model ties; "
            "give an adapter whose trainable_token_indices are the same for both"
        )
    if left_out := set().union(*tokens.values()) - set(trained_tokens(model)):
        raise InputError(f"{folder} has trained the token {min(left_out)}, which lora.tokens lacks; drop that key")
    return tokens


def write_peft(
    folder: Path, read: StateReader, model: ModelConfig, dtype: str, base: str | None, family: Family = _PLAIN
) -> None:
    """`read` serves the frozen weights too."""
    table, lora = {entry.name: entry for entry in parameters(model)}, model.lora
    tensors: dict[str, np.ndarray] = {}
    ranks = {}
    for linear in _adapted(model, family):  # several adapters on one Linear make one of a higher rank
        a = np.concatenate([read_whole(read, "weights", table[name]) for name, _, _ in linear.adapters])
        b = np.zeros((linear.shape[0], len(a)), a.dtype)
        for (_, name, rows), columns in zip(linear.adapters, np.hsplit(b, len(linear.adapters)), strict=True):
            columns[rows] = read_whole(read, "weights", table[name])
        tensors |= {f"{linear.name}.lora_A.weight": a, f"{linear.name}.lora_B.weight": b}
        # To PEFT, the bare name of a shared expert's projection would mean the other experts too.
        ranks[linear.module if model.shared_expert_hidden else linear.module.rpartition(".")[2]] = len(a)
    ids = trained_tokens(model)
    with_rows = [leaf for leaf, changes in TOKEN_ROWS.items() if changes in table]
    for leaf in with_rows:
        changes = read_whole(read, "weights", table[TOKEN_ROWS[leaf]])
        tensors[_rows_name(leaf, family)] = _rows(read, table[leaf], ids) + changes
    save_file({name: values.astype(dtype) for name, values in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    only_text = rf"{re.escape(family.in_memory(family.layers))}\..*\.({'|'.join(ranks)})"
    description: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
        "target_modules": only_text if isinstance(family, Wrapper) else list(ranks),
    }
    if higher := {module: rank for module, rank in ranks.items() if rank != lora.rank}:
        description["rank_pattern"] = higher
        description["alpha_pattern"] = {module: lora.scale * rank for module, rank in higher.items()}
    if with_rows:  # PEFT lets a tied head follow the embedding
        description["trainable_token_indices"] = {_TOKEN_MODULES[leaf]: ids for leaf in with_rows}
    write_json(folder / CONFIG, description)


def merged(read: StateReader, model: ModelConfig) -> StateReader:
    """Reads the model that has no adapters and computes the same."""
    table = {entry.name: entry for entry in parameters(model)}

    def whole(name: str) -> np.ndarray:
        return read_whole(read, "weights", table[name])

    def changes(parameter: Parameter, first: int, last: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Which of these rows differ from the base's, and by how much."""
        if TOKEN_ROWS.get(parameter.name) in table:
            rows = np.array(trained_tokens(model))
            is_here = (first <= rows) & (rows < last)
            yield rows[is_here], whole(TOKEN_ROWS[parameter.name])[is_here]
        by_part = np.split(np.arange(parameter.shape[0]), np.cumsum(parameter.projection_rows))
        for adapter, rows in zip(parameter.adapters, by_part, strict=False):
            if adapter and (is_here := (first <= rows) & (rows < last)).any():
                a, b = (f"layers.{parameter.layer}.{leaf}" for leaf in adapter)
                yield rows[is_here], model.lora.scale * whole(b)[is_here] @ whole(a)

    def read_merged(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        parameter = table.get(parameter.name, parameter)
        if kind != "weights" or not (model.lora.rank and parameter.is_matrix):
            return read(kind, parameter, start, stop)
        width = parameter.size // parameter.shape[0]
        first, last = start // width, -(-stop // width)
        values = read(kind, parameter, first * width, last * width).reshape(-1, width)
        for rows, change in changes(parameter, first, last):
            values = values.astype(np.promote_types(values.dtype, change.dtype))
            values[rows - first] += change
        return values.ravel()[start % width :][: stop - start]

    return read_merged


def _rows(read: StateReader, entry: Parameter, ids: list[int]) -> np.ndarray:
    width = entry.shape[1]
    return np.array([read("weights", entry, row * width, (row + 1) * width) for row in ids]).reshape(-1, width)


def _adapted(model: ModelConfig, family: Family) -> Iterator[_Linear]:
    """PEFT knows no plugin's matrices."""
    stock = replace(model.lora, targets=tuple(target for target in model.lora.targets if target != "plugins"))
    modules = family.adaptable()
    for entry in parameters(replace(model, lora=stock)):
        by_module: dict[str, list[tuple[Adapter | None, int]]] = {}
        names = dict.fromkeys(entry.projections)
        for name, adapter, rows in zip(names, entry.adapters, entry.projection_rows, strict=False):
            if name in modules:
                by_module.setdefault(modules[name], []).append((adapter, rows))
        for module, parts in by_module.items():
            adapters, end = [], 0
            for adapter, rows in parts:
                if adapter:
                    a, b = (f"layers.{entry.layer}.{leaf}" for leaf in adapter)
                    adapters.append((a, b, slice(end, end + rows)))
                end += rows
            if adapters:
                name = _PREFIX + family.in_memory(f"{family.layers}.{entry.layer}.{module}")
                yield _Linear(module, name, (end, entry.shape[1]), adapters)


def _rows_name(leaf: str, family: Family) -> str:
    """Despite its name, that tensor holds whole rows."""
    return f"{_PREFIX}{family.in_memory(family.modules[leaf][0])}.token_adapter.trainable_tokens_delta"


def _is_target(module: str, asked: str | list[str], family: Family) -> bool:
    """A text is a regular expression, and a list holds ends of names. An older folder may go by the files' names."""
    names = (module, family.in_memory(module))
    if isinstance(asked, str):
        return asked == "all-linear" or any(re.fullmatch(asked, name) for name in names)
    return any(f".{name}".endswith(f".{end}") for name in names for end in asked)

"""Reads and writes adapters as PEFT's folders."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from common.checkpoints.tensor_files import NewTensor, copy_tensors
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
    "target_parameters",
)
_OFF: dict[str, tuple[Any, ...]] = {
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "orthogonal", "eva"),  # the others rewrite the base weights
}
_TOKEN_MODULES = {"embed": "embed_tokens", "head": "lm_head"}
# By our leaf, PEFT's target and the module of its tensors. It wraps the experts once for each, the first innermost.
_EXPERTS = {
    "experts_gate_up": ("mlp.experts.gate_up_proj", "mlp.experts.base_layer"),
    "experts_down": ("mlp.experts.down_proj", "mlp.experts"),
}
_FUSED = r".*\.gate_up_proj"  # in the patterns that PEFT adds when it is asked for the experts' gate_proj and up_proj
_PREFIX = "base_model.model."
_PLAIN = Family()


class _Linear(NamedTuple):
    """One of transformers' that has an adapter. It is a part of our matrix, or the whole if the family stacks too."""

    module: str  # within its layer
    name: str  # of its tensors in a PEFT folder, without their endings
    shape: tuple[int, int]  # of one expert, if it has them
    adapters: list[tuple[str, str, slice | np.ndarray]]  # the names of our A and B, and the rows that they change
    experts: int = 0

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The rows of A go by expert and then by rank, and the columns of B by rank and then by expert."""
        (rows, columns), inner = self.shape, rank * (self.experts or 1)
        return {f"{self.name}.lora_A.weight": (inner, columns), f"{self.name}.lora_B.weight": (rows, inner)}

    def from_peft(self, a: np.ndarray, b: np.ndarray, rank: int) -> Iterator[tuple[str, np.ndarray]]:
        """Zeros fill a lower rank up to ours. Being in both matrices, they never get a gradient."""
        count = self.experts or 1
        a, b = a.reshape(count, -1, self.shape[1]), b.reshape(self.shape[0], -1, count).transpose(2, 0, 1)
        spare = (0, rank - a.shape[1])
        for a_name, b_name, rows in self.adapters:
            yield a_name, np.pad(a, [(0, 0), spare, (0, 0)])
            yield b_name, np.ascontiguousarray(np.pad(b[:, rows], [(0, 0), (0, 0), spare]))

    def to_peft(self, whole: Callable[[str], np.ndarray], rank: int, dtype: str) -> list[NewTensor]:
        """Several adapters on one Linear make one of a higher rank."""
        count, parts = self.experts or 1, len(self.adapters)

        def joined_b() -> Iterator[np.ndarray]:
            b = np.zeros((self.shape[0], parts * rank, count), dtype)
            for (_, name, rows), columns in zip(self.adapters, np.hsplit(b, parts), strict=True):
                columns[rows] = whole(name).reshape(count, -1, rank).transpose(1, 2, 0)
            yield b

        a, b = self.shapes(parts * rank).items()
        return [NewTensor(*a, dtype, (whole(name) for name, _, _ in self.adapters)), NewTensor(*b, dtype, joined_b())]


def peft_settings(folder: Path, family: Family = _PLAIN) -> Settings:
    """`lora.rank`, `alpha`, `targets` and `dropout`, and `tokens` if it has trained any."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"lora.init_from={folder} has no {CONFIG}; give a folder that PEFT saved")
    content = read_json(folder / CONFIG)
    if content.get("peft_type") != "LORA":
        raise InputError(f"{folder / CONFIG} has peft_type {content.get('peft_type')!r}; only LORA can be trained")
    doubles = _doubles_gate_up(content)
    for name, value in content.items():
        is_off = value in _OFF[name] if name in _OFF else not value
        if not (name in _HARMLESS or is_off or (doubles and name in ("rank_pattern", "alpha_pattern"))):
            raise InputError(
                f"{folder / CONFIG} sets {name}={value!r:.100}, which changes the mathematics; merge that adapter "
                "with PEFT, and give the result as checkpoint.init_from"
            )
    try:
        of_experts = _expert_targets(content, family)
        asked = content.get("target_modules") or ([] if of_experts else ["q_proj", "v_proj"])
        modules = family.adaptable()
        adapted = [name for name in modules if _is_target(f"{family.layers}.0.{modules[name]}", asked, family)]
        targets = list(dict.fromkeys(name.removeprefix(SHARED) for name in adapted)) + of_experts
        rank, alpha = content.get("r", 8), content.get("lora_alpha", 8)
        if doubles:
            rank, alpha = 2 * rank, 2 * alpha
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
            f"{folder / CONFIG} cannot be used: {error}; check r, lora_alpha, lora_dropout, target_modules, "
            "target_parameters and trainable_token_indices"
        ) from None


def _expert_targets(content: dict[str, Any], family: Family) -> list[str]:
    names = [family.in_memory(f"{family.layers}.0.{target}") for target, _ in _EXPERTS.values()]
    asked = content.get("target_parameters") or []
    if others := [end for end in asked if not any(_is_target(name, [end], family) for name in names)]:
        raise InputError(f"it adapts the parameter {others[0]}, and only the experts of all layers can be")
    if asked and not all(_is_target(name, asked, family) for name in names):
        raise InputError("it adapts only one of the experts' gate_up_proj and down_proj, which go together here")
    return ["experts"] if asked else []


def _doubles_gate_up(content: dict[str, Any]) -> bool:
    """Whether the experts' gate and up have twice the rank of the rest, at the same scale."""
    rank, alpha = content.get("r"), content.get("lora_alpha")
    if not (isinstance(rank, int) and isinstance(alpha, int | float)) or content.get("use_rslora"):
        return False
    return (content.get("rank_pattern"), content.get("alpha_pattern")) == ({_FUSED: 2 * rank}, {_FUSED: 2 * alpha})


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
    rank = model.lora.rank
    usual_rank = rank // 2 if _doubles_gate_up(read_json(folder / CONFIG)) else rank
    for linear in linears:
        expected |= linear.shapes(rank if re.fullmatch(_FUSED, linear.module) else usual_rank)
    found = _of_the_text_model(folder, model, family, warn)
    _require_tensors(folder, found, expected)
    values: dict[str, np.ndarray] = {}
    for linear in linears:
        a, b = map(found.pop, linear.shapes(rank))
        values.update(linear.from_peft(a, b, rank))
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
    linears, ids = list(_adapted(model, family)), trained_tokens(model)
    with_rows = [leaf for leaf, changes in TOKEN_ROWS.items() if changes in table]

    def whole(name: str) -> np.ndarray:
        return read_whole(read, "weights", table[name])

    tensors = [tensor for linear in linears for tensor in linear.to_peft(whole, lora.rank, dtype)]
    for leaf in with_rows:
        rows = _rows(read, table[leaf], ids) + whole(TOKEN_ROWS[leaf])
        tensors.append(NewTensor(_rows_name(leaf, family), rows.shape, dtype, [rows]))
    copy_tensors(tensors, folder / WEIGHTS)
    ranks = {  # to PEFT, the bare name of an MLP's projection would mean the experts too
        linear.module if model.n_experts else linear.module.rpartition(".")[2]: lora.rank * len(linear.adapters)
        for linear in linears
        if not linear.experts
    }
    only_text = rf"{re.escape(family.in_memory(family.layers))}\..*\.({'|'.join(ranks)})"
    description: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
        "target_modules": only_text if ranks and isinstance(family, Wrapper) else list(ranks),
    }
    if of_experts := sorted({linear.module for linear in linears if linear.experts}):
        description["target_parameters"] = of_experts
    if higher := {module: rank for module, rank in ranks.items() if rank != lora.rank}:
        description["rank_pattern"] = higher
        description["alpha_pattern"] = {module: lora.scale * rank for module, rank in higher.items()}
    if with_rows:  # PEFT lets a tied head follow the embedding
        description["trainable_token_indices"] = {_TOKEN_MODULES[leaf]: ids for leaf in with_rows}
    write_json(folder / CONFIG, description)


def _rows(read: StateReader, entry: Parameter, ids: list[int]) -> np.ndarray:
    width = entry.shape[1]
    return np.array([read("weights", entry, row * width, (row + 1) * width) for row in ids]).reshape(-1, width)


def _adapted(model: ModelConfig, family: Family) -> Iterator[_Linear]:
    """PEFT knows no plugin's matrices."""
    stock = replace(model.lora, targets=tuple(target for target in model.lora.targets if target != "plugins"))
    modules = family.adaptable()
    for entry in parameters(replace(model, lora=stock)):
        if entry.experts and entry.adapters:
            yield _of_experts(entry, family)
        by_module: dict[str, list[tuple[Adapter | None, int]]] = {}
        names = dict.fromkeys(entry.projections)
        for name, adapter, rows in zip(names, entry.adapters, entry.projection_rows, strict=False):
            if name in modules:
                by_module.setdefault(modules[name], []).append((adapter, rows))
        for module, parts in by_module.items():
            adapters: list[tuple[str, str, slice | np.ndarray]] = []
            end = 0
            for adapter, rows in parts:
                if adapter:
                    a, b = (f"layers.{entry.layer}.{leaf}" for leaf in adapter)
                    adapters.append((a, b, slice(end, end + rows)))
                end += rows
            if adapters:
                name = _PREFIX + family.in_memory(f"{family.layers}.{entry.layer}.{module}")
                yield _Linear(module, name, (end, entry.shape[1]), adapters)


def _of_experts(entry: Parameter, family: Family) -> _Linear:
    (target, module), order = _EXPERTS[entry.leaf], family.expert_rows(entry)
    name = _PREFIX + family.in_memory(f"{family.layers}.{entry.layer}.{module}")
    a, b = (f"layers.{entry.layer}.{leaf}" for leaf in entry.adapters[0] or ())
    return _Linear(target, name, (len(order), entry.shape[1]), [(a, b, order.argsort())], entry.experts)


def _rows_name(leaf: str, family: Family) -> str:
    """Despite its name, that tensor holds whole rows."""
    return f"{_PREFIX}{family.in_memory(family.modules[leaf][0])}.token_adapter.trainable_tokens_delta"


def _is_target(module: str, asked: str | list[str], family: Family) -> bool:
    """A text is a regular expression, and a list holds ends of names. An older folder may go by the files' names."""
    names = (module, family.in_memory(module))
    if isinstance(asked, str):
        return asked == "all-linear" or any(re.fullmatch(asked, name) for name in names)
    return any(f".{name}".endswith(f".{end}") for name in names for end in asked)

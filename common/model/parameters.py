"""The parameter table. Both models, the initial weights, the optimizers and the checkpoints are built from it."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from common.config.schema import Group, ModelConfig, OptimConfig
from common.errors import InputError
from common.model.layers import PLAIN, LayerKind, layer_kinds, stock_kinds
from common.model.lora import TOKEN_ROWS, adapted_matrices, trained_tokens
from common.plugins import through_plugins

INIT_STD = 0.02
FROZEN = "@frozen"
BIAS = "_bias"  # after the name of its matrix
_INIT_BLOCK = 2**16

Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")
KINDS: tuple[Kind, ...] = ("weights", *MOMENTS)
OPTIMIZERS = ("adamw", "muon")

_MATRIX: dict[str, Any] = {"init": "normal", "decays": True, "cut_by_fsdp": True}
_GAIN: dict[str, Any] = {"init": "ones", "decays": False, "cut_by_fsdp": False}


@dataclass(frozen=True)
class Parameter:
    """One row of the table. `matrix` and `gain` make the usual ones."""

    leaf: str  # its attribute in the block or in the model
    shape: tuple[int, ...]  # a Linear is (out, in)
    group: Group | None = None  # the precision group; None is never bf16
    layer: int | None = None
    # Where one of the next three is left out, it is that of a `matrix` or a `gain` of this shape.
    init: Literal["normal", "ones", "zeros", "uniform"] | None = None
    decays: bool | None = None
    cut_by_fsdp: bool | None = None  # along its first axis; otherwise every rank computes with its own whole copy
    optimizer: str = "adamw"  # under optim.kind=muon; otherwise AdamW takes all
    trains: bool = True  # False: it has no gradient, master or moments, and no checkpoint holds it
    stack_row: int | None = field(default=None, compare=False)  # among the layers that have this slot
    parts: tuple[int, ...] = ()  # the rows of each projection that is stacked in it; none: it is one
    std: float | None = field(default=None, compare=False)  # of a normal start; None: INIT_STD
    ends_branch: bool = False  # its output joins the residual stream, so depth scaling applies to it
    tp_axis: int | None = None  # parallel.tp cuts the rows of each part (0), or the columns (1). None: it stays whole
    experts: int = 0  # that are stacked in it by rows; parallel.ep deals them out
    slice: "Slice | None" = None  # where this is only what one rank computes with

    def __post_init__(self) -> None:
        usual = _MATRIX if self.is_matrix else _GAIN
        for name, value in (usual | {"stack_row": self.layer or 0}).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    @property
    def part_rows(self) -> tuple[int, ...]:
        return self.parts or self.shape[:1]

    @property
    def name(self) -> str:
        return self.leaf if self.layer is None else f"layers.{self.layer}.{self.leaf}"

    @property
    def whole(self) -> "Parameter":
        return self.slice.whole if self.slice else self

    @property
    def slice_number(self) -> int:
        return self.slice.number if self.slice else 0

    @property
    def stored_name(self) -> str:
        return f"{self.name}#{self.slice.number}" if self.slice else self.name

    @property
    def slot(self) -> str:
        """JAX stacks a leaf over the layers. The frozen ones, which it stores in another way, make a second stack."""
        return self.leaf if self.trains else self.leaf + FROZEN

    @property
    def is_adapter(self) -> bool:
        return self.leaf.startswith("lora_")

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1


class Slice(NamedTuple):
    """One of `ep` x `tp` equal slices of a parameter. common/model/slices.py makes them."""

    whole: Parameter
    ep: int
    tp: int
    number: int


# Elements `start` to `stop` of a flattened parameter, or of one of its moments. Every way to start a run is one of
# these, so a backend has a single way to load, and a rank reads only what it holds.
StateReader = Callable[[Kind, Parameter, int, int], np.ndarray]


def matrix(leaf: str, rows: int, columns: int, group: Group | None = None) -> Parameter:
    return Parameter(leaf, (rows, columns), group, **_MATRIX, optimizer="muon")


def gain(leaf: str, size: int) -> Parameter:
    return Parameter(leaf, (size,), **_GAIN)


def block_parameters(model: ModelConfig, kind: LayerKind = PLAIN) -> list[Parameter]:
    block = through_plugins("block_parameters", _stock_block(model, kind.experts), model, replace(kind, frozen=()))
    if model.lora.rank:
        block = [replace(entry, trains=False) for entry in block] + _adapters(model, block)
    return [replace(entry, trains=False) if _is_named(entry.leaf, kind.frozen) else entry for entry in block]


def parameters(model: ModelConfig) -> list[Parameter]:
    """In the order of the forward pass."""
    kinds = layer_kinds(model)
    by_kind = {kind: block_parameters(model, kind) for kind in set(kinds)}
    _require_stackable(list(by_kind.values()))
    table = []
    for entry in _around_blocks(model, [by_kind[kind] for kind in kinds]):
        table += _as_tuned(entry, model) if entry.layer is None else [entry]
    return table


def trained(model: ModelConfig) -> list[Parameter]:
    return [entry for entry in parameters(model) if entry.trains]


def rule_for(entry: Parameter, optim: OptimConfig) -> str:
    takes_muon = optim.kind == entry.optimizer == "muon" and entry.layer is not None and len(entry.shape) == 2
    return "muon" if takes_muon else "adamw"


def head_trains(model: ModelConfig) -> bool:
    return not (model.lora.rank or _is_named("embed" if model.tie_embeddings else "head", model.freeze))


def check_frozen(model: ModelConfig) -> None:
    table = parameters(model)
    for pattern in model.freeze:
        if not any(
            not entry.trains and _is_named(entry.name, [pattern, f"{pattern}.*"], entry.leaf) for entry in table
        ):
            names = ", ".join(entry.name for entry in table if not entry.layer)
            raise InputError(f"train.freeze={pattern} matches no parameter; they are named like {names}")
    if not any(entry.trains for entry in table):
        raise InputError("every parameter is frozen, so nothing would train; shorten train.freeze")


def _is_named(name: str, patterns: Sequence[str], leaf: str = "") -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(leaf, pattern) for pattern in patterns)


def _as_tuned(entry: Parameter, model: ModelConfig) -> list[Parameter]:
    """A parameter outside the blocks, and the changes to its rows of `lora.tokens`. Every rank has all of those."""
    rows = [replace(entry, trains=False) if model.lora.rank else entry]
    if entry.leaf in TOKEN_ROWS and (ids := trained_tokens(model)):
        shape = (len(ids), model.d_model)
        rows.append(Parameter(TOKEN_ROWS[entry.leaf], shape, entry.group, init="zeros", cut_by_fsdp=False))
    return [replace(row, trains=False) if _is_named(row.leaf, model.freeze) else row for row in rows]


def _adapters(model: ModelConfig, block: list[Parameter]) -> list[Parameter]:
    """B starts at zero, so a new adapter changes nothing. They are too small to be worth FSDP's gathers."""
    rank = model.lora.rank
    parts_of = adapted_matrices(model)
    rows = []
    for entry in block:
        for part in parts_of.get(entry.leaf, ()):
            if part.is_adapted:
                a = matrix(part.a, rank, entry.shape[1], entry.group)
                b = matrix(part.b, part.rows, rank, entry.group)
                # The one that has the axis which parallel.tp cuts in the matrix is cut alike.
                rows.append(replace(a, init="uniform", cut_by_fsdp=False, tp_axis=1 if entry.tp_axis == 1 else None))
                rows.append(replace(b, init="zeros", cut_by_fsdp=False, tp_axis=0 if entry.tp_axis == 0 else None))
    return rows


def stock_parameters(model: ModelConfig) -> list[Parameter]:
    """As without any plugin."""
    return _around_blocks(model, [_stock_block(model, kind.experts) for kind in stock_kinds(model)])


def _stock_block(model: ModelConfig, has_experts: bool = False) -> list[Parameter]:
    """Projections that share an input are stacked into one matrix: q over k over v, and gate over up."""
    width = model.d_model
    queries = model.n_heads * model.head_dim
    keys = model.n_kv_heads * model.head_dim
    head_norms = [gain("q_norm", model.head_dim), gain("k_norm", model.head_dim)] if model.qk_norm else []

    def from_stream(leaf: str, parts: tuple[int, ...], group: Group) -> list[Parameter]:
        return with_bias(replace(matrix(leaf, sum(parts), width, group), parts=parts, tp_axis=0))

    def into_stream(leaf: str, columns: int, group: Group) -> list[Parameter]:
        return with_bias(replace(matrix(leaf, width, columns, group), ends_branch=True, tp_axis=1))

    def with_bias(entry: Parameter) -> list[Parameter]:
        bias = replace(gain(entry.leaf + BIAS, entry.shape[0]), init="zeros", parts=entry.parts)
        bias = replace(bias, tp_axis=0 if entry.tp_axis == 0 else None)
        return [entry, bias] if entry.group in model.biases else [entry]

    mlp = [*from_stream("gate_up", (model.ffn_hidden,) * 2, "mlp"), *into_stream("down", model.ffn_hidden, "mlp")]
    return [
        gain("attn_norm", width),
        *from_stream("qkv", (queries, keys, keys), "qkv"),
        *head_norms,
        *into_stream("wo", queries, "wo"),
        gain("mlp_norm", width),
        *(_experts(model) if has_experts else mlp),
    ]


def _experts(model: ModelConfig) -> list[Parameter]:
    """Each expert's matrices lie under those of the one before. The router stays in fp32, since it decides."""
    count, width, hidden = model.n_experts, model.d_model, model.expert_width
    gate_up = matrix("experts_gate_up", count * 2 * hidden, width, "mlp")
    down = matrix("experts_down", count * width, hidden, "mlp")
    return [
        Parameter("router", (count, width), cut_by_fsdp=False),
        replace(gate_up, parts=(hidden,) * 2 * count, tp_axis=0, experts=count),
        replace(down, parts=(width,) * count, tp_axis=1, experts=count, ends_branch=True),
    ]


def _around_blocks(model: ModelConfig, blocks: list[list[Parameter]]) -> list[Parameter]:
    # The embedding and the head serve at both ends of every pass, so FSDP could never let go of them.
    table = [replace(matrix("embed", model.vocab_size, model.d_model), tp_axis=0, cut_by_fsdp=False)]
    stacked: Counter[str] = Counter()
    for layer, block in enumerate(blocks):
        table += [replace(entry, layer=layer, stack_row=stacked[entry.slot]) for entry in block]
        stacked.update(entry.slot for entry in block)
    table.append(gain("final_norm", model.d_model))
    if not model.tie_embeddings:
        table.append(replace(matrix("head", model.vocab_size, model.d_model, "head"), tp_axis=0, cut_by_fsdp=False))
    if model.init_std or model.init_depth_scaling:
        return [replace(entry, std=entry.std or _initial_std(entry, model)) for entry in table]
    return table


def _initial_std(entry: Parameter, model: ModelConfig) -> float:
    """With depth scaling, as in GPT-2, the sum of the 2 x n_layers branches starts at one size at any depth."""
    branches = 2 * model.n_layers if model.init_depth_scaling and entry.ends_branch else 1
    return (model.init_std or INIT_STD) / math.sqrt(branches)


def _require_stackable(blocks: list[list[Parameter]]) -> None:
    first: dict[str, Parameter] = {}
    for block in blocks:
        leaves = [entry.leaf for entry in block]
        for entry in block:
            if first.setdefault(entry.slot, entry) != entry or leaves.count(entry.leaf) > 1:
                raise InputError(f"the parameter {entry.leaf} has two different meanings; give each its own name")
            if entry.optimizer not in OPTIMIZERS or not entry.leaf.isidentifier():
                raise InputError(f"the parameter {entry.leaf} needs a Python name, and an optimizer of {OPTIMIZERS}")


def initial_state(seed: int) -> StateReader:
    """The values depend on the seed and the parameter's name alone, so every mesh and backend starts alike."""

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        if parameter.init in ("ones", "zeros"):
            return np.full(stop - start, parameter.init == "ones", np.float32)
        name_key = int.from_bytes(hashlib.sha256(parameter.name.encode()).digest()[:8], "little")
        if parameter.init == "uniform":  # within 1 / sqrt(inputs), as PEFT starts an adapter
            values = np.random.default_rng((seed, name_key)).uniform(-1, 1, parameter.size)[start:stop]
            return (values / math.sqrt(parameter.shape[-1])).astype(np.float32)
        # A generator for each block, so that a shard costs only its own size.
        blocks = [
            np.random.default_rng((seed, name_key, block)).standard_normal(_INIT_BLOCK, np.float32)
            for block in range(start // _INIT_BLOCK, (stop - 1) // _INIT_BLOCK + 1)
        ]
        return (parameter.std or INIT_STD) * np.concatenate(blocks)[start % _INIT_BLOCK :][: stop - start]

    return with_zero_moments(read)


def with_zero_moments(read: StateReader) -> StateReader:
    def read_weights(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        return read(kind, parameter, start, stop) if kind == "weights" else np.zeros(stop - start, np.float32)

    return read_weights


def read_whole(read: StateReader, kind: Kind, parameter: Parameter) -> np.ndarray:
    return read(kind, parameter, 0, parameter.size).reshape(parameter.shape)


def stack_name(parameter: Parameter) -> str:
    """JAX stacks a block's parameter over the layers, and stores it under this name."""
    return parameter.slot if parameter.layer is None else f"layers.{parameter.slot}"

"""A row of the parameter table, which says everything about a weight. table.py puts the rows together."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from common.config.schema import Group, OptimConfig

FROZEN = "@frozen"
BIAS = "_bias"  # after the name of its matrix

Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")
KINDS: tuple[Kind, ...] = ("weights", *MOMENTS)
OPTIMIZERS = ("adamw", "muon")

_MATRIX: dict[str, Any] = {"init": "normal", "decays": True, "cut_by_fsdp": True}
_GAIN: dict[str, Any] = {"init": "ones", "decays": False, "cut_by_fsdp": False}


class Adapter(NamedTuple):
    """The leaves of LoRA's two thin matrices."""

    a: str
    b: str


@dataclass(frozen=True)
class Parameter:
    """`matrix` and `gain` make the usual ones."""

    leaf: str  # its attribute in the block or in the model
    shape: tuple[int, ...]  # a Linear is (out, in)
    group: Group | None = None  # the precision group; None is never bf16
    layer: int | None = None
    # Where one of the next three is left out, it is that of a `matrix` or a `gain` of this shape.
    init: Literal["normal", "ones", "zeros", "uniform", "log_rates", "steps"] | None = None
    decays: bool | None = None
    cut_by_fsdp: bool | None = None  # along its first axis; otherwise every rank computes with its own whole copy
    optimizer: str = "adamw"  # under optim.kind=muon; otherwise AdamW takes all
    trains: bool = True  # False: it has no gradient, master or moments, and no checkpoint holds it
    stack_row: int | None = field(default=None, compare=False)  # among the layers that have this slot
    parts: tuple[int, ...] = ()  # the rows of each projection that is stacked in it; none: it is one
    std: float | None = field(default=None, compare=False)  # of a normal start; None: the usual one
    ends_branch: bool = False  # its output joins the residual stream, so depth scaling applies to it
    tp_axis: int | None = None  # parallel.tp cuts the rows of each part (0), or the columns (1). None: it stays whole
    experts: int = 0  # that are stacked in it by rows; parallel.ep deals them out
    slice: "Slice | None" = None  # where this is only what one rank computes with
    # What `linear` adds to its product.
    bias: str | None = field(default=None, compare=False)  # a leaf
    projections: tuple[str, ...] = ()  # what lora.targets calls each part; neighbours of one name are one
    adapters: tuple[Adapter | None, ...] = field(default=(), compare=False)  # of each projection, if any has one

    def __post_init__(self) -> None:
        usual = _MATRIX if self.is_matrix else _GAIN
        for name, value in (usual | {"stack_row": self.layer or 0}).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    @property
    def part_rows(self) -> tuple[int, ...]:
        return self.parts or self.shape[:1]

    @property
    def projection_parts(self) -> list[tuple[int, ...]]:
        """The rows of each projection's parts."""
        by_name: dict[object, tuple[int, ...]] = {}  # a plain loop, which PyTorch's compiler can follow
        for name, rows in zip(self.projections or range(len(self.part_rows)), self.part_rows, strict=True):
            by_name[name] = (*by_name.get(name, ()), rows)
        return list(by_name.values())

    @property
    def projection_rows(self) -> list[int]:
        return [sum(parts) for parts in self.projection_parts]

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

    @property
    def leaves_of_linear(self) -> list[str]:
        """Its own, its bias's and its adapters'."""
        biases = [self.bias] if self.bias else []
        return [self.leaf, *biases, *(leaf for adapter in self.adapters if adapter for leaf in adapter)]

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
    return Parameter(leaf, (rows, columns), group, optimizer="muon", tp_axis=0)


def gain(leaf: str, size: int) -> Parameter:
    return Parameter(leaf, (size,))


def rule_for(entry: Parameter, optim: OptimConfig) -> str:
    takes_muon = optim.kind == entry.optimizer == "muon" and entry.layer is not None and len(entry.shape) == 2
    return "muon" if takes_muon else "adamw"


def with_zero_moments(read: StateReader) -> StateReader:
    def read_weights(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        return read(kind, parameter, start, stop) if kind == "weights" else np.zeros(stop - start, np.float32)

    return read_weights


def read_whole(read: StateReader, kind: Kind, parameter: Parameter) -> np.ndarray:
    return read(kind, parameter, 0, parameter.size).reshape(parameter.shape)


def stack_name(parameter: Parameter) -> str:
    """JAX stacks a block's parameter over the layers, and stores it under this name."""
    return parameter.slot if parameter.layer is None else f"layers.{parameter.slot}"

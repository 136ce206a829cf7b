"""Sets of one rank's parameters, and their sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from common.config.schema import Config, ModelConfig
from common.mesh.layout import OF_EXPERTS, Layout
from common.mesh.pipeline import Stage
from common.model.cache import cached_by_plugins
from common.model.parameters import Parameter
from common.model.precision import BYTES, Precision
from common.model.slices import Split, first_slices


@dataclass(frozen=True)
class Weights:
    precision: Precision
    is_fsdp: bool
    shards: int  # the ranks that split a parameter's state
    expert_shards: int
    rows: tuple[Parameter, ...] = ()

    def where(self, test: Callable[[Parameter], object]) -> "Weights":
        return replace(self, rows=tuple(filter(test, self.rows)))

    @cached_property
    def trained(self) -> "Weights":
        return self.where(lambda row: row.trains)

    @cached_property
    def frozen(self) -> "Weights":
        return self.where(lambda row: not row.trains)

    @cached_property
    def cut(self) -> "Weights":
        """By FSDP."""
        return self.where(lambda row: self.is_fsdp and row.cut_by_fsdp)

    @cached_property
    def whole(self) -> "Weights":
        return self.where(lambda row: not (self.is_fsdp and row.cut_by_fsdp))

    @cached_property
    def narrow(self) -> "Weights":
        """Those that compute in another type than their masters have."""
        return self.where(lambda row: self.precision.dtype(row.group) != self.precision.wide)

    @cached_property
    def experts(self) -> "Weights":
        return self.where(lambda row: row.experts)

    @cached_property
    def largest_block(self) -> "Weights":
        by_layer = groupby(self.rows, lambda row: row.layer)
        blocks = (replace(self, rows=tuple(rows)) for layer, rows in by_layer if layer is not None)
        return max(blocks, key=lambda block: block.elements, default=replace(self, rows=()))

    @cached_property
    def elements(self) -> int:
        return sum(row.size for row in self.rows)

    @property
    def sharded(self) -> float:
        """The elements whose state one rank keeps."""
        return (self.elements - self.experts.elements) / self.shards + self.experts.elements / self.expert_shards

    @cached_property
    def nbytes(self) -> int:
        """In the types that they compute in."""
        return sum(row.size * BYTES[self.precision.dtype(row.group)] for row in self.rows)

    @property
    def resting_bytes(self) -> float:
        """Likewise, while FSDP has gathered none of them."""
        return self.whole.nbytes + self.cut.nbytes / self.shards


def weights_of(config: Config, layout: Layout, stage: Stage, device: str = "cuda") -> Weights:
    """All that a rank of this stage computes with."""
    precision, is_fsdp = Precision.of(config.precision, device), config.parallel.sharding == "fsdp"
    empty = Weights(precision, is_fsdp, layout.shard_size, layout.size_of(OF_EXPERTS.shard))
    return _filled(empty, config.model, layout.split, stage)


@cached_by_plugins
def _filled(empty: Weights, model: ModelConfig, split: Split, stage: Stage) -> Weights:
    return replace(empty, rows=tuple(filter(stage.holds, first_slices(model, split))))

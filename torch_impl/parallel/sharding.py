"""Gives the model's parameters their memory, under ZeRO-1 or FSDP."""

from collections.abc import Sequence

from torch import Tensor

from common.config.schema import Config
from common.mesh.layout import Holders, Layout
from common.model.parameters import Parameter
from common.step.choices import sums_on_host
from torch_impl.host import Host
from torch_impl.model import Transformer
from torch_impl.optimizer import Sharding
from torch_impl.parallel.host_sums import HostSums
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.zero1 import Zero1


def shard(
    model: Transformer, table: Sequence[Parameter], config: Config, layout: Layout, mesh: Mesh, host: Host
) -> Sharding:
    precision, parallel = model.runtime.precision, config.parallel
    if sums_on_host(config):
        return HostSums(model, table, host, precision, parallel)

    def zero1(entries: Sequence[Parameter]) -> Sharding:
        alike: dict[tuple[Holders, bool], list[Parameter]] = {}
        for entry in entries:
            alike.setdefault((layout.holders(entry), model.stage.shares(entry)), []).append(entry)
        parts = [
            (_AtBothEnds if is_shared else Zero1)(model, some, mesh.of(holders), precision, parallel)
            for (holders, is_shared), some in alike.items()
        ]
        return parts[0] if len(parts) == 1 else _Together(parts)

    if parallel.sharding == "fsdp" and mesh.shard.size > 1:
        from torch_impl.parallel.fsdp import Fsdp  # slow to import

        return Fsdp(model, table, mesh, precision, zero1, narrow=config.speed.offload_optimizer)
    return zero1(table)


class _AtBothEnds(Zero1):
    """A tied embedding under pp. It is sharded by itself, so both stages cut it alike, and add up their shares."""

    def reduce(self) -> list[Tensor]:
        gradients = super().reduce()
        for wait in [self._mesh.ends.all_reduce(gradient, "the tied embedding") for gradient in gradients]:
            wait()
        return gradients


class _Together:
    """Parameters with different holders are sharded apart."""

    def __init__(self, parts: Sequence[Sharding]) -> None:
        self._parts = parts
        self.pieces = [piece for part in parts for piece in part.pieces]
        self.frozen = [piece for part in parts for piece in part.frozen]

    def before_backward(self, first: bool, last: bool) -> None:
        for part in self._parts:
            part.before_backward(first, last)

    def reduce(self) -> list[Tensor]:
        return [gradient for part in self._parts for gradient in part.reduce()]

    def gather(self) -> None:
        for part in self._parts:
            part.gather()

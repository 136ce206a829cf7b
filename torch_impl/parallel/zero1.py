"""ZeRO-1 (Rajbhandari et al. 2020): every rank computes with all the weights, and updates only its share of them.

AdamW's fp32 master weights and two moments take six times the memory of the bf16 weights, and no rank needs them
whole. So the weights lie end to end in one flat buffer, and their gradients in another. Both are cut into buckets, and
each bucket into equal shares, whatever parameters those fall across:

    weights    | embed       | qkv   | wo | gate_up     | down  |
    buckets    |            0           |            1           |
    owner      |   rank 0   |  rank 1   |   rank 0   |  rank 1   |

1. In the last micro-batch's backward pass, each bucket's reduce-scatter starts as soon as its gradients are complete.
   It leaves each rank the sum over all ranks of its own share.
2. Each rank updates the masters of its shares.
3. An all-gather gives every rank the new weights.

That moves as many bytes as one all-reduce. With shard groups of one rank, it is plain data parallelism.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from common.config.schema import ParallelConfig
from common.model.buckets import FlatGroup, flat_groups
from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl.optimizer import Piece
from torch_impl.parallel.group import Wait
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.symmetric import buffer_allocator


@dataclass(eq=False)
class Bucket:
    weights: Tensor
    gradients: Tensor  # summed over the micro-batches, in fp32 or wider
    wire: Tensor  # the gradients in the type that crosses ranks; the same memory where that is their own
    mine: slice
    members: set[Parameter] = field(default_factory=set)


class Zero1:
    def __init__(
        self, model: nn.Module, table: Sequence[Parameter], mesh: Mesh, precision: Precision, config: ParallelConfig
    ) -> None:
        self._mesh = mesh
        self._overlap = config.overlap_reduce
        self.frozen = [place_whole(model, entry, precision, mesh.device) for entry in table if not entry.trains]
        table = [entry for entry in table if entry.trains]
        self.pieces: list[Piece] = []
        self._gradients: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._buckets_of: dict[Parameter, list[Bucket]] = {parameter: [] for parameter in table}
        self._awaited: dict[Bucket, set[Parameter]] = {}
        self._reducing: dict[Bucket, Wait] = {}
        self._allocate = buffer_allocator(mesh, config.symmetric_memory)
        for group in flat_groups(table, precision, config.bucket_mb, mesh.shard.size):
            self._add_group(model, group, precision)

    def before_backward(self, first: bool, last: bool) -> None:
        if first and self._buckets:
            torch._foreach_zero_([bucket.gradients for bucket in self._buckets])
        self._awaited = {bucket: set(bucket.members) for bucket in self._buckets} if last and self._overlap else {}

    def reduce(self) -> list[Tensor]:
        mesh = self._mesh
        for bucket in reversed(self._buckets):
            if bucket not in self._reducing:
                self._start_reduction(bucket)
        reducing, self._reducing = self._reducing, {}
        for wait in reducing.values():
            wait()
        if mesh.shard.size > 1:
            for wait in [mesh.replica.all_reduce(bucket.wire[bucket.mine], "gradients") for bucket in self._buckets]:
                wait()
        for bucket in self._buckets:
            _convert(bucket.wire[bucket.mine], bucket.gradients[bucket.mine])
        return self._gradients

    def gather(self) -> None:
        shard = self._mesh.shard
        for wait in [shard.all_gather(one.weights, one.weights[one.mine], "weights") for one in self._buckets]:
            wait()

    def _add_group(self, model: nn.Module, group: FlatGroup, precision: Precision) -> None:
        allocate: Callable[[str], Tensor] = partial(self._allocate, group.buckets[-1].stop)
        weights = allocate(group.dtype)
        gradients = allocate(precision.wide)
        crosses_narrower = precision.reduce != precision.wide and self._mesh.stage.size > 1
        wire = allocate(precision.reduce) if crosses_narrower else gradients
        for parameter, offset in group.offsets.items():
            span = slice(offset, offset + parameter.size)
            # `data` gives each weight a version counter of its own.
            weight = nn.Parameter(weights[span].view(parameter.shape).data)
            weight.register_post_accumulate_grad_hook(partial(self._accumulate, parameter, gradients[span]))
            set_parameter(model, parameter, weight)
        for whole in group.buckets:
            owned = group.owned(whole, self._mesh.shard.index)
            span = slice(whole.start, whole.stop)
            mine = slice(owned.start - whole.start, owned.stop - whole.start)
            bucket = Bucket(weights[span], gradients[span], wire[span], mine)
            self._buckets.append(bucket)
            for parameter, _ in group.overlaps(whole):
                bucket.members.add(parameter)
                self._buckets_of[parameter].append(bucket)
            for parameter, part in group.overlaps(owned):
                start = part.start - group.offsets[parameter]
                self.pieces.append(Piece(parameter, start, weights[part.start : part.stop]))
                self._gradients.append(gradients[part.start : part.stop])

    def _accumulate(self, parameter: Parameter, total: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        total.view(parameter.shape).add_(weight.grad)
        weight.grad = None
        if self._awaited:
            for bucket in reversed(self._buckets_of[parameter]):
                self._awaited[bucket].remove(parameter)
                if not self._awaited[bucket]:
                    self._start_reduction(bucket)

    def _start_reduction(self, bucket: Bucket) -> None:
        _convert(bucket.gradients, bucket.wire)
        if self._mesh.shard.size > 1:
            self._reducing[bucket] = self._mesh.shard.reduce_scatter(bucket.wire[bucket.mine], bucket.wire, "gradients")
        else:
            self._reducing[bucket] = self._mesh.replica.all_reduce(bucket.wire, "gradients")


def set_parameter(model: nn.Module, entry: Parameter, values: nn.Parameter) -> None:
    model.get_submodule(entry.name.rpartition(".")[0]).register_parameter(entry.leaf, values)


def place_whole(model: nn.Module, entry: Parameter, precision: Precision, device: torch.device) -> Piece:
    """Only in the type that it computes in. Returns where to load it."""
    values = torch.empty(entry.shape, dtype=getattr(torch, precision.dtype(entry.group)), device=device)
    set_parameter(model, entry, nn.Parameter(values, requires_grad=entry.trains))
    return Piece(entry, 0, values.view(-1))


def _convert(source: Tensor, target: Tensor) -> None:
    """Between two views that are the same memory whenever they have the same type."""
    if source.dtype != target.dtype:
        target.copy_(source)

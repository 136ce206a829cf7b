"""FSDP2: each block's matrices exist whole only while the block runs."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from common.errors import InputError
from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl.model import Transformer
from torch_impl.optimizer import Piece, Sharding
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.watched import watch_collectives
from torch_impl.parallel.zero1 import set_parameter


class Fsdp:
    """ZeRO-1 keeps the rest: the embedding and the head, which would be whole throughout anyway, and the norm gains and
    adapters, which are tiny. FSDP gathers a block in one type, and the gains must stay fp32."""

    def __init__(
        self,
        model: Transformer,
        table: Sequence[Parameter],
        mesh: Mesh,
        precision: Precision,
        zero1: Callable[[Sequence[Parameter]], Sharding],
        narrow: bool,
    ) -> None:
        """The shards are the masters, unless they are `narrow`: in the type that they are gathered in."""
        matrices = [entry for entry in table if entry.cut_by_fsdp and entry.layer is not None]
        sharded = set(matrices)
        rest = [entry for entry in table if entry not in sharded]
        for entry in rest:  # or `to_empty` would give them room in fp32, which is twice what frozen experts take
            set_parameter(model, entry, nn.Parameter(torch.empty(0, device="meta")))
        ignored = {model.get_parameter(entry.name) for entry in rest}
        device_mesh = _device_mesh(mesh)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # which nothing changes in place
        self._sums: list[_Sums] = []

        for layer, block in model.own_layers.items():
            of_block = [entry for entry in matrices if entry.layer == layer]
            dtypes = {precision.dtype(entry.group) for entry in of_block}
            gathered = getattr(torch, dtypes.pop() if len(dtypes) == 1 else precision.wide)
            for entry in of_block:
                if narrow or not entry.trains:
                    empty = torch.empty(entry.shape, dtype=gathered, device="meta")
                    set_parameter(model, entry, nn.Parameter(empty, requires_grad=entry.trains))
            policy = MixedPrecisionPolicy(gathered, getattr(torch, precision.reduce), cast_forward_inputs=False)
            unit = fully_shard(
                block, mesh=device_mesh, mp_policy=policy, ignored_params=ignored, reshard_after_forward=True
            )
            unit.set_gradient_divide_factor(1.0)  # the loss is already over the whole step's tokens
            unit.set_force_sum_reduction_for_comms(True)
            watch_collectives(unit, mesh.shard)
            if narrow and (trained := [entry for entry in of_block if entry.trains]):
                self._sums.append(_Sums(trained, mesh, getattr(torch, precision.wide)))
                unit.set_all_reduce_hook(self._sums[-1].add)
        # FSDP prefetches by the last forward pass, which a draining pipeline's backward passes lack.
        if model.stage.count > 1:
            blocks: list[Any] = [*model.own_layers.values()]
            for earlier, later in pairwise(blocks):
                later.set_modules_to_backward_prefetch([earlier])
        self._root = fully_shard(model, mesh=device_mesh, ignored_params=ignored)
        model.to_empty(device=mesh.device)
        self._rest = zero1(rest)
        self._all_weights: list[Any] = [model.get_parameter(entry.name) for entry in matrices]
        self._weights: list[Any] = []
        self.pieces = list(self._rest.pieces)
        self.frozen = list(self._rest.frozen)
        for entry, weight in zip(matrices, self._all_weights, strict=True):
            if narrow and entry.trains:
                weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
            if (local := weight.detach().to_local()).numel():
                first_row = -(-entry.shape[0] // mesh.shard.size) * mesh.shard.index
                piece = Piece(entry, first_row * entry.size // entry.shape[0], local.view(-1))
                if entry.trains:
                    self.pieces.append(piece)
                    self._weights.append(weight)
                else:
                    self.frozen.append(piece)

    def before_backward(self, first: bool, last: bool) -> None:
        if first:
            for weight in self._all_weights:
                weight.grad = None
            for sums in self._sums:
                sums.flat.zero_()
        self._rest.before_backward(first, last)
        self._root.set_requires_all_reduce(last)  # across replicas once a step; within the shard group every time

    def reduce(self) -> list[Tensor]:
        if self._sums:
            return [*self._rest.reduce(), *(total for sums in self._sums for total in sums.by_piece)]
        return [*self._rest.reduce(), *map(_gradient_of, self._weights)]

    def gather(self) -> None:
        self._rest.gather()


def _gradient_of(weight: Any) -> Tensor:
    """This rank's shard. A plugin may leave a matrix unused."""
    return torch.zeros_like(weight.to_local()).view(-1) if weight.grad is None else weight.grad.to_local().view(-1)


class _Sums:
    """FSDP would add up the gradients of narrow shards in their own type. So we take them before it rounds them.

    It gives them end to end, each padded to the rows of the first rank.
    """

    def __init__(self, entries: Sequence[Parameter], mesh: Mesh, dtype: torch.dtype) -> None:
        self._layer = entries[0].layer
        padded = [-(-entry.shape[0] // mesh.shard.size) * (entry.size // entry.shape[0]) for entry in entries]
        self.flat = torch.zeros(sum(padded), dtype=dtype, device=mesh.device)
        held = [entry.size - mesh.shard.index * size for entry, size in zip(entries, padded, strict=True)]
        self.by_piece = [part[:size] for part, size in zip(self.flat.split(padded), held, strict=True) if size > 0]

    def add(self, reduced: Tensor) -> None:
        if len(reduced) != len(self.flat):  # FSDP leaves out those without a gradient, and does not say which
            raise InputError(
                f"a plugin leaves a matrix of layer {self._layer} unused, which speed.offload_optimizer does not serve "
                "under parallel.sharding=fsdp; add it to train.freeze"
            )
        self.flat.add_(reduced)
        if reduced.is_cuda:  # it belongs to another of FSDP's streams, which frees it at once
            reduced.record_stream(torch.cuda.current_stream())


def _device_mesh(mesh: Mesh) -> DeviceMesh:
    """From our own groups, which carry our timeout."""
    assert mesh.shard.handle is not None and mesh.replica.handle is not None
    kind = "cuda" if mesh.device.type == "cuda" else "cpu"
    if mesh.replica.size == 1:
        return DeviceMesh.from_group(mesh.shard.handle, kind)
    ranks = torch.tensor(mesh.stage.ranks).view(mesh.replica.size, mesh.shard.size, -1)[..., mesh.tp.index]
    groups = [mesh.replica.handle, mesh.shard.handle]
    return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replica", "shard"))

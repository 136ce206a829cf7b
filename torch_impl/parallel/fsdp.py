"""FSDP2: each block's matrices exist whole only while the block runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from common.config.schema import ParallelConfig
from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl.model import Llama
from torch_impl.optimizer import Piece, Sharding
from torch_impl.parallel.frozen import set_frozen
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.watched import watch_collectives
from torch_impl.parallel.zero1 import Zero1


class Fsdp:
    """FSDP gathers a unit in one type. Norm gains must stay fp32; they and adapters are tiny, so ZeRO-1 keeps them."""

    def __init__(
        self,
        model: Llama,
        table: Sequence[Parameter],
        mesh: Mesh,
        precision: Precision,
        config: ParallelConfig,
        zero1: Callable[[Sequence[Parameter]], Sharding] | None = None,
    ) -> None:
        """`zero1` shards what FSDP leaves."""
        # The outermost unit stays whole anyway, so sharding its frozen weights would only add a gather.
        matrices = [entry for entry in table if entry.cut_by_fsdp and (entry.trains or entry.layer is not None)]
        sharded = set(matrices)
        gains = [entry for entry in table if entry not in sharded]
        ignored = {model.get_parameter(entry.name) for entry in gains}
        device_mesh = _device_mesh(mesh)

        def shard(module: nn.Module, layer: int | None) -> FSDPModule:
            dtypes = {precision.dtype(entry.group) for entry in matrices if entry.layer == layer}
            gathered = dtypes.pop() if len(dtypes) == 1 else precision.wide
            for entry in matrices:
                if entry.layer == layer and not entry.trains:
                    set_frozen(model, entry, torch.empty(entry.shape, dtype=getattr(torch, gathered), device="meta"))
            policy = MixedPrecisionPolicy(
                getattr(torch, gathered), getattr(torch, precision.reduce), cast_forward_inputs=False
            )
            # The loss uses the head after the model's forward has returned, so the outermost unit stays whole.
            unit = fully_shard(
                module,
                mesh=device_mesh,
                mp_policy=policy,
                ignored_params=ignored,
                reshard_after_forward=layer is not None,
            )
            unit.set_gradient_divide_factor(1.0)  # the loss is already over the whole step's tokens
            unit.set_force_sum_reduction_for_comms(True)
            watch_collectives(unit, mesh.shard)
            return unit

        for layer, block in enumerate(model.layers):
            shard(block, layer)
        # FSDP puts a hook on each tensor that a unit returns. A head that needs no cast is the same tensor every time,
        # so its hooks would pile up. It passes FSDP inside a function; the hidden states' hook is enough.
        model.register_forward_hook(lambda _model, _inputs, outputs: (outputs[0], lambda: outputs[1]))
        self._root = shard(model, None)
        model.register_forward_hook(lambda _model, _inputs, outputs: (outputs[0], outputs[1]()))
        model.to_empty(device=mesh.device)
        self._gains = zero1(gains) if zero1 else Zero1(model, gains, mesh, precision, config)
        self._all_weights: list[Any] = [model.get_parameter(entry.name) for entry in matrices]
        self._weights: list[Any] = []
        self.pieces = list(self._gains.pieces)
        self.frozen = list(self._gains.frozen)
        for entry, weight in zip(matrices, self._all_weights, strict=True):
            if (local := weight.detach().to_local()).numel():
                first_row = -(-entry.shape[0] // mesh.shard.size) * mesh.shard.index
                piece = Piece(entry, first_row * entry.size // entry.shape[0], local.view(-1))
                (self.pieces if entry.trains else self.frozen).append(piece)
                self._weights += [weight] * entry.trains

    def before_backward(self, first: bool, last: bool) -> None:
        if first:
            for weight in self._all_weights:
                weight.grad = None
        self._gains.before_backward(first, last)
        self._root.set_requires_all_reduce(last)  # across replicas once a step; within the shard group every time

    def gradients(self) -> list[Tensor]:
        return [*self._gains.gradients(), *(weight.grad.to_local().view(-1) for weight in self._weights)]

    def publish(self) -> None:
        self._gains.publish()
        self._root.reshard()  # a validation leaves it gathered, and that copy is now stale


def _device_mesh(mesh: Mesh) -> DeviceMesh:
    """From our own groups, which carry our timeout."""
    assert mesh.shard.handle is not None and mesh.replica.handle is not None
    kind = "cuda" if mesh.device.type == "cuda" else "cpu"
    if mesh.replica.size == 1:
        return DeviceMesh.from_group(mesh.shard.handle, kind)
    ranks = torch.arange(mesh.world.size).view(mesh.replica.size, mesh.shard.size, -1)[..., mesh.tp.index]
    groups = [mesh.replica.handle, mesh.shard.handle]
    return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replica", "shard"))

"""Turns the plain model into the one that trains: recompute, then compile, then shard."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from common.config.schema import Config
from common.model.parameters import parameters
from common.model.precision import Precision
from torch_impl.model import Block, Context, Llama
from torch_impl.offload import Offload
from torch_impl.optimizer import Sharding
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.zero1 import Zero1
from torch_impl.tracing import named


def parallelize(model: Llama, config: Config, mesh: Mesh, precision: Precision, compiler: Callable) -> Sharding:
    run_block = compiler(_RECOMPUTE[config.speed.recompute])  # one function for every block, so it compiles once
    offload = Offload(mesh.device, len(model.layers)) if config.speed.offload else None
    for layer, block in enumerate(model.layers):
        forward = partial(run_block, block)
        block.forward = named(f"layer {layer}")(partial(offload.run, layer, block, forward) if offload else forward)
    table = parameters(config.model)
    if config.parallel.sharding == "fsdp" and mesh.shard.size > 1:
        from torch_impl.parallel.fsdp import Fsdp  # slow to import

        return Fsdp(model, table, mesh, precision, config.parallel)
    return Zero1(model, table, mesh, precision, config.parallel)


def _keep_all(block: Block, x: Tensor, context: Context) -> Tensor:
    return type(block).forward(block, x, context)


def _keep_input(block: Block, x: Tensor, context: Context) -> Tensor:
    return checkpoint(_keep_all, block, x, context, use_reentrant=False, preserve_rng_state=False)


def _keep_input_and_attention(block: Block, x: Tensor, context: Context) -> Tensor:
    return checkpoint(
        _keep_all, block, x, context, use_reentrant=False, preserve_rng_state=False, context_fn=_selective
    )


_selective = partial(create_selective_checkpoint_contexts, [torch.ops.twinring.attention.default])
_RECOMPUTE = {"none": _keep_all, "selective": _keep_input_and_attention, "full": _keep_input}

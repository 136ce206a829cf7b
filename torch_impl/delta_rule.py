"""PyTorch's operations for common/model/delta_rule.py. jax_impl/delta_rule.py matches it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from common.model.delta_rule import DeltaRule, Ops
from common.model.parts.delta_net import DeltaHeads
from common.step.choices import delta_group_tokens
from torch_impl.linear import Runtime
from torch_impl.parallel.group import Group
from torch_impl.parallel.mesh import Mesh


def delta_rule(runtime: Runtime, mesh: Mesh) -> DeltaRule:
    heads = DeltaHeads.of(runtime.model, runtime.tp.size)
    return plain_rule(heads, mesh.device, runtime.compile, partial(_Gathered.apply, mesh.sequence))


def plain_rule(
    heads: DeltaHeads, device: torch.device, fused: Callable = lambda f: f, gather: Callable = lambda x: x[None]
) -> DeltaRule:
    """By default it is eager, and on one rank."""
    ops = Ops(
        xp=torch,
        scan=_scan,
        fused=fused,
        recomputed=lambda function: partial(_recomputed, function),
        kept=lambda x: x,
        arange=partial(torch.arange, device=device),
        cast=Tensor.to,
        pad=_pad,
        split=torch.split,
        silu=F.silu,
        invert=_Inverse.apply,
        gather=gather,
        convolve=_convolve if device.type == "cpu" else None,  # a GPU's compiler fuses the slices
    )
    return DeltaRule(ops, heads, delta_group_tokens(device.type))


def _recomputed(function: Callable, *arguments: Any) -> Any:
    """Flattened, since a block's own recomputation would not free a tensor that lies within a tuple."""
    leaves, structure = tree_flatten(arguments)

    def run(*leaves: Any) -> Any:
        return function(*tree_unflatten(leaves, structure))

    return checkpoint(run, *leaves, use_reentrant=False, preserve_rng_state=False)


def _scan(body: Callable[[Any, Any], tuple[Any, Any]], state: Any, stacked: Any) -> tuple[Any, Any]:
    """With `unbind`, whose gradient is one `stack`. Each index's would be as large as the whole tensor."""
    leaves, structure = tree_flatten(stacked)
    columns = [[None] * len(leaves[0]) if x is None else x.unbind() for x in leaves]
    results = []
    for given in zip(*columns, strict=True):
        state, result = body(state, tree_unflatten(given, structure))
        results.append(result)
    leaves, structure = tree_flatten(results[0])
    by_leaf = zip(*(tree_flatten(result)[0] for result in results), strict=True)
    return state, tree_unflatten([None if one[0] is None else torch.stack(one) for one in by_leaf], structure)


def _pad(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 2) + (before, after)) if before or after else x


def _convolve(x_BTX: Tensor, filters: Tensor) -> Tensor:
    """As an image of one column with its channels last, which oneDNN takes as it lies."""
    image = x_BTX.to(filters.dtype).unsqueeze(2).permute(0, 3, 1, 2)
    return F.conv2d(image, filters[:, None, :, None], groups=len(filters)).permute(0, 2, 3, 1).squeeze(2)


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        # Solved for its transpose: LAPACK writes by columns, and all that follows reads by rows.
        inverse = torch.linalg.solve_triangular(lower.mT, identity, upper=True, unitriangular=True).mT
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """Two matmuls, where autograd would solve again."""
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT).tril(-1)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Group, mine: Tensor) -> Tensor:
        ctx.ranks = ranks
        return ranks.gather(mine.contiguous(), "DeltaNet's spans")()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[None, Tensor]:
        gradients = gradients.contiguous()
        mine = gradients[0].clone()
        ctx.ranks.reduce_scatter(mine.view(-1), gradients.view(-1), "DeltaNet's spans")()
        return None, mine

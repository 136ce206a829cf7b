"""Linears whose exchanges among the ranks of tp travel under their own matmuls. Its twin is in jax_impl/parallel.

                   forward                          backward
    gathering      gather | multiply, by pieces     gather the input | its gradient; scatter that | the weight's
    scattering     multiply | scatter, by pieces    gather | both gradients, by pieces

A piece has some tokens of every rank: see common/mesh/pieces.py. The backward pass gathers the input again, or the kept
activations would not shrink with tp. B is rows, T a rank's tokens, R ranks, and I and O a Linear's two widths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.mesh.pieces import cut_evenly, piece_count
from torch_impl.parallel.posted import Posted, post_gather, post_scatter
from torch_impl.parallel.tensor import TensorParallel
from torch_impl.products import Products, widen


@dataclass(frozen=True)
class Overlapped:
    """Exchanges take [R, B, T, ...], so within a piece the ranks come before the rows."""

    tp: TensorParallel
    products: Products

    def gathering(self, x: Tensor, weight_OI: Tensor) -> Tensor:
        """From this rank's tokens, the product for all."""
        y = _Gathering.apply(x.reshape(-1, *x.shape[-2:]), weight_OI, self)
        return y.view(*x.shape[:-2], *y.shape[1:])

    def scattering(self, x: Tensor, weight_OI: Tensor) -> Tensor:
        """From all tokens, this rank's of the products' sum."""
        y = _Scattering.apply(x.reshape(-1, *x.shape[-2:]), weight_OI, self)
        return y.view(*x.shape[:-2], *y.shape[1:])

    def gather_then(self, multiply: Callable[[Tensor], Tensor], x_BTI: Tensor, after: Tensor) -> Tensor:
        posted = self.post_pieces(x_BTI, after)
        return _joined([_by_rows(multiply, posted.pop(0).wait()) for _ in range(len(posted))])

    def then_scatter(self, multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        posted: list[Posted] = []
        for piece in self.cut(x):
            terms = _by_rows(multiply, piece)
            posted.append(post_scatter(terms, after=posted[-1].handle if posted else terms))
        return torch.cat([one.wait() for one in posted], dim=1)

    def post_pieces(self, x_BTI: Tensor, after: Tensor) -> list[Posted]:
        posted: list[Posted] = []
        for piece in self._pieces(*x_BTI.shape[:2]):
            posted.append(post_gather(x_BTI[:, piece], self.tp.size, posted[-1].handle if posted else after))
        return posted

    def cut(self, x: Tensor) -> list[Tensor]:
        """All tokens, into the pieces that a gather would give."""
        x_RBTI = self.by_rank(x)
        return [x_RBTI[:, :, piece] for piece in self._pieces(*x_RBTI.shape[1:3])]

    def by_rank(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.tp.size, -1)).transpose(0, 1)

    def _pieces(self, rows: int, own_tokens: int) -> list[slice]:
        return cut_evenly(own_tokens, piece_count(self.tp.pieces, rows * own_tokens * self.tp.size))


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_BTI: Tensor, weight_OI: Tensor, linear: Overlapped) -> Tensor:
        ctx.save_for_backward(x_BTI, weight_OI)
        ctx.linear, ctx.trains = linear, weight_OI.requires_grad
        return linear.gather_then(lambda x_NI: linear.products.forward(x_NI, weight_OI), x_BTI, weight_OI)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x_BTI, weight_OI), linear = ctx.saved_tensors, ctx.linear
        to_input = partial(linear.products.to_input, weight_OI)
        if not ctx.trains:
            return linear.then_scatter(to_input, dy), None, None
        dy_RBTO = linear.by_rank(dy).contiguous()
        x = post_gather(x_BTI, linear.tp.size, after=dy_RBTO)
        dx = post_scatter(_by_rows(to_input, dy_RBTO), after=x.handle)
        dweight_OI = linear.products.to_weight(x.wait().flatten(0, 2), dy_RBTO.flatten(0, 2))
        return dx.wait(), dweight_OI, None


class _Scattering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_OI: Tensor, linear: Overlapped) -> Tensor:
        ctx.save_for_backward(x, weight_OI)
        ctx.linear, ctx.trains = linear, weight_OI.requires_grad
        return linear.then_scatter(lambda x_NI: linear.products.forward(x_NI, weight_OI), x)

    @staticmethod
    def backward(ctx: Any, dy_BTO: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight_OI), linear = ctx.saved_tensors, ctx.linear
        to_input = partial(linear.products.to_input, weight_OI)
        if not ctx.trains:
            return linear.gather_then(to_input, dy_BTO, weight_OI), None, None
        pieces_NI = [piece.flatten(0, 2) for piece in linear.cut(x)]
        posted = linear.post_pieces(dy_BTO, after=pieces_NI[-1])  # which may have to be recomputed
        dxs, dweight_OI = [], widen(torch.zeros_like(weight_OI))
        while posted:
            dy_RBTO = posted.pop(0).wait()
            dxs.append(_by_rows(to_input, dy_RBTO))
            dweight_OI += linear.products.to_weight(pieces_NI.pop(0), dy_RBTO.flatten(0, 2))
        dweight_OI = dweight_OI.to(weight_OI.dtype)
        return _joined(dxs), dweight_OI, None


def run_join(pieces_RBTO: list[Tensor]) -> Tensor:
    return torch.cat([y.transpose(0, 1) for y in pieces_RBTO], dim=2).contiguous().flatten(1, 2)


# Fused into its readers, it would make the compiler write their intermediate values out in fp32.
_join = torch.library.custom_op("twinring::tp_join", run_join, mutates_args=())
_join.register_fake(run_join)


def _joined(pieces_RBTO: list[Tensor]) -> Tensor:
    return _join(pieces_RBTO) if len(pieces_RBTO) > 1 else pieces_RBTO[0].transpose(0, 1).flatten(1, 2)


def _by_rows(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return multiply(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

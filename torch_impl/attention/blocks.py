"""The ring's arithmetic, apart from its communication: runs a plan's blocks and merges their results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from common.context.plan import Block
from torch_impl.attention.kernel import Gradients, Kernel
from torch_impl.loss import widen


def _indices(block: Block) -> tuple[tuple[slice, slice], tuple[slice, slice], tuple[slice, slice, slice]]:
    """Into the queries, the keys and the log-sum-exp."""
    rows = slice(None) if block.row is None else slice(block.row, block.row + 1)
    queries, keys = (slice(span.start, span.stop) for span in (block.queries, block.keys))
    return (rows, queries), (rows, keys), (rows, slice(None), queries)


class Forward:
    """Starts from the rank's own blocks, which give every query a key, so no merge ever meets an empty row."""

    def __init__(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, own: Sequence[Block]) -> None:
        self._kernel, self._q = kernel, q
        outs, lses = zip(*(self._run(block, k, v) for block in own), strict=True)
        self._out, self._lse = (parts[0] if len(own) == 1 else torch.cat(parts) for parts in (outs, lses))

    def add(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> None:
        for block in blocks:
            queries, _, statistics = _indices(block)
            out, lse = self._run(block, k, v)
            self._out = widen(self._out)
            lead = (lse - self._lse[statistics]).transpose(1, 2)[..., None]
            self._out[queries].mul_(torch.sigmoid(-lead)).addcmul_(out, torch.sigmoid(lead))
            self._lse[statistics] = torch.logaddexp(self._lse[statistics], lse)

    def result(self) -> tuple[Tensor, Tensor]:
        return self._out.to(self._q.dtype), self._lse

    def _run(self, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, _ = _indices(block)
        if block.bounds:
            return self._kernel.forward_packed(self._q[queries], k[keys], v[keys], block.bounds)
        return self._kernel.forward(self._q[queries], k[keys], v[keys], block.causal)


class Backward:
    def __init__(self, kernel: Kernel, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor) -> None:
        self._kernel, self._q, self._out, self._lse, self._dout = kernel, q, out, lse, dout
        self._dq: Tensor | None = None

    def alone(self, own: Sequence[Block], k: Tensor, v: Tensor) -> Gradients:
        """In a ring of one there is nothing to sum."""
        columns = zip(*(self._run(block, k, v) for block in own), strict=True)
        dq, dk, dv = (parts[0] if len(own) == 1 else torch.cat(parts) for parts in columns)
        return dq, dk, dv

    def new_sums(self, k: Tensor) -> Tensor:
        """dK over dV, in fp32 or wider."""
        return k.new_zeros((2, *k.shape), dtype=self._lse.dtype)

    def run(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> list[tuple[Block, Tensor, Tensor]]:
        """Adds to dQ, and returns dK and dV for `add_to`: the sums that they belong in may still be on their way."""
        if self._dq is None:
            self._dq = self._q.new_zeros(self._q.shape, dtype=self._lse.dtype)
        parts = []
        for block in blocks:
            dq, dk, dv = self._run(block, k, v)
            self._dq[_indices(block)[0]].add_(dq)
            parts.append((block, dk, dv))
        return parts

    @staticmethod
    def add_to(sums: Tensor, parts: list[tuple[Block, Tensor, Tensor]]) -> Tensor:
        for block, dk, dv in parts:
            keys = _indices(block)[1]
            sums[0][keys].add_(dk)
            sums[1][keys].add_(dv)
        return sums

    def result(self, sums: Tensor) -> Gradients:
        assert self._dq is not None
        dtype = self._q.dtype
        return self._dq.to(dtype), sums[0].to(dtype), sums[1].to(dtype, copy=True)  # an op's outputs may not alias

    def _run(self, block: Block, k: Tensor, v: Tensor) -> Gradients:
        queries, keys, statistics = _indices(block)
        tensors = (self._q[queries], k[keys], v[keys], self._out[queries], self._lse[statistics], self._dout[queries])
        if block.bounds:
            return self._kernel.backward_packed(*tensors, block.bounds)
        return self._kernel.backward(*tensors, block.causal)

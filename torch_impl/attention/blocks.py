"""The ring's arithmetic, apart from its communication: runs a plan's blocks and merges their results."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from common.mesh.ring_plan import Block
from torch_impl.attention.kernels.interface import Gradients, Kernel, joined
from torch_impl.attention.sums import MOST_ADDENDS, Part, Sums
from torch_impl.products import widen


def _indices(block: Block) -> tuple[tuple[slice, slice], tuple[slice, slice], tuple[slice, slice, slice]]:
    """Into the queries, the keys and the log-sum-exp."""
    rows = slice(None) if block.row is None else slice(block.row, block.row + 1)
    queries, keys = (slice(span.start, span.stop) for span in (block.queries, block.keys))
    return (rows, queries), (rows, keys), (rows, slice(None), queries)


def _disjoint_sets(blocks: Sequence[Block]) -> tuple[list[Block], list[Block]]:
    """Within each, no two blocks share a token."""
    return [block for block in blocks if not block.to_prompt], [block for block in blocks if block.to_prompt]


def _flipped(block: Block, x: Tensor, dim: int = 1) -> Tensor:
    """Makes a mirrored block causal, or takes its results back."""
    return x.flip(dim) if block.mirrored else x


class Forward:
    """Starts from the rank's own blocks, which give every query a key, so no merge ever meets an empty row.

    Between merges the output is kept in fp32, unless `visits` says that no token is merged twice.
    """

    def __init__(
        self,
        kernel: Kernel,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        own: Sequence[Block],
        sums: Sums | None = None,
        visits: int | None = None,
    ) -> None:
        self._kernel, self._q, self._sums, self._visits = kernel, q, sums or Sums(), visits
        squares, to_prompts = _disjoint_sets(own)
        outs, lses = zip(*(self._run(block, k, v) for block in squares), strict=True)
        self._out, self._lse = joined(outs, 0), joined(lses, 0)
        self.add(to_prompts, k, v)

    def add(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> None:
        for block in blocks:
            queries, _, statistics = _indices(block)
            if self._visits != 1 or block.to_prompt:
                self._out = widen(self._out)
            self._sums.merge(self._out[queries], self._lse[statistics], *self._run(block, k, v))

    def result(self) -> tuple[Tensor, Tensor]:
        return self._out.to(self._q.dtype), self._lse

    def _run(self, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, _ = _indices(block)
        q, k, v = (_flipped(block, x) for x in (self._q[queries], k[keys], v[keys]))
        if block.bounds:
            out, lse = self._kernel.forward_packed(q, k, v, block.bounds)
        else:
            out, lse = self._kernel.forward(q, k, v, block.causal)
        return _flipped(block, out), _flipped(block, lse, dim=2)


KeyParts = list[tuple[Block, Tensor, Tensor]]  # each block's dK and dV


class Backward:
    def __init__(self, kernel: Kernel, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, sums: Sums) -> None:
        self._kernel, self._q, self._out, self._lse, self._dout = kernel, q, out, lse, dout
        self._sums = sums
        self._dq: list[list[Part]] = []  # what is yet to be added up, a list for each `run`

    def alone(self, own: Sequence[Block], k: Tensor, v: Tensor) -> Gradients:
        """In a ring of one there is nothing to sum, but for shared prompts."""
        squares, to_prompts = _disjoint_sets(own)
        columns = zip(*(self._run(block, k, v) for block in squares), strict=True)
        dq, dk, dv = (joined(parts, 0) for parts in columns)
        for block in to_prompts:
            queries, keys, _ = _indices(block)
            for total, term in zip((dq[queries], dk[keys], dv[keys]), self._run(block, k, v), strict=True):
                total.add_(term)
        return dq, dk, dv

    def new_sums(self, k: Tensor) -> Tensor:
        """dK over dV, in fp32 or wider."""
        return k.new_zeros((2, *k.shape), dtype=self._lse.dtype)

    def run(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> KeyParts:
        """Adds to dQ, and returns dK and dV: the sums that they belong in may still be on their way."""
        return [part for some in _disjoint_sets(blocks) for part in self._run_disjoint(some, k, v)]

    def _run_disjoint(self, blocks: Sequence[Block], k: Tensor, v: Tensor) -> KeyParts:
        if self._addends_under(blocks) >= MOST_ADDENDS:
            self._dq = [[Part(self._add_up_dq(self._lse.dtype))]]
        results = [(block, *self._run(block, k, v)) for block in blocks]
        if results:
            self._dq.append([Part(dq, block.row, block.queries.start) for block, dq, _, _ in results])
        return [(block, dk, dv) for block, _, dk, dv in results]

    def start_sums(self, sums: Tensor, parts: KeyParts) -> None:
        for total, of_one in zip(sums, _apart(parts), strict=True):
            self._sums.add_up(total, of_one)

    @staticmethod
    def add_to(sums: Tensor, parts: KeyParts) -> Tensor:
        for block, dk, dv in parts:
            keys = _indices(block)[1]
            sums[0][keys].add_(dk)
            sums[1][keys].add_(dv)
        return sums

    def result(self, sums: Tensor, parts: KeyParts) -> Gradients:
        """dK and dV are `sums` and `parts` together."""
        dk, dv = (
            self._sums.add_up(self._q.new_empty(total.shape), [Part(total), *of_one])
            for total, of_one in zip(sums, _apart(parts), strict=True)
        )
        return self._add_up_dq(self._q.dtype), dk, dv

    def _addends_under(self, blocks: Sequence[Block]) -> int:
        """At most so many terms of dQ wait at any one of these blocks' queries."""
        if not blocks:
            return 0
        first = min(block.queries.start for block in blocks)
        stop = max(block.queries.stop for block in blocks)
        return sum(any(part.first < stop and first < part.stop for part in parts) for parts in self._dq)

    def _add_up_dq(self, dtype: torch.dtype) -> Tensor:
        return self._sums.add_up(self._q.new_empty(self._q.shape, dtype=dtype), [*chain.from_iterable(self._dq)])

    def _run(self, block: Block, k: Tensor, v: Tensor) -> Gradients:
        queries, keys, statistics = _indices(block)
        q, out, dout = (_flipped(block, x[queries]) for x in (self._q, self._out, self._dout))
        tensors = (
            q,
            _flipped(block, k[keys]),
            _flipped(block, v[keys]),
            out,
            _flipped(block, self._lse[statistics], 2),
        )
        if block.bounds:
            dq, dk, dv = self._kernel.backward_packed(*tensors, dout, block.bounds)
        else:
            dq, dk, dv = self._kernel.backward(*tensors, dout, block.causal)
        return _flipped(block, dq), _flipped(block, dk), _flipped(block, dv)


def _apart(parts: KeyParts) -> tuple[list[Part], list[Part]]:
    dks = [Part(dk, block.row, block.keys.start) for block, dk, _ in parts]
    dvs = [Part(dv, block.row, block.keys.start) for block, _, dv in parts]
    return dks, dvs

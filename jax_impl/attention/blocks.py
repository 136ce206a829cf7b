"""The ring's arithmetic, apart from its communication: runs a hop's blocks and merges their results.

All ranks run one program, so the plan of common/mesh/ring_plan.py appears here as a table: for each rank and hop, which
of the plan's few different blocks to run. Documents are an array, which the kernel reads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from common.mesh.layout import Layout
from common.mesh.ring_plan import PROMPT, REJECTED, Block, own_block_in_parts, source_at, visit_table
from jax_impl.attention.kernels.interface import Documents, Gradients, Kernel, Pair, SpreadDocuments
from jax_impl.products import widen

T = TypeVar("T")
KeysAndValues = Pair | Array  # or stacked
Saved = tuple[Array, Array, Array, Array]  # q, out, lse, dout


@dataclass(frozen=True)
class Blocks:
    kernel: Kernel
    layout: Layout
    rank: Array  # in the ring
    documents: Array | None  # as `ring_documents` gives them, [ring_size, batch, tokens]
    parts: Array | None = None  # as `ring_parts` does, where answers share their prompt

    @property
    def own(self) -> Block:
        tokens = range(self.layout.ring_length)
        return Block(tokens, tokens, causal=True)

    def own_in_parts(self) -> tuple[list[Block], list[Block]]:
        return ([self.own], []) if self.layout.ring_length % 2 else own_block_in_parts(self.layout)

    def source(self, hop: Array | int) -> Array:
        return source_at(self.layout, self.rank, hop)

    def visit(self, hop: Array | int, run: Callable[[Block], T], skip: Callable[[], T]) -> T:
        """`run` on the block of this hop's visitor. Keep sums out of it: XLA copies what a branch updates."""
        if self._are_spread:
            return run(replace(self.own, causal=False))

        def branch(blocks: tuple[Block, ...]) -> Callable[[], T]:
            return (lambda: run(*blocks)) if blocks else skip

        choices, chosen = visit_table(self.layout)
        return jax.lax.switch(jnp.asarray(chosen)[self.rank, hop], [*map(branch, choices)])

    def as_sum(self, x: Array) -> Array:
        """In the type that is kept from hop to hop."""
        return widen(x) if self.layout.sums_over_hops else x

    def forward_own(self, q: Array, k: Array, v: Array) -> Pair:
        return self._attend(self.own, 0, q, k, v)

    def forward_visit(self, hop: Array | int, merged: Pair, q: Array, visitor: KeysAndValues) -> Pair:
        """`merged` began with the rank's own block, so its log-sum-exp is finite."""
        lse = merged[1]

        def run(block: Block) -> Pair:
            k, v = (_sliced(block.keys, x) for x in visitor)
            part, part_lse = self._attend(block, hop, _sliced(block.queries, q), k, v)
            return placed(part, q, block.queries.start), placed(part_lse, lse, block.queries.start, 2, -jnp.inf)

        return merge(merged, self.visit(hop, run, lambda: (jnp.zeros_like(q), jnp.full_like(lse, -jnp.inf))))

    def backward(
        self, blocks: list[Block], hop: Array | int, dq: Array, saved: Saved, visitor: Pair
    ) -> tuple[Array, Pair]:
        """Adds to dQ, and returns these blocks' dK and dV, in fp32 or wider."""
        dk = dv = widen(jnp.zeros_like(visitor[0]))
        for block in blocks:
            new_dq, new_dk, new_dv = self._gradients(block, hop, saved, visitor)
            dq, dk, dv = dq + new_dq, dk + new_dk, dv + new_dv
        return dq, (dk, dv)

    def backward_visit(self, hop: Array | int, dq: Array, saved: Saved, visitor: KeysAndValues) -> Pair:
        """Adds to dQ, and returns the visitor's dK over its dV."""

        def run(block: Block) -> Pair:
            new_dq, dk, dv = self._gradients(block, hop, saved, visitor)
            return new_dq, jnp.stack([dk, dv])

        new_dq, parts = self.visit(hop, run, lambda: (jnp.zeros_like(saved[0]), jnp.zeros_like(jnp.stack(visitor))))
        return dq + new_dq, self.as_sum(parts)

    def backward_own(self, dq: Array, sums: Array, saved: Saved, own: Pair) -> Gradients:
        """Ends a backward pass: adds the rank's own block to what the others gave."""
        dq, (dk, dv) = self.backward([self.own], 0, dq, saved, own)
        dk, dv = map(jnp.add, (dk, dv), (sums[0], sums[1]))
        return dq.astype(saved[0].dtype), dk.astype(own[0].dtype), dv.astype(own[1].dtype)

    def backward_alone(self, saved: Saved, own: Pair) -> Gradients:
        """In a ring of one there is nothing to sum."""
        return self._gradients(self.own, 0, saved, own)

    def _attend(self, block: Block, hop: Array | int, q: Array, k: Array, v: Array) -> Pair:
        out, lse = self.kernel.forward(q, k, v, self._documents(block, hop), causal=block.causal)
        if self.parts is None:
            return out, lse
        floor = jnp.finfo(lse.dtype).min  # for a query that has no key so far
        return merge((out, lse.clip(min=floor)), self.kernel.forward(q, k, v, self._prompts(block, hop), causal=False))

    def _gradients(self, block: Block, hop: Array | int, saved: Saved, visitor: KeysAndValues) -> Gradients:
        """Of all queries and keys: zero outside the block."""
        q, out, lse, dout = saved
        of_queries = (_sliced(block.queries, out), _sliced(block.queries, lse, axis=2), _sliced(block.queries, dout))
        k, v = (_sliced(block.keys, x) for x in visitor)
        backward = partial(self.kernel.backward, (_sliced(block.queries, q), k, v, *of_queries))
        dq, dk, dv = backward(self._documents(block, hop), causal=block.causal)
        if self.parts is not None:
            dq, dk, dv = map(jnp.add, (dq, dk, dv), backward(self._prompts(block, hop), causal=False))
        dk, dv = (placed(part, visitor[0], block.keys.start) for part in (dk, dv))
        return placed(dq, q, block.queries.start), dk, dv

    @property
    def _are_spread(self) -> bool:
        return self.layout.moves_with_documents and self.documents is not None

    def _documents(self, block: Block, hop: Array | int) -> Documents | None:
        if self.documents is None:
            return None
        of_queries = _sliced(block.queries, self.documents[self.rank])
        of_keys = _sliced(block.keys, self.documents[self.source(hop)])
        if not self._are_spread:
            return Documents(of_queries, of_keys)
        of_queries, of_keys = of_queries // 2, of_keys // 2  # only windows need the lowest bit
        if isinstance(hop, int) and hop == 0:
            return Documents(of_queries // 2, of_keys // 2)
        # The next bit marks a tail. All queries see an earlier rank's head, and tails see all of a later rank.
        from_earlier = self.source(hop) < self.rank
        return SpreadDocuments(
            jnp.where(from_earlier, of_queries & ~1, of_queries), jnp.where(from_earlier, of_keys, of_keys | 1)
        )

    def _prompts(self, block: Block, hop: Array | int) -> SpreadDocuments:
        """For the plan's blocks `to_prompt`. Only a rejected answer's queries and its prompt's keys share a number."""
        assert self.parts is not None
        of_queries = _sliced(block.queries, self.parts[self.rank])
        of_keys = _sliced(block.keys, self.parts[self.source(hop)])
        return SpreadDocuments(
            of_queries - of_queries % 3 + (of_queries % 3 == REJECTED),
            of_keys - of_keys % 3 + 1 + (of_keys % 3 != PROMPT),
        )


def merge(merged: Pair, new: Pair) -> Pair:
    """Two outputs and log-sum-exps into one. That of `merged` must be finite."""
    (out, lse), (new_out, new_lse) = merged, new
    lead = (new_lse - lse).swapaxes(1, 2)[..., None]
    both = out * jax.nn.sigmoid(-lead) + new_out * jax.nn.sigmoid(lead)
    return both.astype(out.dtype), jnp.logaddexp(lse, new_lse)


def placed(part: Array, whole: Array, first: Array | int, axis: int = 1, elsewhere: float = 0) -> Array:
    """`part`, in its place among the tokens of `whole`."""
    return jax.lax.dynamic_update_slice_in_dim(jnp.full_like(whole, elsewhere, part.dtype), part, first, axis)


def _sliced(tokens: range, x: Array, axis: int = 1) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, tokens.start, len(tokens), axis)

"""The ring's arithmetic, apart from its communication: runs a hop's blocks and merges their results.

All ranks run one program, so the plan of common/context/plan.py appears here as squares at traced offsets. With
head-tail balance a hop is (tail, head) and one more square: (head, head) from an earlier rank, (tail, tail) from a
later one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from common.context.layout import Layout
from common.context.plan import Block, own_block_in_parts
from jax_impl.attention.kernel import Documents, Kernel
from jax_impl.loss import widen

T = TypeVar("T")
Pair = tuple[Array, Array]
Saved = tuple[Array, Array, Array, Array]  # q, out, lse, dout


class Square(NamedTuple):
    first_query: Array | int
    first_key: Array | int
    size: int
    causal: bool = False

    @classmethod
    def of(cls, block: Block) -> "Square":
        return cls(block.queries.start, block.keys.start, len(block.queries), block.causal)

    def queries(self, x: Array, axis: int = 1) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.first_query, self.size, axis)

    def keys(self, x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.first_key, self.size, 1)


@dataclass(frozen=True)
class Blocks:
    kernel: Kernel
    layout: Layout
    rank: Array  # in the ring
    documents: Array | None  # of every rank of the ring, [ring_size, batch, tokens]

    @property
    def own(self) -> Square:
        return Square(0, 0, self.layout.ring_length, causal=True)

    def own_in_parts(self) -> tuple[list[Square], list[Square]]:
        if self.layout.ring_length % 2:
            return [self.own], []
        early, late = own_block_in_parts(self.layout)
        return [*map(Square.of, early)], [*map(Square.of, late)]

    def source(self, hop: Array | int) -> Array:
        return (self.rank - hop) % self.layout.ring_size

    def visit(self, hop: Array | int, run: Callable[[list[Square]], T], skip: Callable[[], T]) -> T:
        """`run` on the squares of this hop's visitor."""
        earlier, length = self.source(hop) < self.rank, self.layout.ring_length
        if not self.layout.headtail:
            return jax.lax.cond(earlier, lambda: run([Square(0, 0, length)]), skip)
        half = length // 2
        corner = jnp.where(earlier, 0, half)
        return run([Square(half, 0, half), Square(corner, corner, half)])

    def forward_own(self, q: Array, k: Array, v: Array) -> Pair:
        return self.kernel.forward(q, k, v, self._documents(self.own, 0), causal=True)

    def forward_visit(self, hop: Array | int, merged: Pair, q: Array, visitor: Pair) -> Pair:
        """`merged` began with the rank's own block, so its log-sum-exp is finite."""

        def run(squares: list[Square]) -> Pair:
            out, lse = merged
            for square in squares:
                k, v = map(square.keys, visitor)
                new_out, new_lse = self.kernel.forward(
                    square.queries(q), k, v, self._documents(square, hop), causal=False
                )
                old_out, old_lse = square.queries(out), square.queries(lse, axis=2)
                lead = (new_lse - old_lse).swapaxes(1, 2)[..., None]
                both = old_out * jax.nn.sigmoid(-lead) + new_out * jax.nn.sigmoid(lead)
                out = jax.lax.dynamic_update_slice_in_dim(out, both, square.first_query, 1)
                lse = jax.lax.dynamic_update_slice_in_dim(lse, jnp.logaddexp(old_lse, new_lse), square.first_query, 2)
            return out, lse

        return self.visit(hop, run, lambda: merged)

    def backward(
        self, squares: list[Square], hop: Array | int, dq: Array, saved: Saved, visitor: Pair
    ) -> tuple[Array, Pair]:
        """Adds to dQ, and returns these squares' dK and dV, in fp32 or wider."""
        q, out, lse, dout = saved
        dk = dv = widen(jnp.zeros_like(visitor[0]))
        for square in squares:
            of_queries = (square.queries(out), square.queries(lse, axis=2), square.queries(dout))
            k, v = map(square.keys, visitor)
            inputs = (square.queries(q), k, v, *of_queries, self._documents(square, hop))
            new_dq, new_dk, new_dv = self.kernel.backward(*inputs, causal=square.causal)
            dq = jax.lax.dynamic_update_slice_in_dim(dq, square.queries(dq) + new_dq, square.first_query, 1)
            dk = jax.lax.dynamic_update_slice_in_dim(dk, square.keys(dk) + new_dk, square.first_key, 1)
            dv = jax.lax.dynamic_update_slice_in_dim(dv, square.keys(dv) + new_dv, square.first_key, 1)
        return dq, (dk, dv)

    def backward_visit(self, hop: Array | int, dq: Array, saved: Saved, visitor: Pair) -> tuple[Array, Pair]:
        return self.visit(
            hop,
            lambda squares: self.backward(squares, hop, dq, saved, visitor),
            lambda: self.backward([], hop, dq, saved, visitor),
        )

    def backward_alone(self, saved: Saved, own: Pair) -> tuple[Array, Array, Array]:
        """In a ring of one there is nothing to sum."""
        return self.kernel.backward(saved[0], *own, *saved[1:], self._documents(self.own, 0), causal=True)

    def _documents(self, square: Square, hop: Array | int) -> Documents | None:
        if self.documents is None:
            return None
        return Documents(square.queries(self.documents[self.rank]), square.keys(self.documents[self.source(hop)]))


def add(*pairs: Pair) -> Pair:
    return jax.tree.map(lambda first, *others: sum(others, first), *pairs)

"""Ring attention (Liu et al. 2023). torch_impl/attention/ring.py matches it, and derives the merge and the gradients.

The queries stay, and the keys and values visit every rank. No transfer depends on the compute that hides it.

XLA keeps one transfer in flight, so all that a hop sends is one message: keys stacked over their values, dK over dV,
or both. In the backward pass the sums of dK and dV follow their keys one hop behind, and their last hop brings them
home. The rank's own block is cut in two, to hide the first transfer and the last. In a ring of four:

    computes     own, early    visit 1    visit 2         visit 3    own, late
    sends        keys          keys       keys + sums     sums       sums

The hops in the middle are a loop, so that compile time does not grow with the ring.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jax_impl.attention.blocks import Blocks
from jax_impl.attention.kernels.interface import Gradients, Pair
from jax_impl.attention.transport import Transport
from jax_impl.products import widen

T = TypeVar("T")


class _Backward(NamedTuple):
    visitor: Array  # keys over values
    sums: Array  # dK over dV, of the visitor before
    dq: Array
    own: Array  # this rank's own dK over dV


@dataclass(frozen=True)
class Ring:
    blocks: Blocks
    transport: Transport
    has_other_transfers: bool = False  # to hide: FSDP's, or an all-to-all
    in_flight: Any = None  # an all-to-all, for the one visit of a backward pass that hides no hop

    def forward(self, q: Array, k: Array, v: Array) -> Pair:
        blocks = self.blocks
        shift = self.transport.shift
        last = blocks.layout.ring_size - 1
        if not last:
            return blocks.forward_own(q, k, v)

        def own(state: tuple[Array, Pair]) -> tuple[Array, Pair]:
            out, lse = blocks.forward_own(q, k, v)
            return shift(state[0], "forward keys", 1), (blocks.as_sum(out), lse)

        def visit(hop: Array, state: tuple[Array, Pair]) -> tuple[Array, Pair]:
            visitor, merged = state
            return shift(visitor, "forward keys", hop + 1), blocks.forward_visit(hop, merged, q, visitor)

        nothing = blocks.as_sum(jnp.zeros_like(q)), widen(jnp.zeros_like(q[..., 0])).swapaxes(1, 2)
        state = jnp.stack([k, v]), nothing
        # Without the barrier XLA may run the visit first, and wait for its keys.
        state = jax.lax.optimization_barrier(own(state)) if self._is_lean else by_itself(own, state)
        visitor, merged = _for_hops(1, last, visit, state)
        out, lse = blocks.forward_visit(last, merged, q, visitor)
        return out.astype(q.dtype), lse

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> Gradients:
        blocks = self.blocks
        shift = self.transport.shift
        last = blocks.layout.ring_size - 1
        saved = (q, out, lse, dout)
        if not last:
            return blocks.backward_alone(saved, (k, v))
        if self._is_lean:
            return self._backward_lean(saved, k, v)
        early, late = blocks.own_in_parts()

        def own_early(state: _Backward) -> _Backward:
            dq, own = blocks.backward(early, 0, state.dq, saved, (k, v))
            return state._replace(visitor=shift(state.visitor, "backward keys", 1), dq=dq, own=jnp.stack(own))

        def first_visit(state: _Backward) -> _Backward:
            arriving = shift(state.visitor, "backward keys", 2) if last > 1 else state.visitor
            dq, sums = blocks.backward_visit(1, state.dq, saved, state.visitor)
            return _Backward(arriving, sums, dq, state.own)

        def visit(hop: Array, state: _Backward) -> _Backward:
            arriving, sums = shift((state.visitor, state.sums), "backward keys and their gradients", hop + 1)
            dq, parts = blocks.backward_visit(hop, state.dq, saved, state.visitor)
            return _Backward(arriving, sums + parts, dq, state.own)

        def last_visit(state: _Backward) -> _Backward:
            dq, parts = blocks.backward_visit(last, state.dq, saved, state.visitor)
            return state._replace(sums=shift(state.sums, "key gradients", last - 1) + parts, dq=dq)

        def own_late(state: _Backward) -> _Backward:
            dq, own = blocks.backward(late, 0, state.dq, saved, (k, v))
            return state._replace(sums=shift(state.sums, "key gradients", last), dq=dq, own=state.own + jnp.stack(own))

        keys = jnp.stack([k, v])
        zeros = jnp.zeros_like(keys)
        state = by_itself(own_early, _Backward(keys, blocks.as_sum(zeros), widen(jnp.zeros_like(q)), widen(zeros)))
        if last == 1:
            state = first_visit(state)
            if self.in_flight:
                state, _ = jax.lax.optimization_barrier((state, self.in_flight))
        else:
            state = by_itself(last_visit, _for_hops(2, last, visit, by_itself(first_visit, state)))
        state = by_itself(own_late, state)
        dk, dv = (state.own + state.sums).astype(k.dtype)
        return state.dq.astype(q.dtype), dk, dv

    @property
    def _is_lean(self) -> bool:
        return self.blocks.layout.ring_size == 2 and not self.has_other_transfers

    def _backward_lean(self, saved: tuple[Array, Array, Array, Array], k: Array, v: Array) -> Gradients:
        """With only two transfers to place, XLA sends the keys during the MLP's backward pass. The own block can then
        stay whole, which spares copying its halves."""
        visitor = self.transport.shift(jnp.stack([k, v]), "backward keys", 1)
        dq, sums = self.blocks.backward_visit(1, widen(jnp.zeros_like(saved[0])), saved, visitor)
        sums, saved = jax.lax.optimization_barrier((sums, saved))  # or the own block may run too soon to hide them
        return self.blocks.backward_own(dq, self.transport.shift(sums, "key gradients", 1), saved, (k, v))


def _for_hops(first: int, stop: int, visit: Callable[[Array, T], T], state: T) -> T:
    if stop - first == 1:
        return by_itself(lambda state: visit(jnp.int32(first), state), state)
    return jax.lax.fori_loop(first, stop, visit, state) if first < stop else state


def by_itself(hop: Callable[[T], T], state: T) -> T:
    """As a loop of one turn. XLA schedules a loop's body apart, so no other transfer can take this hop's compute."""
    with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
        return jax.lax.while_loop(lambda at: at[0] < 1, lambda at: (at[0] + 1, hop(at[1])), (0, state))[1]

"""Ring attention. Keys and values visit every rank; no transfer depends on the compute that hides it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.attention.blocks import Blocks, Pair, add
from jax_impl.attention.kernel import Gradients
from jax_impl.attention.transport import Transport
from jax_impl.loss import widen


@dataclass(frozen=True)
class Ring:
    blocks: Blocks
    transport: Transport

    def forward(self, q: Array, k: Array, v: Array) -> Pair:
        blocks, shift, last = self.blocks, self.transport.shift, self.blocks.layout.ring_size - 1
        if not last:
            return blocks.forward_own(q, k, v)

        def visit(hop: Array | int, state: tuple[Pair, Pair]) -> tuple[Pair, Pair]:
            visitor, merged = state
            return shift(visitor, "forward keys", hop + 1), blocks.forward_visit(hop, merged, q, visitor)

        visitor = shift((k, v), "forward keys", 1)
        out, lse = blocks.forward_own(q, k, v)
        visitor, merged = _for_hops(1, last, visit, (visitor, (widen(out), lse)))
        out, lse = blocks.forward_visit(last, merged, q, visitor)
        return out.astype(q.dtype), lse

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> Gradients:
        """The sums of dK and dV follow their keys one hop behind, and their last hop brings them home."""
        blocks, shift, last = self.blocks, self.transport.shift, self.blocks.layout.ring_size - 1
        saved = (q, out, lse, dout)
        if not last:
            return blocks.backward_alone(saved, (k, v))

        def visit(hop: Array | int, state: tuple[Pair, Pair | None, Array], send_keys: bool = True) -> Any:
            visitor, sums, dq = state
            arriving = shift(visitor, "backward keys", hop + 1) if send_keys else None
            arriving_sums = sums and shift(sums, "key gradients", hop - 1)
            dq, parts = blocks.backward_visit(hop, dq, saved, visitor)
            return arriving, add(arriving_sums, parts) if arriving_sums else parts, dq

        visitor = shift((k, v), "backward keys", 1)
        own_early, own_late = blocks.own_in_parts()
        dq, early = blocks.backward(own_early, 0, widen(jnp.zeros_like(q)), saved, (k, v))
        state = (visitor, None, dq)
        if last > 1:
            state = _for_hops(2, last, visit, visit(1, state))
        _, sums, dq = visit(last, state, send_keys=False)
        sums = shift(sums, "key gradients", last)
        dq, late = blocks.backward(own_late, 0, dq, saved, (k, v))
        dk, dv = add(sums, early, late)
        return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype)


def _for_hops(first: int, stop: int, visit: Callable[..., Any], state: Any) -> Any:
    """A loop, so that compile time does not grow with the ring."""
    return jax.lax.fori_loop(first, stop, visit, state) if first < stop else state

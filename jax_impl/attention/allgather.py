"""The ring's blocks with one collective in place of its hops: every rank holds all keys while a layer runs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.attention.blocks import Blocks, Pair, add
from jax_impl.attention.kernel import Gradients
from jax_impl.attention.transport import Transport
from jax_impl.loss import widen


@dataclass(frozen=True)
class AllGather:
    blocks: Blocks
    transport: Transport

    def forward(self, q: Array, k: Array, v: Array) -> Pair:
        blocks, everyone = self.blocks, self.transport.all_gather((k, v))

        def visit(hop: Array, merged: Pair) -> Pair:
            return blocks.forward_visit(hop, merged, q, self._visitor(everyone, hop))

        out, lse = blocks.forward_own(q, k, v)
        out, lse = jax.lax.fori_loop(1, blocks.layout.ring_size, visit, (widen(out), lse))
        return out.astype(q.dtype), lse

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> Gradients:
        blocks, everyone, saved = self.blocks, self.transport.all_gather((k, v)), (q, out, lse, dout)

        def visit(hop: Array, state: tuple[Array, Pair]) -> tuple[Array, Pair]:
            dq, parts = blocks.backward_visit(hop, state[0], saved, self._visitor(everyone, hop))
            return dq, jax.tree.map(lambda sums, part: sums.at[blocks.source(hop)].set(part), state[1], parts)

        own_early, own_late = blocks.own_in_parts()
        dq, early = blocks.backward(own_early, 0, widen(jnp.zeros_like(q)), saved, (k, v))
        zeros = widen(jnp.zeros_like(everyone[0]))
        dq, sums = jax.lax.fori_loop(1, blocks.layout.ring_size, visit, (dq, (zeros, zeros)))
        mine = self.transport.reduce_scatter(sums)
        dq, late = blocks.backward(own_late, 0, dq, saved, (k, v))
        dk, dv = add(mine, early, late)
        return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype)

    def _visitor(self, everyone: Pair, hop: Array) -> Pair:
        return everyone[0][self.blocks.source(hop)], everyone[1][self.blocks.source(hop)]

"""The ring's blocks with one collective in place of its hops: every rank holds all keys while a layer runs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.attention.blocks import Blocks
from jax_impl.attention.kernels.interface import Gradients, Pair
from jax_impl.attention.transport import Transport
from jax_impl.products import widen


@dataclass(frozen=True)
class AllGather:
    blocks: Blocks
    transport: Transport

    def forward(self, q: Array, k: Array, v: Array) -> Pair:
        blocks, everyone = self.blocks, self.transport.all_gather(jnp.stack([k, v]))

        def visit(hop: Array, merged: Pair) -> Pair:
            return blocks.forward_visit(hop, merged, q, everyone[blocks.source(hop)])

        out, lse = blocks.forward_own(q, k, v)
        out, lse = jax.lax.fori_loop(1, blocks.layout.ring_size, visit, (blocks.as_sum(out), lse))
        return out.astype(q.dtype), lse

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> Gradients:
        blocks, everyone, saved = self.blocks, self.transport.all_gather(jnp.stack([k, v])), (q, out, lse, dout)

        def visit(hop: Array, state: Pair) -> Pair:
            dq, sums = state
            dq, parts = blocks.backward_visit(hop, dq, saved, everyone[blocks.source(hop)])
            return dq, sums.at[blocks.source(hop)].set(parts)

        zeros = (widen(jnp.zeros_like(q)), blocks.as_sum(jnp.zeros_like(everyone)))
        dq, sums = jax.lax.fori_loop(1, blocks.layout.ring_size, visit, zeros)
        sums, saved = jax.lax.optimization_barrier((sums, saved))  # the own block comes last, and hides the reduction
        return blocks.backward_own(dq, self.transport.reduce_scatter(sums), saved, (k, v))

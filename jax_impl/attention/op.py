"""Attention as one `custom_vjp` around the whole exchange. Autodiff through a merge would be silently wrong."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.config.schema import Config
from common.mesh.pieces import ALL_HEADS, HeadGroup, head_groups
from common.mesh.window import Chain
from common.step.choices import require_window
from jax_impl.attention.allgather import AllGather
from jax_impl.attention.blocks import Blocks
from jax_impl.attention.kernels.interface import Gradients, Kernel
from jax_impl.attention.ring import Ring
from jax_impl.attention.sinks import sink_gradients, with_sinks
from jax_impl.attention.transport import Transport
from jax_impl.attention.ulysses import Ulysses
from jax_impl.attention.window import Window

Mask = tuple[Array | None, Array | None]  # the documents and the parts of pairs, as `Blocks` takes them


@dataclass(frozen=True)
class Attention:
    kernel: Kernel
    transport: Transport
    gathers: bool = False
    beside_fsdp: bool = False
    groups: tuple[HeadGroup, ...] = ALL_HEADS
    keeps_heads: bool = True  # False: under Ulysses, the backward pass gets its inputs by all-to-all again
    window: int = 0

    @classmethod
    def of(cls, config: Config, kernel: Kernel, transport: Transport) -> "Attention":
        gathers, beside_fsdp = config.parallel.cp_mode == "allgather", config.parallel.sharding == "fsdp"
        groups = head_groups(config, transport.layout)
        return cls(kernel, transport, gathers, beside_fsdp, groups, config.speed.recompute != "selective")

    def with_window(self, window: int) -> "Attention":
        """One that covers the whole sequence is none."""
        return replace(self, window=window if window < self.transport.layout.seq_len else 0)

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        window: int,
        sinks: Array | None = None,
        *,
        documents: Array | None,
        parts: Array | None = None,
    ) -> Array:
        """Causal attention over the whole sequence for this rank's tokens, all [batch, tokens, heads, head_dim]."""
        require_window(self.transport.layout, window)
        attend = _attention if self.transport.layout.all_to_all_size == 1 else _attention_by_heads
        return attend(self.with_window(window), q, *self._with_copies(k, v), self._own(sinks), (documents, parts))

    def by_heads(self, attend: Callable[..., Array], q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        """`attend`, between the all-to-alls, if there are any. For decoding, so it has no gradient."""
        attend = partial(attend, sinks=self._own(sinks))
        if self.transport.layout.all_to_all_size == 1:
            return attend(q, k, v)
        return Ulysses(self.transport).forward(attend, q, *self._with_copies(k, v))[0]

    def _own(self, sinks: Array | None) -> Array | None:
        """Those of the heads that the all-to-all brings to this rank."""
        layout = self.transport.layout
        if sinks is None or layout.all_to_all_size == 1:
            return sinks
        index = layout.index_along("all_to_all", jax.lax.axis_index(self.transport.axes))
        return sinks.reshape(layout.all_to_all_size, -1)[index]

    def by_group(self, sinks: Array | None) -> Iterator[Array | None]:
        return (None if sinks is None else sinks[group.queries] for group in self.groups)

    def _with_copies(self, k: Array, v: Array) -> list[Array]:
        copies = self.transport.layout.kv_repeats(k.shape[2])
        return [jnp.repeat(x, copies, axis=2) if copies > 1 else x for x in (k, v)]

    def exchange(
        self, documents: Array | None, parts: Array | None = None, in_flight: Any = None
    ) -> Ring | AllGather | Window:
        layout = self.transport.layout
        if self.window:
            chain = Chain(layout, self.window).for_rows(documents)
            return Window(self.kernel, self.transport, chain, documents, has_other_transfers=self.beside_fsdp)
        blocks = Blocks(self.kernel, layout, self.transport.ring_rank(), documents, parts)
        if self.gathers and layout.ring_size > 1:
            return AllGather(blocks, self.transport)
        return Ring(blocks, self.transport, self.beside_fsdp or layout.all_to_all_size > 1, in_flight)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(attention: Attention, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> Array:
    return _forward(attention, q, k, v, sinks, mask)[0]


def _forward(attention: Attention, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> tuple[Array, Any]:
    with jax.named_scope("attention"):
        out, lse = checkpoint_name(with_sinks(*attention.exchange(*mask).forward(q, k, v), sinks), "attention")
    return out, (mask, sinks, (q, k, v, out, lse))


def _backward(attention: Attention, saved: Any, dout: Array) -> tuple[Array | None, ...]:
    mask, sinks, tensors = saved
    with jax.named_scope("attention"):
        gradients = attention.exchange(*mask).backward(*tensors, dout)  # type: ignore[call-arg]
        dsinks = None if sinks is None else sink_gradients(sinks, tensors[3], tensors[4], dout)
    # Several fusions read these. Without the barrier XLA would keep the ring's fp32 sums for them, at twice the size.
    return *jax.lax.optimization_barrier(gradients), dsinks, None


_attention.defvjp(_forward, _backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention_by_heads(attention: Attention, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask) -> Array:
    return _forward_by_heads(attention, q, k, v, sinks, mask)[0]


def _forward_by_heads(
    attention: Attention, q: Array, k: Array, v: Array, sinks: Array | None, mask: Mask
) -> tuple[Array, Any]:
    by_group, lses = attention.by_group(sinks), []

    def attend(q: Array, k: Array, v: Array) -> Array:
        out, lse = with_sinks(*attention.exchange(*mask).forward(q, k, v), next(by_group))
        lses.append(lse)
        return out

    with jax.named_scope("attention"):
        out, kept = Ulysses(attention.transport, attention.groups).forward(attend, q, k, v)
    out, lses = checkpoint_name((out, lses), "attention")
    if attention.keeps_heads:
        return out, (mask, sinks, lses, checkpoint_name(kept, "exchanged"), [])
    return out, (mask, sinks, lses, [], [out, q, k, v])


def _backward_by_heads(attention: Attention, saved: Any, dout: Array) -> tuple[Array | None, ...]:
    (documents, parts), sinks, lses, kept, again = saved
    by_group, dsinks = attention.by_group(sinks), []

    def back(in_flight: list[Array], *tensors: Array) -> Gradients:
        if (of_group := next(by_group)) is not None:
            dsinks.append(sink_gradients(of_group, *tensors[3:]))
        return attention.exchange(documents, parts, in_flight).backward(*tensors)

    with jax.named_scope("attention"):
        gradients = Ulysses(attention.transport, attention.groups).backward(back, lses, dout, kept, again)
    return *gradients, jnp.concatenate(dsinks) if dsinks else None, None


_attention_by_heads.defvjp(_forward_by_heads, _backward_by_heads)

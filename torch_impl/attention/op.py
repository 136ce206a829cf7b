"""Attention as custom ops, so that a compiled block is one graph whatever the ring does inside."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.config.schema import Config
from common.mesh.layout import Layout, kv_heads_of_rank
from common.mesh.pieces import head_groups
from common.mesh.ring_plan import ring_plan
from common.mesh.window import Chain, window_plan
from common.model.layers import layer_kinds
from common.step.choices import require_window
from torch_impl.attention.allgather import AllGather
from torch_impl.attention.buffers import Buffer, TwoInboxes
from torch_impl.attention.kernels.interface import Gradients, Kernel
from torch_impl.attention.ring import Ring
from torch_impl.attention.sinks import sink_gradients, with_sinks
from torch_impl.attention.sums import Sums
from torch_impl.attention.ulysses import Ulysses
from torch_impl.attention.window import Window
from torch_impl.linear import Runtime
from torch_impl.parallel.mesh import Mesh

Exchange = Ring | AllGather | Window
ByWindow = Callable[[int], Exchange]


class Exchanges:
    """Plans each micro-batch's `Attention`. The kernel, the buffers and the compiled sums outlive it."""

    def __init__(self, config: Config, layout: Layout, mesh: Mesh, kernel: Kernel, runtime: Runtime) -> None:
        self._config = config
        self._layout = layout
        self._mesh = mesh
        self._kernel = kernel
        self._dtype = getattr(torch, runtime.precision.attention)
        self._windows = {kind.window for kind in layer_kinds(config.model)}
        # In fp32, eager operations already work in place.
        has_more_terms = bool(layout.windows) or layout.shares_prompts
        fuses = runtime.precision.attention != runtime.precision.wide and (layout.ring_size > 1 or has_more_terms)
        self._sums = Sums(runtime.compile if fuses else None, layout.sums_over_hops or has_more_terms)
        self._inboxes = TwoInboxes(mesh.ring)
        self._outbox = Buffer()
        self._edge_buffers: defaultdict[object, Buffer] = defaultdict(Buffer)

    def compile_sums(self) -> None:
        (_, tokens, heads, head_dim), _ = self._layout.attention_shapes(self._config)
        row = [tokens, heads // len(head_groups(self._config, self._layout)), head_dim]
        self._sums.compile_for(row, self._dtype, self._mesh.device)

    def resized(self, config: Config, layout: Layout) -> "Exchanges":
        """For batches of another shape than the run's."""
        other = copy(self)
        other._config, other._layout = config, layout
        other._sums = Sums(None, layout.sums_over_hops or bool(layout.windows))
        return other

    def attention(self, documents: np.ndarray | None, parts: np.ndarray | None = None) -> "Attention":
        layout = self._layout
        ring = self._mesh.ring
        plan = ring_plan(layout, ring.index, documents, parts)
        full: Exchange = Ring(self._kernel, self._inboxes, plan, self._sums, self._outbox)
        if self._config.parallel.cp_mode == "allgather" and layout.ring_size > 1:
            full = AllGather(self._kernel, ring, plan, self._sums)

        @cache
        def exchange(window: int) -> Exchange:
            require_window(layout, window)
            if not 0 < window < layout.seq_len:  # one that covers the whole sequence is none
                return full
            band = window_plan(Chain(layout, window), ring.index, self._config.train.micro_batch_size, documents)
            return Window(self._kernel, ring, band, self._sums, self._edge_buffers)

        for window in self._windows.intersection(layout.windows):  # now, so that no layer waits for its plan
            exchange(window)
        kv_repeats = layout.kv_repeats(kv_heads_of_rank(self._config.model.n_kv_heads, layout.tp))
        ulysses = Ulysses(self._mesh.all_to_all, head_groups(self._config, layout))
        return Attention(exchange, ulysses, kv_repeats, keeps_heads=self._config.speed.recompute != "selective")


class Attention:
    """One micro-batch's plan and its means. Keep it alive until the backward pass is over.

    An op takes only tensors and numbers, and a number would be compiled in. So it takes a handle, a CPU tensor that
    names this object, and new documents cause no recompilation.
    """

    def __init__(self, exchange: ByWindow, ulysses: Ulysses, kv_repeats: int, keeps_heads: bool) -> None:
        """Without `keeps_heads`, the backward pass of Ulysses gets its inputs by all-to-all again."""
        self._exchange = exchange
        self._ulysses = ulysses
        self._trades_heads = ulysses.ranks.size > 1
        self._kv_repeats = kv_repeats
        self._kept_heads = ulysses.kept_heads() if self._trades_heads and keeps_heads else None
        self._handle = torch.tensor(id(self))
        _LIVE[id(self)] = self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        """Causal attention over the whole sequence for this rank's tokens, all [batch, tokens, heads, head_dim]."""
        k, v = self._with_copies(k, v)
        heads = (x.contiguous() for x in (q, k, v))
        return attention(*heads, self._own(sinks), self._handle, window, self._kept_heads)[0]

    def over_ring(self, window: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """This and the next are for decoding, and have no gradient."""
        return with_sinks(*self._exchange(window).forward(q.contiguous(), k.contiguous(), v.contiguous()), sinks)[0]

    def by_heads(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """`attend`, between the all-to-alls, if there are any."""
        attend = partial(attend, sinks=self._own(sinks))
        if not self._trades_heads:
            return attend(q, k, v)
        k, v = self._with_copies(k, v)
        return Ulysses(self._ulysses.ranks).forward(attend, q, k, v)[0]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int) -> list[Tensor]:
        """The output, the log-sum-exp, and what Ulysses keeps. It gives those in the shapes of this rank's tokens."""
        by_group, lses = iter(self._by_group(sinks)), []

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, lse = with_sinks(*self._exchange(window).forward(q, k, v), next(by_group))
            lses.append(lse)
            return out.contiguous()

        if not self._trades_heads:
            return [attend(q, k, v), lses[0].contiguous()]
        out, kept = self._ulysses.forward(attend, q, k, v, keeps=bool(self._kept_heads))
        batch, tokens, heads, head_dim = q.shape
        return [out, torch.stack(lses).view(batch, heads, tokens), *(x.view(batch, tokens, -1, head_dim) for x in kept)]

    def backward(
        self, saved: list[Tensor], sinks: Tensor | None, lse: Tensor, dout: Tensor, window: int
    ) -> list[Tensor]:
        """The gradients of q, k, v and any sinks. `saved` is what Ulysses kept, or else the output, q, k and v."""
        by_group, dsinks = iter(self._by_group(sinks)), []

        def back(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
            if (of_group := next(by_group)) is not None:
                dsinks.append(sink_gradients(of_group, out, lse, dout))
            return self._exchange(window).backward(q, k, v, out, lse, dout)

        if self._trades_heads:
            gradients = self._backward_by_heads(back, saved, lse, dout)
        else:
            out, q, k, v = saved
            gradients = back(q, k, v, out, lse, dout)
        return [*gradients, torch.cat(dsinks)] if dsinks else [*gradients]

    def _backward_by_heads(self, back: Callable, saved: list[Tensor], lse: Tensor, dout: Tensor) -> Gradients:
        batch, tokens, _, head_dim = dout.shape
        tokens *= self._ulysses.ranks.size
        lses = list(lse.view(len(self._ulysses.groups), batch, -1, tokens))
        if self._kept_heads:
            return self._ulysses.backward(back, lses, dout, [x.view(batch, tokens, -1, head_dim) for x in saved], [])
        return self._ulysses.backward(back, lses, dout, [], saved)

    def _own(self, sinks: Tensor | None) -> Tensor | None:
        """Those of the heads that the all-to-all brings to this rank."""
        return None if sinks is None else sinks.chunk(self._ulysses.ranks.size)[self._ulysses.ranks.index]

    def _by_group(self, sinks: Tensor | None) -> list[Tensor | None]:
        return [None if sinks is None else sinks[group.queries] for group in self._ulysses.groups]

    def _with_copies(self, k: Tensor, v: Tensor) -> list[Tensor]:
        return [x.repeat_interleave(self._kv_repeats, dim=2) if self._kv_repeats > 1 else x for x in (k, v)]


_LIVE: weakref.WeakValueDictionary[int, Attention] = weakref.WeakValueDictionary()


def run_forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, handle: Tensor, window: int, kept_heads: list[int] | None
) -> list[Tensor]:
    return _LIVE[int(handle)].forward(q, k, v, sinks, window)


def run_backward(
    saved: list[Tensor], sinks: Tensor | None, lse: Tensor, dout: Tensor, handle: Tensor, window: int, kv_heads: int
) -> list[Tensor]:
    return [x.contiguous() for x in _LIVE[int(handle)].backward(saved, sinks, lse, dout, window)]


attention = torch.library.custom_op("twinring::attention", run_forward, mutates_args=())
attention_backward = torch.library.custom_op("twinring::attention_backward", run_backward, mutates_args=())
ATTENTION = torch.ops.twinring.attention.default


@attention.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, handle: Tensor, window: int, kept_heads: list[int] | None
) -> list[Tensor]:
    batch, tokens, heads, head_dim = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))
    return [q.new_empty(q.shape), lse, *(q.new_empty((batch, tokens, count, head_dim)) for count in kept_heads or ())]


@attention_backward.register_fake
def _(
    saved: list[Tensor], sinks: Tensor | None, lse: Tensor, dout: Tensor, handle: Tensor, window: int, kv_heads: int
) -> list[Tensor]:
    batch, tokens, _, head_dim = dout.shape
    dk, dv = (dout.new_empty((batch, tokens, kv_heads, head_dim)) for _ in range(2))
    dsinks = [] if sinks is None else [sinks.new_empty(sinks.shape)]
    return [dout.new_empty(dout.shape), dk, dv, *dsinks]


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (q, k, v, sinks, handle, ctx.window, _), (out, lse, *kept) = inputs, output
    ctx.kv_heads = k.shape[2]
    ctx.mark_non_differentiable(lse, *kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(handle, sinks, lse, *(kept or (out, q, k, v)))


def _attention_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    handle, sinks, lse, *saved = ctx.saved_tensors
    dout = gradients[0].contiguous()
    dq, dk, dv, *dsinks = attention_backward(saved, sinks, lse, dout, handle, ctx.window, ctx.kv_heads)
    return dq, dk, dv, dsinks[0] if dsinks else None, None, None, None


attention.register_autograd(_attention_gradients, setup_context=_save_attention)

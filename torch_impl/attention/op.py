"""Attention as custom ops, so that a compiled block is one graph whatever the ring does inside."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_impl.attention import ulysses
from torch_impl.attention.allgather import AllGather
from torch_impl.attention.kernels.interface import Gradients
from torch_impl.attention.ring import Ring
from torch_impl.attention.window import Window
from torch_impl.parallel.group import Group


@dataclass(frozen=True)
class Route:
    """An op takes only tensors and numbers, and a number would be compiled in. So it takes a CPU tensor that names the
    micro-batch's `Attention`, and new documents cause no recompilation.

    This is no tuple, because FSDP moves a tuple's tensors to the GPU, and the host would wait to read that one back.
    """

    ticket: Tensor
    all_to_all_size: int
    kv_repeats: int


@dataclass(eq=False)
class Attention:
    """One micro-batch's plan and its means. Keep it alive until the backward pass is over."""

    exchange: Ring | AllGather
    all_to_all: Group | None = None
    kv_repeats: int = 1
    windowed: Mapping[int, Ring | AllGather | Window] = field(default_factory=dict)  # for each of the model's windows

    def exchange_for(self, window: int) -> Ring | AllGather | Window:
        return self.windowed[window] if window else self.exchange

    def route(self) -> Route:
        _LIVE[id(self)] = self
        return Route(torch.tensor(id(self)), self.all_to_all.size if self.all_to_all else 1, self.kv_repeats)


_LIVE: weakref.WeakValueDictionary[int, Attention] = weakref.WeakValueDictionary()


def attend(q: Tensor, k: Tensor, v: Tensor, route: Route, window: int = 0) -> Tensor:
    """Causal attention over the whole sequence for this rank's tokens, all [batch, tokens, heads, head_dim]."""
    size = route.all_to_all_size
    if route.kv_repeats > 1:
        k, v = (x.repeat_interleave(route.kv_repeats, dim=2) for x in (k, v))
    if size > 1:
        q, k, v = (ulysses.split_heads(x, size, lambda parts: all_to_all(parts, route.ticket)) for x in (q, k, v))
    out = attention(q.contiguous(), k.contiguous(), v.contiguous(), route.ticket, window)[0]
    return ulysses.split_tokens(out, size, lambda parts: all_to_all(parts, route.ticket)) if size > 1 else out


def run_forward(q: Tensor, k: Tensor, v: Tensor, ticket: Tensor, window: int = 0) -> tuple[Tensor, Tensor]:
    out, lse = _LIVE[int(ticket)].exchange_for(window).forward(q, k, v)
    return out.contiguous(), lse.contiguous()


def run_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, ticket: Tensor, window: int = 0
) -> Gradients:
    dq, dk, dv = _LIVE[int(ticket)].exchange_for(window).backward(q, k, v, out, lse, dout)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def run_all_to_all(parts: Tensor, ticket: Tensor) -> Tensor:
    group = _LIVE[int(ticket)].all_to_all
    assert group is not None
    return group.all_to_all(parts.contiguous(), "heads")


attention = torch.library.custom_op("twinring::attention", run_forward, mutates_args=())
attention_backward = torch.library.custom_op("twinring::attention_backward", run_backward, mutates_args=())
all_to_all = torch.library.custom_op("twinring::all_to_all", run_all_to_all, mutates_args=())


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, ticket: Tensor, window: int = 0) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))


@attention_backward.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, ticket: Tensor, window: int = 0
) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@all_to_all.register_fake
def _(parts: Tensor, ticket: Tensor) -> Tensor:
    return parts.new_empty(parts.shape)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)


def _attention_gradients(ctx: Any, dout: Tensor, _dlse: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, ticket, out, lse = ctx.saved_tensors
    return *attention_backward(q, k, v, out, lse, dout.contiguous(), ticket, ctx.window), None, None


attention.register_autograd(_attention_gradients, setup_context=_save_attention)
all_to_all.register_autograd(  # an all-to-all is its own transpose
    lambda ctx, gradient: (all_to_all(gradient, ctx.saved_tensors[0]), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

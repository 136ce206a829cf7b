"""The ring as a PyTorch function, and what a plugin's block needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from common.cluster.progress import Progress
from common.kernels.check import Attended, Case
from common.mesh.layout import Layout
from common.mesh.ring_plan import ring_plan
from common.mesh.window import Chain, window_plan
from torch_impl.attention.buffers import TwoInboxes
from torch_impl.attention.kernels.choice import KERNELS, make_kernel, run_case
from torch_impl.attention.kernels.interface import Kernel
from torch_impl.attention.ring import Ring
from torch_impl.attention.sinks import sink_gradients, with_sinks
from torch_impl.attention.window import Window
from torch_impl.parallel.group import Group
from torch_impl.pointwise import rms_norm
from twinring._ring import Use, check_inputs, first_sound_kernel, ring_layout

__all__ = ["ring_attention", "rms_norm"]


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    documents: Tensor | None = None,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over the whole sequence, for this rank's tokens. Every rank of the group calls it together.

    All are [batch, this rank's tokens, heads, size], with the tokens at `twinring.positions`. `documents` is
    [batch, this rank's tokens]: a new document begins wherever it changes along the whole sequence. `window` is the
    number of keys that a query sees, its own included, or 0 for all. `sinks` has one more score for each query head.
    """
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    check_inputs((q, k, v, documents, sinks), {_name_of(x.dtype) for x in (q, k, v)})
    ranks = _ranks_of(group)
    layout = ring_layout(q.shape[1] * ranks.size, ranks.size, window)
    whole = None if documents is None else _numbered(documents.to(q.device), ranks, layout)
    with torch.autocast(q.device.type, enabled=False):
        use = Use(_name_of(q.dtype), (q.shape[2], *k.shape[2:]), documents is not None, bool(layout.windows))
        exchange = _exchange(_kernel(q.device, use), ranks, layout, len(q), whole)
        sinks = None if sinks is None else sinks.to(torch.promote_types(q.dtype, torch.float32))
        return _RingAttention.apply(exchange, q.contiguous(), k.contiguous(), v.contiguous(), sinks)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Callable[[], Ring | Window], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        out, lse = with_sinks(*exchange().forward(q, k, v), sinks)
        out = out.contiguous()
        ctx.save_for_backward(q, k, v, out, lse.contiguous(), sinks)
        ctx.exchange = exchange
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        with torch.autocast(dout.device.type, enabled=False):
            dsinks = None if sinks is None else sink_gradients(sinks, out, lse, dout)
            return None, *ctx.exchange().backward(q, k, v, out, lse, dout.contiguous()), dsinks


def _exchange(
    kernel: Kernel, ranks: Group, layout: Layout, rows: int, documents: np.ndarray | None
) -> Callable[[], Ring | Window]:
    """Each call has new buffers, so that no layer keeps messages from one pass to the other."""
    if layout.windows:
        band = window_plan(Chain(layout, *layout.windows), ranks.index, rows, documents)
        return lambda: Window(kernel, ranks, band)
    plan = ring_plan(layout, ranks.index, documents)
    return lambda: Ring(kernel, TwoInboxes(ranks), plan)


def _ranks_of(group: dist.ProcessGroup | None) -> Group:
    if group is None and not dist.is_initialized():
        return Group("ring", [0], 0, None, Progress())
    handle = group or dist.group.WORLD
    return Group("ring", dist.get_process_group_ranks(handle), dist.get_rank(handle), handle, Progress())


def _numbered(documents: Tensor, ranks: Group, layout: Layout) -> np.ndarray:
    """Of the whole sequences, from 0 in each row. The plan is made on the host, so this waits for the device."""
    labels = layout.join(ranks.gather(documents.contiguous(), "documents")().cpu().numpy())
    return np.cumsum(np.diff(labels, axis=1, prepend=labels[:, :1]) != 0, axis=1)


@cache
def _kernel(device: torch.device, use: Use) -> Kernel:
    dtype, masked = getattr(torch, use.dtype), use.masked

    def run(name: str, case: Case) -> Attended:
        return run_case(make_kernel(name, device, dtype, masked), case, device, dtype)

    name = first_sound_kernel(list(KERNELS), run, use, device.type != "cpu")
    return make_kernel(name, device, dtype, masked)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

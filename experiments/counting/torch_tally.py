"""Counts what the mock runtime cannot see in PyTorch's step: attention's work, and the exchanges by name."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from experiments.counting.mock_cuda import runtime
from experiments.counting.tally import Tally
from torch_impl.attention.allgather import AllGather
from torch_impl.attention.kernels.interface import Gradients, Kernel
from torch_impl.attention.ring import Ring
from torch_impl.attention.sums import Sums
from torch_impl.attention.window import Window
from torch_impl.parallel.group import Group, Wait

aten = torch.ops.aten
_COPIES = (aten.to, aten._to_copy, aten.contiguous, aten.clone, aten.cat, aten.stack, aten.copy_)


@dataclass
class TorchTally(Tally):
    # The part of `bytes_by_exchange` with no matmul or attention launched between its post and the wait for it.
    exposed_by_exchange: Counter[str] = field(default_factory=Counter)
    elements_copied_in_attention: int = 0  # by casts and copies outside the kernels
    bytes_moved_in_attention: int = 0  # read and written outside the kernels, by merges, sums and copies


class CountedKernel(Kernel):
    """Counts the pairs that it is asked for, and not a kernel's padding."""

    def __init__(self, kernel: Kernel, tally: Tally) -> None:
        self._kernel = kernel
        self._tally = tally

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        self._count(q, k, causal, backward=False)
        return self._kernel.forward(q, k, v, causal)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool
    ) -> Gradients:
        self._count(q, k, causal, backward=True)
        return self._kernel.backward(q, k, v, out, lse, dout, causal)

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        self._count_documents(q, bounds, backward=False)
        return self._kernel.forward_packed(q, k, v, bounds)

    def backward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        self._count_documents(q, bounds, backward=True)
        return self._kernel.backward_packed(q, k, v, out, lse, dout, bounds)

    def _count_documents(self, q: Tensor, bounds: tuple[int, ...], backward: bool) -> None:
        for first, stop in pairwise(bounds):
            self._count(q[:, first:stop], q[:, first:stop], True, backward)

    def _count(self, q: Tensor, k: Tensor, causal: bool, backward: bool) -> None:
        self._tally.add_attention(q.shape, k.shape[1], causal, backward)
        self._tally.order.append("kernel")


@contextmanager
def tallied(tally: TorchTally) -> Iterator[None]:
    """Starts the tally's counts afresh, and adds to them what runs within."""
    tally.attention_flops = 0
    tally.order.clear()
    watchers: list[tuple[Any, str, Callable[..., Any]]] = [
        (Group, "_post", _post),
        (Group, "trade", _trade),
        (torch, "_grouped_mm", _grouped_mm),
        (Sums, "_run", _fused_sum),
        *((kind, way, _attention) for kind in (Ring, AllGather, Window) for way in ("forward", "backward")),
    ]
    with ExitStack() as stack:
        for owner, name, watcher in watchers:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), watcher, tally)))
        yield


def _around(function: Callable[..., Any], watcher: Callable[..., Any], tally: Tally) -> Callable[..., Any]:
    return lambda *arguments: watcher(tally, function, *arguments)


def _post(tally: TorchTally, post: Callable[..., Wait], group: Group, label: str, x: Tensor, *rest: Any) -> Wait:
    done = post(group, label, x, *rest)
    if group.size == 1:
        return done
    name = label.partition(", hop")[0]
    size = x.nbytes * (group.size if name.startswith(("all-gather", "reduce-")) else 1)
    if "(with " not in label:  # a trade counts its own
        tally.bytes_by_exchange[name] += size
    tally.order.append(f"post {name}")
    before = _kernels(tally)

    def wait() -> None:
        tally.order.append(f"wait {name}")
        holds_up_compute = torch.cuda.current_stream() == torch.cuda.default_stream()  # FSDP waits on its own streams
        if holds_up_compute and _kernels(tally) == before:
            tally.exposed_by_exchange[name] += size
        done()

    return wait


def _kernels(tally: Tally) -> float:
    """Grows with every launch of a matmul or of attention."""
    return runtime.counter("matmuls") + tally.matmuls + tally.attention_flops


def _trade(tally: Tally, trade: Callable[..., Wait], group: Group, outgoing: Mapping[int, Tensor], *rest: Any) -> Wait:
    _, name, _ = rest
    tally.bytes_by_exchange[name] += sum(x.nbytes for x in outgoing.values())
    return trade(group, outgoing, *rest)


def _grouped_mm(tally: Tally, grouped_mm: Callable[..., Tensor], a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    tally.matmuls += 1
    tally.matmul_flops += 2 * a.numel() * b.shape[-1]
    return grouped_mm(a, b, ends)


def _attention(tally: TorchTally, run: Callable[..., Any], *arguments: Any) -> Any:
    with _Traffic(tally):
        return run(*arguments)


def _fused_sum(tally: TorchTally, run: Callable[..., None], sums: Sums, function: Any, *tensors: Tensor) -> None:
    """One kernel: it reads each tensor once and writes the first, which only a merge also reads."""
    if not sums.is_fused(*tensors):
        return run(sums, function, *tensors)
    tally.bytes_moved_in_attention += sum(x.nbytes for x in tensors)
    if function.__name__ == "_merge":
        tally.bytes_moved_in_attention += tensors[0].nbytes
    with _disable_current_modes():
        return run(sums, function, *tensors)


class _Traffic(TorchDispatchMode):
    """An eager operation is one pass: it reads its inputs and writes its result."""

    def __init__(self, tally: TorchTally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.name()
        if func.namespace != "aten" or func.is_view or "empty" in name or "attention" in name:
            return result
        inputs = args[1:] if func.overloadpacket in (aten.copy_, aten.zero_) or "new_" in name else args
        tensors = [x for x in tree_leaves((inputs, result)) if isinstance(x, Tensor)]
        self._tally.bytes_moved_in_attention += sum(x.nbytes for x in tensors)
        if func.overloadpacket in _COPIES:
            self._tally.elements_copied_in_attention += result.numel()
        return result

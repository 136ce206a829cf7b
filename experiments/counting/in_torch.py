"""The PyTorch backend's own step on meta tensors, which have shapes and no values: a wait for one would fail."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from common.backend.interface import Setup
from common.cluster.job import Job
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.schema import Config
from common.context.layout import Layout
from common.model.precision import Precision
from experiments.counting.tally import Tally
from experiments.measure import random_batch
from torch_impl.attention import op
from torch_impl.attention.kernels.gpu import AtenFlash
from torch_impl.attention.kernels.interface import Gradients
from torch_impl.backend import TorchBackend
from torch_impl.parallel import tensor
from torch_impl.parallel.group import Group, Wait
from torch_impl.parallel.mesh import mesh_of

aten = torch.ops.aten
_COPIES = (aten.to, aten._to_copy, aten.contiguous, aten.clone, aten.cat, aten.stack, aten.copy_)
_OPENED = {
    torch.ops.twinring.attention.default: op.run_forward,
    torch.ops.twinring.attention_backward.default: op.run_backward,
    torch.ops.twinring.all_to_all.default: op.run_all_to_all,
    torch.ops.twinring.tp_gather.default: tensor.run_gather,
    torch.ops.twinring.tp_scatter.default: tensor.run_scatter,
}


@dataclass(frozen=True)
class CountingGroup(Group):
    """Stands in for the other ranks."""

    tally: Tally

    def shift(
        self, tensors: Sequence[Tensor], name: str, hop: int, into: list[Tensor] | None = None
    ) -> Callable[[], list[Tensor]]:
        received = into or [torch.empty_like(x) for x in tensors]
        done = self._note(name, sum(x.nbytes for x in tensors))
        return lambda: (done(), tensors, received)[2]  # what is being sent stays alive until then

    def trade(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], name: str, hop: int) -> Wait:
        return self._note(name, sum(x.nbytes for x in outgoing.values())) if outgoing or incoming else lambda: None

    def _post(self, name: str, x: Tensor, start: Callable[[], list[Any]], peers: set[int] | None = None) -> Wait:
        is_a_share = name.startswith(("all-gather", "reduce-scatter"))
        return self._note(name, x.nbytes * (self.size if is_a_share else 1)) if self.size > 1 else lambda: None

    def _note(self, name: str, size: int) -> Wait:
        self.tally.bytes_by_exchange[name] += size
        self.tally.order.append(f"post {name}")
        return lambda: self.tally.order.append(f"wait {name}")


class CountingFlash(AtenFlash):
    """A packed call's cost depends on its edges, which a meta tensor does not hold."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        self._count(q, bounds, backward=False)
        return super().forward_packed(q, k, v, bounds)

    def backward_packed(self, *inputs: Any) -> Gradients:
        self._count(inputs[0], inputs[-1], backward=True)
        return super().backward_packed(*inputs)

    def _count(self, q: Tensor, bounds: tuple[int, ...], backward: bool) -> None:
        for first, last in pairwise(bounds):
            self._tally.add_attention(q[:, first:last].shape, last - first, True, backward)


class Counting(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.live = 0
        self._tally, self._seen = tally, weakref.WeakSet[Any]()
        self.fusing = self.in_attention = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OPENED:
            fusing, self.fusing, self.in_attention = self.fusing, False, True
            with self:
                result = _OPENED[func](*args)  # type: ignore[operator]
            self.fusing, self.in_attention = fusing, False
            return result
        if func.overloadpacket is aten._fused_adamw_:  # in place, and without a meta kernel in some releases
            return None
        result = func(*args, **(kwargs or {}))
        is_product = func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_, aten._scaled_mm)
        if is_product:
            summed = args[1 if func.overloadpacket is aten._scaled_mm else -1].shape[0]
            self._tally.matmuls += 1
            self._tally.matmul_flops += 2 * result.numel() * summed
        elif func.overloadpacket in (aten._flash_attention_forward, aten._flash_attention_backward):
            self._count_kernel(func, args)
        elif self.in_attention and not self.fusing:
            self._count_traffic(func, args, kwargs or {}, result)
        if is_product:
            self.hold(args)
        if is_product or not self.fusing:
            self.hold(result)
        return result

    def _count_traffic(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """An eager operation is one pass: it reads its inputs and writes its result."""
        is_new = isinstance(result, Tensor) and result.untyped_storage() not in self._seen
        if func.is_view or not (is_new or func._schema.is_mutable) or "empty" in func.name():
            return
        inputs = args[1:] if func.overloadpacket in (aten.copy_, aten.zero_) or "new_" in func.name() else args
        self._tally.bytes_moved_in_attention += sum(
            x.nbytes for x in tree_leaves((inputs, result)) if isinstance(x, Tensor)
        )
        if func.overloadpacket in _COPIES:
            self._tally.elements_copied_in_attention += result.numel()

    def _count_kernel(self, func: Any, args: Any) -> None:
        named = {entry.name: value for entry, value in zip(func._schema.arguments, args, strict=False)}
        q, backward = named["query"], "grad_out" in named
        if q.ndim == 4:
            self._tally.add_attention(q.shape, named["key"].shape[1], named["is_causal"], backward)
        self._tally.order.append("kernel")

    def hold(self, tensors: Any) -> None:
        for storage in (x.untyped_storage() for x in tree_leaves(tensors) if isinstance(x, Tensor) and x.is_meta):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self._tally.peak_bytes = max(self._tally.peak_bytes, self.live)

    def overlook(self, x: Tensor) -> None:
        self._seen.add(x.untyped_storage())

    def _release(self, size: int) -> None:
        self.live -= size


def _traffic_of(graph: Any, inputs: Sequence[Any]) -> int:
    """Of a pointwise graph that works in place, as one kernel: each input is read once, written once, or both."""
    total = 0
    for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        uses = {user.target in (aten.copy.default, aten.copy_.default) and user.args[0] is node for user in node.users}
        total += len(uses) * x.nbytes if isinstance(x, Tensor) else 0
    return total


def count(config: Config, rank: int, steps: int = 1) -> Tally:
    """Blocks are traced and split as torch.compile does it. Within a graph, the inputs and outputs of matmuls and of
    attention count as memory; the pointwise temporaries between them, which the compiler fuses away, do not."""
    tally, layout, progress = Tally(), Layout.of(config), Progress()
    counting = Counting(tally)

    def group(name: str, partition: list[list[int]]) -> Group:
        ranks = next(members for members in partition if rank in members)
        return CountingGroup(name, ranks, ranks.index(rank), None, progress, tally)

    def as_if_fused(graph: Any, _examples: Any) -> Any:
        tally.graphs += 1

        def run(*inputs: Any) -> Any:
            if counting.in_attention:
                tally.bytes_moved_in_attention += _traffic_of(graph, inputs)
            counting.fusing = True
            outputs = graph(*inputs)
            counting.fusing = False
            counting.hold(outputs)
            return outputs

        return make_boxed_func(run)

    tracer = aot_autograd(
        fw_compiler=as_if_fused,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    mesh = mesh_of(config, layout, torch.device("meta"), group("world", [list(range(layout.world))]), group)
    compiler = partial(torch.compile, backend=tracer, fullgraph=True, dynamic=False)
    torch.compiler.reset()

    def on_host(size: int, device: torch.device) -> Tensor:
        with _disable_current_modes():
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
        counting.overlook(buffer)
        tally.host_bytes += size
        return buffer

    with counting, patch("torch_impl.offload.host_bytes", on_host):
        backend = TorchBackend(
            Setup(config, layout, Peers(Job()), progress, print),
            mesh,
            Precision.of(config.precision, "cuda"),
            "aten_flash",
            CountingFlash(tally),
            (lambda function: function) if config.speed.compile is False else compiler,
        )
        tally.state_bytes = counting.live
        for step in range(steps):
            backend.launch_step(random_batch(config, step, 1000), 1e-3)
    return tally

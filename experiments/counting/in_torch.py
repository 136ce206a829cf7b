"""The PyTorch backend's own step on meta tensors, which have shapes and no values: a wait for one would fail."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.cluster.job import Job
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.schema import Config
from common.context.layout import Layout
from common.model.precision import Precision
from common.training.backend import Setup
from experiments.counting.tally import Tally
from experiments.measure import random_batch
from torch_impl.attention import op
from torch_impl.attention.gpu_kernels import AtenFlash
from torch_impl.backend import TorchBackend
from torch_impl.parallel.group import Group, Wait
from torch_impl.parallel.mesh import Mesh

aten = torch.ops.aten
_OPENED = {
    torch.ops.twinring.attention.default: op.run_forward,
    torch.ops.twinring.attention_backward.default: op.run_backward,
    torch.ops.twinring.all_to_all.default: op.run_all_to_all,
}


@dataclass(frozen=True)
class CountingGroup(Group):
    """Stands in for the other ranks."""

    tally: Tally

    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        received = [torch.empty_like(x) for x in tensors]
        done = self._note(name, sum(x.nbytes for x in tensors))
        return lambda: (done(), tensors, received)[2]  # what is being sent stays alive until then

    def _post(self, name: str, tensor: Tensor, start: Callable[[], list[Any]], peers: set[int] | None = None) -> Wait:
        is_a_share = name.startswith(("all-gather", "reduce-scatter"))
        return self._note(name, tensor.nbytes * (self.size if is_a_share else 1)) if self.size > 1 else lambda: None

    def _note(self, name: str, size: int) -> Wait:
        self.tally.bytes_by_exchange[name] += size
        self.tally.order.append(f"post {name}")
        return lambda: self.tally.order.append(f"wait {name}")


class Counting(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.live = 0
        self._tally, self._seen = tally, weakref.WeakSet[Any]()
        self.fusing = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OPENED:
            fusing, self.fusing = self.fusing, False
            with self:
                result = _OPENED[func](*args)  # type: ignore[operator]
            self.fusing = fusing
            return result
        if func.overloadpacket is aten._fused_adamw_:  # in place, and without a meta kernel in some releases
            return None
        result = func(*args, **(kwargs or {}))
        is_product = func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_)
        if is_product:
            self._tally.matmul_flops += 2 * result.numel() * args[-1].shape[0]
        elif func.overloadpacket in (aten._flash_attention_forward, aten._flash_attention_backward):
            backward = func.overloadpacket is aten._flash_attention_backward
            q, k = args[backward : backward + 2]
            self._tally.add_attention(q.shape, k.shape[1], args[11 if backward else 8], backward)
            self._tally.order.append("kernel")
        if is_product:
            self.hold(args)
        if is_product or not self.fusing:
            self.hold(result)
        return result

    def hold(self, tensors: Any) -> None:
        for storage in (x.untyped_storage() for x in tree_leaves(tensors) if isinstance(x, Tensor) and x.is_meta):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self._tally.peak_bytes = max(self._tally.peak_bytes, self.live)

    def _release(self, size: int) -> None:
        self.live -= size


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
            counting.fusing = True
            outputs = graph(*inputs)
            counting.fusing = False
            counting.hold(outputs)
            return outputs

        return make_boxed_func(run)

    tracer = aot_autograd(
        fw_compiler=as_if_fused, partition_fn=min_cut_rematerialization_partition, decompositions=select_decomp_table()
    )
    partitions = (layout.ring_groups(), layout.all_to_all_groups(), layout.shard_groups(), layout.replica_groups())
    groups = map(group, ("world", "ring", "all-to-all", "shard", "replica"), ([list(range(layout.world))], *partitions))
    torch.compiler.reset()
    with counting:
        backend = TorchBackend(
            Setup(config, layout, Peers(Job()), progress, print),
            Mesh(torch.device("meta"), *groups),
            Precision.of(config.precision, "cuda"),
            "aten_flash",
            AtenFlash(),
            lambda function: torch.compile(function, backend=tracer, fullgraph=True, dynamic=False),
        )
        tally.state_bytes = counting.live
        for step in range(steps):
            backend.launch_step(random_batch(config, step, 1000), 1e-3)
    return tally

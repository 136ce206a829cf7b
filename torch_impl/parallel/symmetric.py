"""ZeRO-1's buffers, optionally in memory that NCCL has registered as symmetric across the shard group."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.cluster.peers import AgreedError
from torch_impl.parallel.mesh import Mesh


def buffer_allocator(mesh: Mesh, symmetric: bool) -> Callable[[int, str], Tensor]:
    def zeros(size: int, dtype: str) -> Tensor:
        return torch.zeros(size, dtype=getattr(torch, dtype), device=mesh.device)

    if symmetric and mesh.device.type != "cuda":
        raise AgreedError("parallel.symmetric_memory needs GPUs and NCCL; switch it off on CPU")
    if not symmetric or mesh.shard.handle is None:
        return zeros
    mesh.shard.all_reduce(zeros(1, "float32"), "nothing, to bring the communicator up")()
    nccl = mesh.shard.handle._get_backend(mesh.device)
    if not nccl.supports_tensor_alloc(mesh.device):
        raise AgreedError("parallel.symmetric_memory needs GPUs with NVLink multicast, from Hopper on; switch it off")
    pools = []  # a pool must outlive its tensors, so the returned function holds them

    def registered_zeros(size: int, dtype: str) -> Tensor:
        pools.append(torch.cuda.MemPool(nccl.mem_allocator))
        with torch.cuda.use_mem_pool(pools[-1]):
            buffer = zeros(size, dtype)
        nccl.register_mem_pool(pools[-1], symm=True)  # type: ignore[attr-defined]
        return buffer

    return registered_zeros

"""torch's fused attention for CPUs."""

import torch
from torch import Tensor

from torch_impl.attention.kernels.interface import Gradients, Kernel, aten, heads_first


class FusedCpu(Kernel):
    device = "cpu"
    dtypes = (torch.bfloat16, torch.float32, torch.float64)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*self._inputs(q, k, v), 0.0, causal)
        return out.transpose(1, 2), lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool
    ) -> Gradients:
        inputs = self._inputs(dout, q, k, v, out)
        dq, dk, dv = heads_first(*aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, lse, 0.0, causal))
        return dq, dk, dv

    @staticmethod
    def _inputs(*tensors: Tensor) -> list[Tensor]:
        # The op reads a strided last dimension as if it were dense.
        return heads_first(*(x if x.stride(-1) == 1 else x.contiguous() for x in tensors))

"""What the ring needs from an attention kernel.

Heads are [batch, tokens, heads, head_dim], with unrepeated KV heads. The log-sum-exp is [batch, heads, tokens], in
fp32 or wider. `backward` is given the output and log-sum-exp merged over the whole ring. Causal blocks are square.
"""

from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]
aten = torch.ops.aten


class Kernel(ABC):
    device: str | None = "cuda"  # None: any
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    serves_documents = True
    can_repeat = True  # bit for bit, when torch is asked for deterministic algorithms

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool
    ) -> Gradients: ...

    def for_check(self, tokens: int) -> "Kernel":
        """This kernel, set to take all of its paths in blocks of at most so many tokens."""
        return self

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """One row of documents, each causal within itself."""
        outs, lses = zip(
            *(self.forward(q[:, a:b], k[:, a:b], v[:, a:b], True) for a, b in pairwise(bounds)), strict=True
        )
        return torch.cat(outs, dim=1), torch.cat(lses, dim=2)

    def backward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        parts = [
            self.backward(q[:, a:b], k[:, a:b], v[:, a:b], out[:, a:b], lse[..., a:b], dout[:, a:b], True)
            for a, b in pairwise(bounds)
        ]
        dq, dk, dv = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        return dq, dk, dv


def heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]

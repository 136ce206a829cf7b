"""What the ring needs from an attention kernel, and the two kernels that need no GPU.

Heads are [batch, tokens, heads, head_dim], with unrepeated KV heads. The log-sum-exp is [batch, heads, tokens], in
fp32 or wider. `backward` is given the output and log-sum-exp merged over the whole ring. Causal blocks are square.
"""

from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor

from torch_impl.loss import widen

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


class Tiled(Kernel):
    """Plain tensor operations on a strip of queries at a time: any device and type, in linear memory."""

    device = None
    dtypes = FusedCpu.dtypes
    strip = 512

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        outs, lses = [], []
        for start in range(0, q.shape[1], self.strip):
            scores = self._scores(q[:, start : start + self.strip], k, start, causal)
            lses.append(scores.logsumexp(dim=-1).flatten(1, 2))
            outs.append(torch.einsum("bgrqk,bkgd->bqgrd", scores.softmax(dim=-1), widen(v[:, : scores.shape[-1]])))
        return torch.cat(outs, dim=1).flatten(2, 3).to(q.dtype), torch.cat(lses, dim=2)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool
    ) -> Gradients:
        groups = (k.shape[2], -1)
        k, v = widen(k), widen(v)
        dqs, dk, dv = [], torch.zeros_like(k), torch.zeros_like(v)
        for start in range(0, q.shape[1], self.strip):
            rows = slice(start, start + self.strip)
            weights = (self._scores(q[:, rows], k, start, causal) - lse[..., rows, None].unflatten(1, groups)).exp()
            seen = slice(weights.shape[-1])
            q_strip, out_strip, dout_strip = (widen(x[:, rows]).unflatten(2, groups) for x in (q, out, dout))
            expected = torch.einsum("bqgrd,bqgrd->bgrq", dout_strip, out_strip)[..., None]
            dweights = torch.einsum("bqgrd,bkgd->bgrqk", dout_strip, v[:, seen])
            dscores = weights * (dweights - expected) * q.shape[-1] ** -0.5
            dqs.append(torch.einsum("bgrqk,bkgd->bqgrd", dscores, k[:, seen]))
            dk[:, seen] += torch.einsum("bgrqk,bqgrd->bkgd", dscores, q_strip)
            dv[:, seen] += torch.einsum("bgrqk,bqgrd->bkgd", weights, dout_strip)
        return torch.cat(dqs, dim=1).flatten(2, 3).to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    @staticmethod
    def _scores(q: Tensor, k: Tensor, start: int, causal: bool) -> Tensor:
        """[batch, KV heads, queries of each, strip, keys], without the keys that lie wholly ahead."""
        k = k[:, : start + q.shape[1]] if causal else k
        scores = torch.einsum("bqgrd,bkgd->bgrqk", widen(q).unflatten(2, (k.shape[2], -1)), widen(k))
        if causal:
            ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(start + 1)
            scores = scores.masked_fill(ahead, -torch.inf)
        return scores * q.shape[-1] ** -0.5

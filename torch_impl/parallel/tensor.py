"""Tensor parallelism (Shoeybi et al. 2019), with sequence-parallel norms (Korthikanti et al. 2022).

jax_impl/parallel/tensor.py matches it. Between the branches of a block, each of the tp ranks has a share of the tokens,
at the whole width. Within a branch it has all tokens, and a share of the heads or of the MLP's width:

    norm -> all-gather -> qkv, cut by rows -> attention -> wo, cut by columns -> reduce-scatter -> add

The second matrix gives each rank a partial sum, which the reduce-scatter completes. Each collective is the other's
gradient. The embedding and the head are cut by vocabulary, so that no rank has more than its share of the logits.
overlap.py hides a Linear's exchanges under its matmuls.

A plugin's attention may mix tokens in ways of its own, so in its blocks every rank has all tokens throughout. The
all-gather before a branch then moves to after it.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from common.config.schema import ModelConfig
from common.model.parameters import Parameter
from common.model.slices import share
from torch_impl.parallel.group import Group
from torch_impl.parallel.posted import gather, scatter, use_group
from torch_impl.products import widen

_NEVER = -1e30  # a logit. With minus infinity, a rank that has no other would give NaN


@dataclass(frozen=True)
class TensorParallel:
    """With a size of 1, nothing here changes anything. Tokens are the last axis but one."""

    size: int = 1
    index: int = 0
    pieces: int | None = None  # `parallel.pieces`
    shares_tokens: bool = True  # False: between the branches, every rank has all tokens

    @classmethod
    def over(cls, group: Group, pieces: int | None) -> "TensorParallel":
        use_group(group)
        return cls(group.size, group.index, pieces)

    def gather(self, x: Tensor, dim: int = -2) -> Tensor:
        if self.size == 1:
            return x
        dim %= x.ndim
        return gather(x.contiguous(), self.size).movedim(0, dim).flatten(dim, dim + 1)

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's tokens of the sum over the ranks."""
        if self.size == 1:
            return x
        mine = scatter(x.unflatten(-2, (self.size, -1)).movedim(-3, 0).contiguous())
        return mine if self.shares_tokens else self.gather(mine)

    def with_all_tokens(self) -> "TensorParallel":
        return replace(self, shares_tokens=False)

    def all_tokens(self, x: Tensor) -> Tensor:
        return self.gather(x) if self.shares_tokens else x

    @property
    def token_shares(self) -> int:
        return self.size if self.shares_tokens else 1

    def without_padding(self, x: Tensor, whole_width: int) -> Tensor:
        """With zeros in the last ranks' spare columns, so that the weights which meet them stay zeros."""
        if whole_width % self.size == 0:
            return x
        return torch.where(self.index * x.shape[-1] + torch.arange(x.shape[-1], device=x.device) < whole_width, x, 0)

    def own_tokens(self, by_token_BT: Tensor) -> Tensor:
        return by_token_BT.chunk(self.size, dim=1)[self.index] if self.shares_tokens else by_token_BT

    def whole(self, mine: Tensor, row: Parameter) -> Tensor:
        """A parameter from its slices, without their padding. common/model/slices.py shows how they are cut."""
        if row.tp_axis == 1:
            return self.gather(mine, dim=1)[:, : row.whole.shape[1]]
        parts = self.gather(mine[None], dim=0).split(list(row.part_rows), dim=1)
        return torch.cat([part.flatten(0, 1)[:rows] for part, rows in zip(parts, row.whole.part_rows, strict=False)])

    def split_heads(self, qkv: Tensor, model: ModelConfig) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's q, k and v, each [rows, tokens, heads, head_dim]."""
        keys = share(model.n_kv_heads * model.head_dim, self.size)
        q, k, v = qkv.split([qkv.shape[-1] - 2 * keys, keys, keys], dim=-1)
        return q.unflatten(-1, (-1, model.head_dim)), self._whole_heads(k, model), self._whole_heads(v, model)

    def _whole_heads(self, x: Tensor, model: ModelConfig) -> Tensor:
        """Keys or values. Where tp does not divide their heads, it cut through them, and ranks need copies."""
        if model.n_kv_heads % self.size == 0:
            return x.unflatten(-1, (-1, model.head_dim))
        heads = self.gather(x, dim=-1)[..., : model.n_kv_heads * model.head_dim].unflatten(-1, (-1, model.head_dim))
        return self.own_heads(heads, -2)

    def own_heads(self, heads: Tensor, dim: int) -> Tensor:
        """Of all of them. Where tp does not divide them, each is copied until it does."""
        if self.size == 1:
            return heads
        copies = self.size // math.gcd(heads.shape[dim], self.size)
        return heads.repeat_interleave(copies, dim).chunk(self.size, dim)[self.index]

    def mean(self, x: Tensor) -> Tensor:
        """Over the ranks."""
        return self.gather(x[None], dim=0).mean(dim=0)

    def among_zeros(self, mine: Tensor, width: int) -> Tensor:
        """This rank's columns in their place, so that a sum over the ranks has all `width` of them."""
        count = mine.shape[-1]
        return F.pad(mine, (self.index * count, (self.size - 1 - self.index) * count))[..., :width]

    def embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        if self.size == 1:
            return F.embedding(tokens, rows)
        local = tokens - self.index * len(rows)
        is_mine = (local >= 0) & (local < len(rows))
        return self.scatter(F.embedding(local * is_mine, rows) * is_mine[..., None])


class SplitLogits:
    """`loss.Logits`, from this rank's V columns. Only a few numbers for each token cross the R ranks, and no gradient.

    Each result is the whole vocabulary's value, which is a constant, plus a zero that has this rank's gradient.
    """

    backend = "torch"

    def __init__(self, values_NV: Tensor, targets_N: Tensor, tp: TensorParallel, vocab_size: int) -> None:
        self.targets = targets_N
        self._tp = tp
        self._vocab_size = vocab_size
        self._first = self._tp.index * values_NV.shape[1]
        tokens_V = self._first + torch.arange(values_NV.shape[1], device=values_NV.device)
        if vocab_size % tp.size:  # the last columns are padding
            values_NV = values_NV.masked_fill(tokens_V >= self._vocab_size, -torch.inf)
        self._values_NV = widen(values_NV)
        lse_N = self._values_NV.logsumexp(dim=-1)
        picked_N = torch.where(tokens_V == targets_N[:, None], self._values_NV, 0).sum(dim=-1)
        lse_RN, picked_RN = self._tp.gather(torch.stack([lse_N, picked_N]).detach()[:, None])
        whole_lse_N = lse_RN.logsumexp(dim=0)
        self._lse_N = whole_lse_N + _only_gradient((lse_N - whole_lse_N).exp())
        self._picked_N = picked_RN.sum(dim=0) + _only_gradient(picked_N)

    def cross_entropy(self) -> Tensor:
        return self._lse_N - self._picked_N

    def log_sum_exp(self) -> Tensor:
        return self._lse_N

    def whole(self) -> Tensor:
        return all_columns(self._values_NV, self._tp, self._vocab_size)

    def divergence(self, teacher_NV: Tensor, temperature: float, ids: int) -> Tensor:
        is_shared_V = self._first + torch.arange(teacher_NV.shape[1], device=teacher_NV.device) < ids
        ours, theirs = (torch.where(is_shared_V, x / temperature, _NEVER) for x in (self._values_NV, widen(teacher_NV)))
        lse_2N = torch.stack([ours.logsumexp(dim=-1), theirs.logsumexp(dim=-1)])
        our_lse_N, their_lse_N = self._tp.gather(lse_2N.detach()[:, None]).logsumexp(dim=1)
        lead_N = ((theirs - their_lse_N[:, None]).exp() * (theirs - ours)).sum(dim=-1)
        whole_N = self._tp.gather(lead_N.detach()[None]).sum(dim=0) + our_lse_N - their_lse_N
        return whole_N + _only_gradient(lead_N + (lse_2N[0] - our_lse_N).exp())

    def likeliest(self) -> Tensor:
        best_N, column_N = self._values_NV.max(dim=-1)
        best_RN, token_RN = (self._tp.gather(x[None]) for x in (best_N, self._first + column_N))
        return token_RN.gather(0, best_RN.argmax(dim=0, keepdim=True))[0]


def all_columns(mine_NV: Tensor, tp: TensorParallel, vocab_size: int) -> Tensor:
    """The other ranks' come as constants."""
    others, first = tp.gather(mine_NV.detach(), dim=-1), tp.index * mine_NV.shape[1]
    return torch.cat([others[:, :first], mine_NV, others[:, first + mine_NV.shape[1] :]], dim=-1)[:, :vocab_size]


def _only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()

"""Tensor parallelism, with sequence-parallel norms. torch_impl/parallel/tensor.py matches it, and draws it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from common.config.schema import ModelConfig
from common.model.parameters import Parameter
from common.model.slices import share
from jax_impl.products import widen

Trace = Callable[[str, Array], None]  # told the name and the result of an exchange, for the watchdog
_NEVER = -1e30  # a logit. With minus infinity, a rank that has no other would give NaN


@dataclass(frozen=True)
class TensorParallel:
    """With a size of 1, nothing here changes anything. Tokens are the last axis but one."""

    size: int = 1
    trace: Trace | None = None
    pieces: int | None = None  # `parallel.pieces`
    shares_tokens: bool = True  # False: between the branches, every rank has all tokens

    @property
    def index(self) -> Array | int:
        return 0 if self.size == 1 else jax.lax.axis_index("tp")

    def gather(self, x: Array, axis: int = -2) -> Array:
        if self.size == 1:
            return x
        return self._traced("all-gather", jax.lax.all_gather(x, "tp", axis=axis % x.ndim, tiled=True))

    def scatter(self, x: Array) -> Array:
        """This rank's tokens of the sum over the ranks."""
        if self.size == 1:
            return x
        mine = self._traced("reduce-scatter", jax.lax.psum_scatter(x, "tp", scatter_dimension=x.ndim - 2, tiled=True))
        return mine if self.shares_tokens else self.gather(mine)

    def with_all_tokens(self) -> "TensorParallel":
        return replace(self, shares_tokens=False)

    def all_tokens(self, x: Array) -> Array:
        return self.gather(x) if self.shares_tokens else x

    @property
    def token_shares(self) -> int:
        return self.size if self.shares_tokens else 1

    def without_padding(self, x: Array, whole_width: int) -> Array:
        """With zeros in the last ranks' spare columns, so that the weights which meet them stay zeros."""
        if whole_width % self.size == 0:
            return x
        return jnp.where(self.index * x.shape[-1] + jnp.arange(x.shape[-1]) < whole_width, x, 0)

    def own_tokens(self, by_token_BT: Array) -> Array:
        if not self.shares_tokens:
            return by_token_BT
        return by_token_BT.reshape(len(by_token_BT), self.size, -1, *by_token_BT.shape[2:])[:, self.index]

    def whole(self, mine: Array, row: Parameter) -> Array:
        """A parameter from its slices, without their padding. common/model/slices.py shows how they are cut."""
        if row.tp_axis == 1:
            return self.gather(mine, axis=1)[:, : row.whole.shape[1]]
        parts = jnp.split(self.gather(mine[None], axis=0), list(accumulate(row.part_rows[:-1])), axis=1)
        sized = zip(parts, row.whole.part_rows, strict=False)
        return jnp.concatenate([part.reshape(-1, *mine.shape[1:])[:rows] for part, rows in sized])

    def split_heads(self, qkv: Array, model: ModelConfig) -> tuple[Array, Array, Array]:
        """This rank's q, k and v, each [rows, tokens, heads, head_dim]."""
        tokens = qkv.shape[:2]
        keys = share(model.n_kv_heads * model.head_dim, self.size)
        unit = math.gcd(keys, model.head_dim)  # a head, unless tp cuts one. XLA fuses more if it is split by heads
        qkv = qkv.reshape(*tokens, -1, unit)
        first_value = qkv.shape[2] - keys // unit
        first_key = first_value - keys // unit
        q, k, v = qkv[:, :, :first_key], qkv[:, :, first_key:first_value], qkv[:, :, first_value:]
        k, v = (self._whole_heads(x.reshape(*tokens, -1), model) for x in (k, v))
        return q.reshape(*tokens, -1, model.head_dim), k, v

    def _whole_heads(self, x: Array, model: ModelConfig) -> Array:
        """Keys or values. Where tp does not divide their heads, it cut through them, and ranks need copies."""
        by_head = (*x.shape[:-1], -1, model.head_dim)
        if model.n_kv_heads % self.size == 0:
            return x.reshape(by_head)
        heads = self.gather(x, axis=-1)[..., : model.n_kv_heads * model.head_dim].reshape(by_head)
        return self.own_heads(heads, heads.ndim - 2)

    def own_heads(self, heads: Array, axis: int) -> Array:
        """Of all of them. Where tp does not divide them, each is copied until it does."""
        if self.size == 1:
            return heads
        heads = jnp.repeat(heads, self.size // math.gcd(heads.shape[axis], self.size), axis)
        count = heads.shape[axis] // self.size
        return jax.lax.dynamic_slice_in_dim(heads, self.index * count, count, axis)

    def mean(self, x: Array) -> Array:
        """Over the ranks."""
        return self.gather(x[None], axis=0).mean(axis=0)

    def among_zeros(self, mine: Array, width: int) -> Array:
        """This rank's columns in their place, so that a sum over the ranks has all `width` of them."""
        zeros = jnp.zeros((*mine.shape[:-1], self.size * mine.shape[-1]), mine.dtype)
        return jax.lax.dynamic_update_slice_in_dim(zeros, mine, self.index * mine.shape[-1], -1)[..., :width]

    def embed(self, tokens: Array, rows: Array) -> Array:
        if self.size == 1:
            return rows[tokens]
        local = tokens - self.index * len(rows)
        is_mine = (local >= 0) & (local < len(rows))
        return self.scatter(jnp.where(is_mine[..., None], rows[local * is_mine], 0))

    def _traced(self, kind: str, result: Array) -> Array:
        if self.trace:
            self.trace(f"{kind} of tp's tokens", result)
        return result


class SplitLogits:
    """`loss.Logits`, from this rank's V columns. Only a few numbers for each token cross the R ranks, and no gradient.

    Each result is the whole vocabulary's value, which is a constant, plus a zero that has this rank's gradient.
    """

    backend = "jax"

    def __init__(self, values_NV: Array, targets_N: Array, tp: TensorParallel, vocab_size: int) -> None:
        self.targets = targets_N
        self._tp = tp
        self._vocab_size = vocab_size
        self._first = self._tp.index * values_NV.shape[1]
        tokens_V = self._first + jnp.arange(values_NV.shape[1])
        self._values_NV = jnp.where(tokens_V < self._vocab_size, widen(values_NV), -jnp.inf)
        lse_N = jax.nn.logsumexp(self._values_NV, axis=-1)
        picked_N = jnp.where(tokens_V == targets_N[:, None], self._values_NV, 0).sum(axis=-1)
        lse_RN, picked_RN = self._tp.gather(stop_gradient(jnp.stack([lse_N, picked_N]))[:, None])
        whole_lse_N = jax.nn.logsumexp(lse_RN, axis=0)
        self._lse_N = whole_lse_N + _only_gradient(jnp.exp(lse_N - whole_lse_N))
        self._picked_N = picked_RN.sum(axis=0) + _only_gradient(picked_N)

    def cross_entropy(self) -> Array:
        return self._lse_N - self._picked_N

    def log_sum_exp(self) -> Array:
        return self._lse_N

    def whole(self) -> Array:
        return all_columns(self._values_NV, self._tp, self._vocab_size)

    def divergence(self, teacher_NV: Array, temperature: float, ids: int) -> Array:
        is_shared_V = self._first + jnp.arange(teacher_NV.shape[1]) < ids
        ours, theirs = (jnp.where(is_shared_V, x / temperature, _NEVER) for x in (self._values_NV, widen(teacher_NV)))
        lse_2N = jnp.stack([jax.nn.logsumexp(ours, axis=-1), jax.nn.logsumexp(theirs, axis=-1)])
        our_lse_N, their_lse_N = jax.nn.logsumexp(self._tp.gather(stop_gradient(lse_2N)[:, None]), axis=1)
        lead_N = (jnp.exp(theirs - their_lse_N[:, None]) * (theirs - ours)).sum(axis=-1)
        whole_N = self._tp.gather(stop_gradient(lead_N)[None]).sum(axis=0) + our_lse_N - their_lse_N
        return whole_N + _only_gradient(lead_N + jnp.exp(lse_2N[0] - our_lse_N))

    def likeliest(self) -> Array:
        mine = self._values_NV.max(axis=-1), self._first + self._values_NV.argmax(axis=-1)
        best_RN, token_RN = (self._tp.gather(x[None]) for x in mine)
        return jnp.take_along_axis(token_RN, best_RN.argmax(axis=0)[None], axis=0)[0]


def all_columns(mine_NV: Array, tp: TensorParallel, vocab_size: int) -> Array:
    """The other ranks' come as constants."""
    others, first = tp.gather(stop_gradient(mine_NV), axis=-1), tp.index * mine_NV.shape[1]
    return jax.lax.dynamic_update_slice_in_dim(others, mine_NV, first, 1)[:, :vocab_size]


def _only_gradient(x: Array) -> Array:
    return x - stop_gradient(x)

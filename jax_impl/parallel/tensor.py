"""Tensor parallelism, with sequence-parallel norms. torch_impl/parallel/tensor.py matches it, and draws it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from common.config.schema import ModelConfig
from jax_impl.loss import widen

Trace = Callable[[str, Array], None]  # told the name and the result of an exchange, for the watchdog


@dataclass(frozen=True)
class TensorParallel:
    """With a size of 1, nothing here changes anything. Tokens are the last axis but one."""

    size: int = 1
    trace: Trace | None = None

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
        return self._traced("reduce-scatter", jax.lax.psum_scatter(x, "tp", scatter_dimension=x.ndim - 2, tiled=True))

    def own_tokens(self, by_token_BT: Array) -> Array:
        return by_token_BT.reshape(len(by_token_BT), self.size, -1)[:, self.index]

    def whole_heads(self, x: Array, model: ModelConfig) -> Array:
        """Keys or values. Where tp does not divide their heads, it cut through them, and ranks need copies."""
        by_head = (*x.shape[:-1], -1, model.head_dim)
        if model.n_kv_heads % self.size == 0:
            return x.reshape(by_head)
        heads = self.gather(x, axis=-1)[..., : model.n_kv_heads * model.head_dim].reshape(by_head)
        heads = jnp.repeat(heads, self.size // math.gcd(model.n_kv_heads, self.size), axis=-2)
        count = heads.shape[-2] // self.size
        return jax.lax.dynamic_slice_in_dim(heads, jax.lax.axis_index("tp") * count, count, x.ndim - 1)

    def embed(self, tokens: Array, rows: Array) -> Array:
        if self.size == 1:
            return rows[tokens]
        local = tokens - jax.lax.axis_index("tp") * len(rows)
        is_mine = (local >= 0) & (local < len(rows))
        return self.scatter(jnp.where(is_mine[..., None], rows[local * is_mine], 0))

    def _traced(self, kind: str, result: Array) -> Array:
        if self.trace:
            self.trace(f"{kind} of tp's tokens", result)
        return result


@dataclass(frozen=True)
class SplitVocabulary:
    """The loss from this rank's columns of the logits. Only a few numbers for each token cross ranks."""

    vocab_size: int
    z_weight: float = 0

    def gradients(self, logits_NV: Array, targets_N: Array, scale_N: Array) -> tuple[Array, dict[str, Array]]:
        """As `loss.logit_gradients`. Each rank reports its share of the sums."""
        wide_NV, is_target_NV = self._columns(logits_NV, targets_N)
        lse_N, picked_N = _over_ranks(wide_NV, is_target_NV)
        terms = {"loss": lse_N - picked_N} | ({"z_loss": self.z_weight * lse_N**2} if self.z_weight else {})
        dlse_N = 1 + 2 * self.z_weight * lse_N
        dlogits_NV = (jnp.exp(wide_NV - lse_N[:, None]) * dlse_N[:, None] - is_target_NV) * scale_N[:, None]
        sums = {name: (term * scale_N).sum() / jax.lax.axis_size("tp") for name, term in terms.items()}
        return dlogits_NV.astype(logits_NV.dtype), sums

    def scores(self, logits_NV: Array, targets_N: Array) -> tuple[Array, Array]:
        """As `loss.logit_scores`."""
        wide_NV, is_target_NV = self._columns(logits_NV, targets_N)
        lse_N, picked_N = _over_ranks(wide_NV, is_target_NV)
        token_N = wide_NV.argmax(axis=-1) + jax.lax.axis_index("tp") * wide_NV.shape[1]
        best_RN, token_RN = jax.lax.all_gather((wide_NV.max(axis=-1), token_N), "tp")
        return lse_N - picked_N, jnp.take_along_axis(token_RN, best_RN.argmax(axis=0)[None], axis=0)[0]

    def _columns(self, logits_NV: Array, targets_N: Array) -> tuple[Array, Array]:
        """The logits without the last rank's padding, and where the targets are."""
        count = logits_NV.shape[1]
        tokens_V = jax.lax.axis_index("tp") * count + jnp.arange(count)
        return jnp.where(tokens_V < self.vocab_size, widen(logits_NV), -jnp.inf), tokens_V == targets_N[:, None]


def _over_ranks(wide_NV: Array, is_target_NV: Array) -> tuple[Array, Array]:
    """The log-sum-exp and the target's logit."""
    mine = jnp.stack([jax.nn.logsumexp(wide_NV, axis=-1), jnp.where(is_target_NV, wide_NV, 0).sum(axis=-1)])
    lse_RN, picked_RN = jax.lax.all_gather(mine, "tp", axis=1)
    return jax.nn.logsumexp(lse_RN, axis=0), picked_RN.sum(axis=0)

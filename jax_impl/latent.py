"""The heads of latent attention. common/model/parts/latent.py explains it; torch_impl/latent.py matches it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from common.model.parts.latent import LATENT_EPSILON, stretch_gain
from jax_impl.linear import Weights
from jax_impl.pointwise import rms_norm, scaled


def latent_heads(weights: Weights, x_BTD: Array, turn: Callable[[Array], Array] | None) -> tuple[Array, ...]:
    """q, k and v, each [B, T, H, K], with zeros after the values. `turn` is RoPE."""
    model, tp = weights.runtime.model, weights.tp
    unturned = model.head_dim - model.rope_dim

    def widened(latent: Array, gain: str, leaf: str) -> Array:
        return weights.linear(rms_norm(latent, weights.whole(gain), LATENT_EPSILON), leaf)

    def turned(x: Array) -> Array:
        """Here neighbours make a pair."""
        return turn(jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)) if turn else x

    narrow = weights.linear(x_BTD, "latent_in")
    q_latent, kv_latent, k_shared = jnp.split(narrow, [model.q_latent, model.q_latent + model.kv_latent], axis=-1)
    q = widened(q_latent, "q_latent_norm", "q_b") if model.q_latent else weights.linear(x_BTD, "queries")
    q, kv = (
        x.reshape(*x.shape[:2], model.n_heads // tp.size, -1) for x in (q, widened(kv_latent, "kv_latent_norm", "kv_b"))
    )
    q = jnp.concatenate([q[..., :unturned], turned(q[..., unturned:])], axis=-1)
    q = scaled(q, model.query_scale * stretch_gain(weights.runtime.rope)).astype(kv.dtype)
    k_shared = turned(tp.all_tokens(k_shared)[:, :, None]).astype(kv.dtype)
    k = jnp.concatenate([kv[..., :unturned], jnp.broadcast_to(k_shared, (*kv.shape[:3], model.rope_dim))], axis=-1)
    v = kv[..., unturned:]
    return q, k, jnp.pad(v, [(0, 0)] * 3 + [(0, model.head_dim - v.shape[3])])

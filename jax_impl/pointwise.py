"""What a block does to each token alone, beside its Linears. torch_impl/pointwise.py matches it.

JAX would round a plain number to bf16 before it multiplies, so whatever meets a constant is widened first.
"""

import jax
import jax.numpy as jnp
from jax import Array

from common.config.schema import ModelConfig
from common.model.parts.mlp import CLAMPED_SLOPE
from jax_impl.products import widen


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    x = x.astype(gain.dtype)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def gated(gate: Array, up: Array, model: ModelConfig) -> Array:
    """`model.activation`."""
    if model.activation == "swiglu":
        return jax.nn.silu(gate) * up
    if model.activation == "geglu":
        return jax.nn.gelu(widen(gate), approximate=True).astype(up.dtype) * up
    limit = model.clamp_limit  # a value at the limit keeps its whole gradient, where `clip` would halve it
    gate = widen(jnp.where(gate > limit, limit, gate))
    up = jnp.where(abs(up) > limit, jnp.sign(up) * limit, up)
    return (gate * jax.nn.sigmoid(CLAMPED_SLOPE * gate) * (widen(up) + 1)).astype(up.dtype)


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else widen(x) * factor

"""Attention sinks. torch_impl/attention/sinks.py matches it, and explains them."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.products import widen


def with_sinks(out_BTHK: Array, lse_BHT: Array, sinks_H: Array | None) -> tuple[Array, Array]:
    if sinks_H is None:
        return out_BTHK, lse_BHT
    share_BHT = jax.nn.sigmoid(lse_BHT - sinks_H[:, None])
    return (out_BTHK * share_BHT.mT[..., None]).astype(out_BTHK.dtype), jnp.logaddexp(lse_BHT, sinks_H[:, None])


def sink_gradients(sinks_H: Array, out_BTHK: Array, lse_BHT: Array, dout_BTHK: Array) -> Array:
    """From the merged results. Whatever weight a sink gains, the output loses in proportion."""
    along_out_BTH = (widen(out_BTHK) * dout_BTHK).sum(axis=-1)
    return -(jnp.exp(sinks_H[:, None] - lse_BHT) * along_out_BTH.mT).sum(axis=(0, 2))

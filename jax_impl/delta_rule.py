"""JAX's operations for common/model/delta_rule.py. torch_impl/delta_rule.py matches it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.mesh.layout import Layout
from common.model.delta_rule import DeltaRule, Ops
from common.model.parts.delta_net import DeltaHeads
from common.step.choices import delta_group_tokens
from jax_impl.linear import Runtime
from jax_impl.parallel.mesh import AXES


def delta_rule(runtime: Runtime, layout: Layout, device: str) -> DeltaRule:
    # Under bf16 the chunks' products take tensor cores, at three more digits than bf16 has. The sums stay fp32.
    precision = "tensorfloat32" if runtime.precision.attention == "bfloat16" else "highest"

    def recomputed(function: Callable) -> Callable:
        return jax.checkpoint(jax.default_matmul_precision(precision)(function), prevent_cse=False)

    ops = Ops(
        xp=jnp,
        scan=jax.lax.scan,
        fused=lambda function: function,
        recomputed=recomputed,
        kept=partial(checkpoint_name, name="attention"),
        arange=jnp.arange,
        cast=jnp.astype,
        pad=lambda x, before, after: jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2)),
        split=jax.lax.split,
        silu=jax.nn.silu,
        invert=_invert,
        gather=partial(jax.lax.all_gather, axis_name=AXES, axis_index_groups=layout.sequence_groups()),
        scaled=_scaled if device == "cpu" else jnp.multiply,
    )
    return DeltaRule(ops, DeltaHeads.of(runtime.model, runtime.tp.size), delta_group_tokens(device))


@jax.custom_vjp
def _scaled(x_BTX: Array, factors_X: Array) -> Array:
    return x_BTX * factors_X


def _scaled_backward(given: tuple[Array, Array], dy_BTX: Array) -> tuple[Array, Array]:
    """The sum over the tokens is a matmul with ones, since XLA's CPU is slow at a sum over an outer axis."""
    x_BTX, factors_X = given
    terms_NX = (x_BTX * dy_BTX).reshape(-1, len(factors_X))
    return (dy_BTX * factors_X).astype(x_BTX.dtype), jnp.ones(len(terms_NX), terms_NX.dtype) @ terms_NX


_scaled.defvjp(lambda *given: (_scaled(*given), given), _scaled_backward)


@jax.custom_jvp
def _invert(lower: Array) -> Array:
    """On a CPU, a large solve waits for XLA's threads from within one of them, and several devices can deadlock."""
    return jax.lax.platform_dependent(lower, cpu=_invert_by_halves, default=_invert_by_solve)


def _invert_by_halves(lower: Array) -> Array:
    size = lower.shape[-1]
    if size == 1:
        return jnp.ones_like(lower)
    half = -(-size // 2)
    even = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    first, last = _invert_by_halves(jnp.stack([even[..., :half, :half], even[..., half:, half:]]))
    corner = -last @ even[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(first)], [corner, last]])[..., :size, :size]


def _invert_by_solve(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, unit_diagonal=True)


def _change_of_inverse(lower: Any, change: Any) -> tuple[Array, Array]:
    """Two matmuls, where autodiff would solve again."""
    inverse = _invert(*lower)
    return inverse, -inverse @ jnp.tril(change[0], -1) @ inverse


_invert.defjvp(_change_of_inverse)

"""The ring as a JAX function, and what a plugin's block needs."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.kernels.check import Attended, Case
from common.mesh.layout import Layout
from common.process import in_background
from jax_impl.attention.kernels.choice import KERNELS, make_kernel, run_case
from jax_impl.attention.kernels.interface import Kernel
from jax_impl.attention.op import Attention
from jax_impl.attention.transport import Transport
from jax_impl.pointwise import rms_norm
from jax_impl.products import widen
from twinring._ring import Use, check_inputs, first_sound_kernel, ring_layout

__all__ = ["ring_attention", "rms_norm"]


def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    axis_name: str,
    *,
    documents: Array | None = None,
    window: int = 0,
    sinks: Array | None = None,
) -> Array:
    """Causal attention over the whole sequence, for this rank's tokens. Call it inside `jax.shard_map`.

    All are [batch, this rank's tokens, heads, size], with the tokens at `twinring.positions`. `documents` is
    [batch, this rank's tokens]: a new document begins wherever it changes along the whole sequence. `window` is the
    number of keys that a query sees, its own included, or 0 for all. `sinks` has one more score for each query head.
    """
    check_inputs((q, k, v, documents, sinks), {x.dtype.name for x in (q, k, v)})
    size = jax.lax.axis_size(axis_name)
    layout = ring_layout(q.shape[1] * size, size, window)
    kernel = _kernel(Use(q.dtype.name, (q.shape[2], *k.shape[2:]), documents is not None, bool(layout.windows)))
    numbered = None if documents is None else _numbered(documents, axis_name, layout)
    if sinks is not None:  # the sum gives them the mesh axes along which q varies, and so their gradient its own sum
        sinks = sinks.astype(widen(q).dtype) + jnp.zeros_like(q[0, 0, :, 0])
    return Attention(kernel, Transport(layout, (axis_name,)))(q, k, v, window, sinks, documents=numbered)


def _numbered(documents: Array, axis_name: str, layout: Layout) -> Array:
    """Every rank's, [ranks, batch, tokens], from 0 in each row."""
    held = np.stack([layout.positions(rank) for rank in range(layout.cp)])
    labels = jax.lax.all_gather(documents, axis_name, axis=1, tiled=True)[:, held.ravel().argsort()]
    numbers = jnp.cumsum(jnp.diff(labels, axis=1, prepend=labels[:, :1]) != 0, axis=1, dtype=jnp.int32)
    return numbers[:, held].swapaxes(0, 1)


@cache
def _kernel(use: Use) -> Kernel:
    dtype, device = use.dtype, jax.local_devices()[0]

    def run(name: str, case: Case) -> Attended:
        kernel = make_kernel(name, device, dtype)
        # In another thread, since this one is tracing the caller's program.
        return in_background(lambda: run_case(kernel, case, dtype), "kernel check").result()

    return make_kernel(first_sound_kernel(KERNELS, run, use, device.platform != "cpu"), device, dtype)

"""Brings each of Muon's matrices whole to one rank, and its result back. torch_impl/parallel/muon.py does the same job.

A stack is [layers, elements], and a rank holds some elements of every layer. An all-to-all turns that into all
elements of some layers. Replicas hold the same values, so each takes its own part of the layers.
"""

from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from common.model import muon
from jax_impl.loss import widen
from jax_impl.parallel.sharding import Stack


def muon_steps(stack: Stack, x: Array) -> Array:
    """From this rank's elements of X to those of the step. It runs inside `shard_map`."""
    layers = len(x)
    replicas = jax.lax.axis_size("replica")
    narrow = stack.precision.muon
    x = jnp.pad(x.astype(narrow), [(0, -layers % (replicas * stack.shards)), (0, 0)])
    x = x.reshape(replicas, -1, x.shape[1])[jax.lax.axis_index("replica")]
    whole = stack.shaped(jax.lax.all_to_all(x, "shard", 0, 1, tiled=True))
    rows, columns = stack.entry.part_rows, stack.entry.shape[1]
    parts = jnp.split(whole, list(accumulate(rows[:-1])), axis=1)
    done = [widen(muon.orthogonalised(widen(part), lambda x: x.astype(narrow))) for part in parts]
    steps = [part * muon.step_size(count, columns) for part, count in zip(done, rows, strict=True)]
    x = jax.lax.all_to_all(stack.flat(jnp.concatenate(steps, axis=1).astype(narrow)), "shard", 1, 0, tiled=True)
    return widen(jax.lax.all_gather(x, "replica", tiled=True)[:layers])

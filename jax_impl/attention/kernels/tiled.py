"""Attention in plain JAX, a tile of scores at a time. Tiles that nothing can see are never computed.

Inside, arrays are [tiles, batch, KV heads, rows, ...]. A tile's rows are its queries for each head of the group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.attention.kernels.interface import Documents, Gradients, Operands, Pair

GPU_TILE = 1024


@dataclass(frozen=True)
class Tiled:
    tile: int | None = None  # by default, what suits a CPU

    @partial(jax.jit, static_argnames=("self", "causal"))
    def forward(self, q: Array, k: Array, v: Array, documents: Documents | None, *, causal: bool) -> Pair:
        grid = _Grid(q, k, self.tile, documents, causal)
        q_tiles, k_tiles, v_tiles = grid.queries.split(q), grid.keys.split(k), grid.keys.split(v)

        def strip(i: Array) -> Pair:
            queries = q_tiles[i]

            def visit(j: Array, state: tuple[Array, ...], masked: bool) -> tuple[Array, ...]:
                out, top, total = state
                scores = grid.scores(queries, k_tiles[j], i, j, masked)
                new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
                weights, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
                out = out * shrink + grid.dot("bgqk,bgkd->bgqd", weights, v_tiles[j])
                return out, new_top, total * shrink + weights.sum(axis=-1, keepdims=True)

            zero = jnp.zeros_like(queries, grid.wide, (*queries.shape[:-1], 1))
            # A finite floor, so that a row with no key yet gives exp(-inf - floor) = 0 and not NaN.
            start = (jnp.zeros_like(queries, grid.wide), zero + jnp.finfo(grid.wide).min / 2, zero)
            out, top, total = grid.sweep(i, visit, start)
            return (out / jnp.where(total > 0, total, 1)).astype(q.dtype), top + jnp.log(total)

        out, lse = jax.lax.map(strip, jnp.arange(grid.queries.count))
        return grid.queries.join(out), grid.queries.join(lse)[..., 0].swapaxes(1, 2)

    @partial(jax.jit, static_argnames=("self", "causal"))
    def backward(self, operands: Operands, documents: Documents | None, *, causal: bool) -> Gradients:
        q, k, v, out, lse, dout = operands
        grid = _Grid(q, k, self.tile, documents, causal)
        expected = (out.astype(grid.wide) * dout.astype(grid.wide)).sum(axis=-1, keepdims=True)
        strips = [grid.queries.split(x) for x in (q, dout, lse.swapaxes(1, 2)[..., None], expected)]
        strips += [x.swapaxes(-1, -2) for x in strips[:2]]  # XLA's fast CPU product takes no transposed left side
        k_tiles, v_tiles = grid.keys.split(k), grid.keys.split(v)

        def strip(sums: Pair, inputs: tuple[Array, list[Array]]) -> tuple[Pair, Array]:
            i, (queries, dout, lse, expected, queries_t, dout_t) = inputs

            def visit(j: Array, state: tuple[Array, ...], masked: bool) -> tuple[Array, ...]:
                dq, dk, dv = state
                weights = jnp.exp(grid.scores(queries, k_tiles[j], i, j, masked) - lse)
                dscores = weights * (grid.dot("bgqd,bgkd->bgqk", dout, v_tiles[j]) - expected) * grid.scale
                dk = _add_at(dk, j, grid.dot("bgdq,bgqk->bgdk", queries_t, dscores))
                dv = _add_at(dv, j, grid.dot("bgdq,bgqk->bgdk", dout_t, weights))
                return dq + grid.dot("bgqk,bgkd->bgqd", dscores, k_tiles[j]), dk, dv

            dq, dk, dv = grid.sweep(i, visit, (jnp.zeros_like(queries, grid.wide), *sums))
            return (dk, dv), dq

        # dK and dV are summed transposed, which spares transposing every tile of scores.
        zeros = jnp.zeros_like(k_tiles.swapaxes(-1, -2), grid.wide)
        (dk, dv), dq = jax.lax.scan(strip, (zeros, zeros), (jnp.arange(grid.queries.count), strips))
        dk, dv = (grid.keys.join(x.swapaxes(-1, -2)).astype(q.dtype) for x in (dk, dv))
        return grid.queries.join(dq).astype(q.dtype), dk, dv


def _add_at(sums: Array, index: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + part, index, 0)


class _Tiles:
    """How the queries, or the keys, are cut into tiles of one size."""

    def __init__(self, length: int, most: int, groups: int) -> None:
        self.length, self.groups = length, groups
        self.count = -(-length // most)
        self.size = -(-length // self.count)
        self.padding = self.count * self.size - length

    def split(self, x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, self.padding), (0, 0), (0, 0)])
        x = x.reshape(len(x), self.count, self.size, self.groups, -1, x.shape[-1]).transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(*x.shape[:3], -1, x.shape[-1])

    def join(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:3], -1, self.size, x.shape[-1]).transpose(1, 0, 4, 2, 3, 5)
        return x.reshape(len(x), self.count * self.size, -1, x.shape[-1])[:, : self.length]

    def split_documents(self, ids: Array) -> Array:
        return jnp.pad(ids, [(0, 0), (0, self.padding)], mode="edge").reshape(len(ids), self.count, -1).swapaxes(0, 1)


class _Grid:
    """A block's tiles, and which of them can see each other."""

    def __init__(self, q: Array, k: Array, tile: int | None, documents: Documents | None, causal: bool) -> None:
        # Half of a tile on the diagonal is wasted, which counts in a short block.
        most = tile or (128 if 256 < q.shape[1] <= 512 else 256)
        self.queries, self.keys = (_Tiles(x.shape[1], most, groups=k.shape[2]) for x in (q, k))
        self.dtype, self.wide, self.scale = q.dtype, jnp.promote_types(q.dtype, jnp.float32), q.shape[-1] ** -0.5
        self.causal, self.documents = causal, None
        if documents:
            of_queries = self.queries.split_documents(documents.of_queries)
            self.documents = Documents(of_queries, self.keys.split_documents(documents.of_keys))

    def dot(self, formula: str, a: Array, b: Array) -> Array:
        return jnp.einsum(formula, a.astype(self.dtype), b.astype(self.dtype), preferred_element_type=self.wide)

    def scores(self, queries: Array, keys: Array, i: Array, j: Array, masked: bool) -> Array:
        scores = self.dot("bgqd,bgkd->bgqk", queries, keys) * self.scale
        if not masked:
            return scores
        rows = jnp.arange(queries.shape[2]) % self.queries.size
        columns = j * self.keys.size + jnp.arange(self.keys.size)
        visible = columns <= i * self.queries.size + rows[:, None] if self.causal else columns < self.keys.length
        if self.documents:
            visible &= self.documents.of_queries[i][:, None, rows, None] == self.documents.of_keys[j][:, None, None]
        return jnp.where(visible, scores, -jnp.inf)

    def sweep(self, i: Array, visit: Callable[..., Any], state: Any) -> Any:
        """Visit each tile of keys that strip `i` can see."""
        if self.keys.count == 1:  # a loop whose length the documents decide would make the host wait for a GPU
            return visit(0, state, masked=self.causal or self.documents is not None)
        stop = i + 1 if self.causal else self.keys.count
        if self.documents:
            of_queries, of_keys = self.documents.of_queries[i], self.documents.of_keys
            too_early = (of_keys[:, :, -1] < of_queries[:, 0]).all(axis=1).sum()
            too_late = (of_keys[:, :, 0] > of_queries[:, -1]).all(axis=1).sum()
            stop = jnp.minimum(stop, self.keys.count - too_late)
            return jax.lax.fori_loop(too_early, stop, partial(visit, masked=True), state)
        state = jax.lax.fori_loop(0, stop - 1, partial(visit, masked=False), state)
        return visit(stop - 1, state, masked=self.causal or self.keys.padding > 0)

"""cuDNN's fused attention. The public entry point rounds the log-sum-exp to bf16 and drops its gradient, so this
file, alone in the project, binds JAX's private primitives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

from common.kernels.limits import CUDNN, Limits
from common.kernels.workspace import MOST_DOCUMENTS, documents_per_backward_call
from jax_impl.attention.kernels.interface import (
    Documents,
    Gradients,
    MirroredDocuments,
    Operands,
    Pair,
    SpreadDocuments,
    by_rows,
)
from jax_impl.attention.kernels.tiled import Tiled

PACKS_FROM = (9, 0)  # the compute capability that cuDNN's packed form needs
_LARGEST_OFFSET = 2**31 - 1  # the packed form counts a row's elements in int32


class Extent(NamedTuple):
    """The real lengths within padded or packed inputs, and in packed ones each document's first token."""

    q_lengths: Array
    k_lengths: Array
    offsets: Array | None = None
    k_offsets: Array | None = None


@dataclass(frozen=True)
class Cudnn:
    """The tiled kernel takes the blocks that are too thin for cuDNN, each as one tile."""

    documents_per_call: int = MOST_DOCUMENTS  # at most; the backward pass takes fewer, to bound its workspace
    packs: bool = True  # False: each document is rolled to the front of its row, and the rest counts as padding
    limits: Limits = CUDNN

    def forward(self, q: Array, k: Array, v: Array, documents: Documents | None, *, causal: bool) -> Pair:
        if self.limits.too_thin(q.shape[1], k.shape[1]):
            return _one_tile(q, k).forward(q, k, v, documents, causal=causal)
        if len(q) > self.limits.most_sequences:
            return by_rows(self.limits.most_sequences, partial(self.forward, causal=causal), q, k, v, documents)
        if documents is None:
            return _forward(q, k, v, causal)
        if isinstance(documents, MirroredDocuments):
            queries, _, extent = _meeting_in_mirror(documents)
            out, lse = _forward(q, k, v, True, extent)
            return _only(queries, out), jnp.where(queries[:, None], lse, -jnp.inf)
        if causal or isinstance(documents, SpreadDocuments):
            return by_rows(1, partial(self._for_row_of(q)._forward_packed, causal), q, k, v, documents)
        shared = _SharedDocument(documents)
        out, lse = _forward(q, shared.to_front(k), shared.to_front(v), False, shared.extent)
        return _only(shared.queries, out), jnp.where(shared.queries[:, None], lse, -jnp.inf)

    def backward(self, operands: Operands, documents: Documents | None, *, causal: bool) -> Gradients:
        q, k, v, out, lse, dout = operands
        if self.limits.too_thin(q.shape[1], k.shape[1]):
            return _one_tile(q, k).backward(operands, documents, causal=causal)
        if len(q) > self.limits.most_sequences:
            return by_rows(self.limits.most_sequences, partial(self.backward, causal=causal), operands, documents)
        if documents is None:
            return _backward(*operands, causal)
        if isinstance(documents, MirroredDocuments):
            queries, keys, extent = _meeting_in_mirror(documents)
            # cuDNN cannot skip the first queries. As zeros, they give finite weights and add nothing to dK or dV.
            q, dout = _only(queries, q), _only(queries, dout)
            dq, dk, dv = _backward(q, k, v, out, jnp.where(queries[:, None], lse, 0), dout, True, extent)
            return _only(queries, dq), _only(keys, dk), _only(keys, dv)
        if causal or isinstance(documents, SpreadDocuments):
            return by_rows(1, partial(self._for_row_of(q)._backward_packed, causal), operands, documents)
        shared = _SharedDocument(documents)
        dq, dk, dv = _backward(q, shared.to_front(k), shared.to_front(v), out, lse, dout, False, shared.extent)
        return _only(shared.queries, dq), _only(shared.keys, shared.to_back(dk)), _only(shared.keys, shared.to_back(dv))

    def _for_row_of(self, q: Array) -> "Cudnn":
        return self if q.size // len(q) <= _LARGEST_OFFSET else replace(self, packs=False)

    def _forward_packed(self, causal: bool, q: Array, k: Array, v: Array, documents: Documents) -> Pair:
        queries, keys = _Side.both(documents.of_queries[0], documents.of_keys[0], causal)

        def call(queries: _Pack, keys: _Pack) -> tuple[Array, ...]:
            if self.packs:
                out, statistics = _forward(q, k, v, causal, queries.extent_with(keys))
            else:
                inputs = (queries.to_front(q), keys.to_front(k), keys.to_front(v))
                out, statistics = _forward(*inputs, causal, queries.padding_with(keys))
                out = queries.to_back(out)
            return out, statistics[queries.slot, :, queries.place][None, ..., None]

        out, lse = _each_pack(queries, keys, self.documents_per_call if self.packs else 1, call, (0, 0))
        return queries.only(out), queries.only(lse, -jnp.inf)[..., 0].swapaxes(1, 2)

    def _backward_packed(self, causal: bool, operands: Operands, documents: Documents) -> Gradients:
        q, k, v, out, lse, dout = operands
        queries, keys = _Side.both(documents.of_queries[0], documents.of_keys[0], causal)

        def call(queries: _Pack, keys: _Pack) -> Gradients:
            statistics = lse[0][:, (queries.starts[:, None] + jnp.arange(q.shape[1])).clip(max=q.shape[1] - 1)]
            statistics = statistics.swapaxes(0, 1)
            if self.packs:
                return _backward(q, k, v, out, statistics, dout, causal, queries.extent_with(keys))
            inputs = (queries.to_front(q), keys.to_front(k), keys.to_front(v), queries.to_front(out))
            dq, dk, dv = _backward(*inputs, statistics, queries.to_front(dout), causal, queries.padding_with(keys))
            return queries.to_back(dq), keys.to_back(dk), keys.to_back(dv)

        size = min(self.documents_per_call, documents_per_backward_call(q.size)) if self.packs else 1
        dq, dk, dv = _each_pack(queries, keys, size, call, (0, 1, 1))
        return queries.only(dq), keys.only(dk), keys.only(dv)


class _Side(NamedTuple):
    """The queries or the keys of one row. The documents that have both are numbered from 0."""

    numbers: Array  # by token; a token of another document has the number of the last before it, or -1
    takes_part: Array | None  # None: every token does

    @classmethod
    def both(cls, q_ids: Array, k_ids: Array, causal: bool) -> tuple["_Side", "_Side"]:
        def side(ids: Array, others: Array) -> _Side:
            begins = jnp.diff(ids, prepend=ids[:1] - 1) != 0
            if causal:
                return cls(jnp.cumsum(begins, dtype=jnp.int32) - 1, None)
            takes_part = others[jnp.searchsorted(others, ids, method="scan_unrolled").clip(max=len(others) - 1)] == ids
            return cls(jnp.cumsum(begins & takes_part, dtype=jnp.int32) - 1, takes_part)

        return side(q_ids, k_ids), side(k_ids, q_ids)

    def only(self, x: Array, elsewhere: float = 0) -> Array:
        return x if self.takes_part is None else _only(self.takes_part[None], x, elsewhere)


class _Pack:
    """One side of the documents `first` to `first + size - 1`, in cuDNN's packed form. Unused slots are empty."""

    def __init__(self, side: _Side, first: Array | int, size: int) -> None:
        slots, numbers = jnp.arange(size)[:, None], side.numbers - first
        in_slot = numbers == slots if side.takes_part is None else (numbers == slots) & side.takes_part
        lengths = in_slot.sum(axis=1, dtype=jnp.int32)
        self.starts = (numbers < slots).sum(axis=1, dtype=jnp.int32)
        self.tokens = in_slot.any(axis=0)[None]
        self.slot = numbers.clip(0, size - 1)
        self.place = (jnp.arange(len(numbers)) - self.starts[self.slot]).clip(min=0)
        # cuDNN is never given a call without work. A row that has none lends it its first token, to no effect.
        self._lengths = lengths.at[0].max(1)[None]
        self._offsets = jnp.append(self.starts, len(numbers)).at[0].multiply(lengths[0] > 0).astype(jnp.int32)[None]

    def extent_with(self, keys: "_Pack") -> Extent:
        return Extent(self._lengths, keys._lengths, self._offsets, keys._offsets)

    # For a pack of one document.

    def padding_with(self, keys: "_Pack") -> Extent:
        return Extent(self._lengths[0], keys._lengths[0])

    def to_front(self, x: Array) -> Array:
        return jnp.roll(x, -self.starts[0], axis=1)

    def to_back(self, x: Array) -> Array:
        return jnp.roll(x, self.starts[0], axis=1)


def _each_pack(
    queries: _Side, keys: _Side, size: int, call: Callable[[_Pack, _Pack], tuple[Array, ...]], sides: tuple[int, ...]
) -> tuple[Array, ...]:
    """`call` on `size` documents at a time. `sides` says of each result whether it is by query (0) or by key (1).

    The loop has a run-time length, so that one compiled program serves any number of documents. The first call stands
    before it: most rows need no other, and then no result is copied.
    """

    def packs(index: Array | int) -> tuple[_Pack, _Pack]:
        return _Pack(queries, index * size, size), _Pack(keys, index * size, size)

    def another(index: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
        both = packs(index)
        results = zip(sides, call(*both), so_far, strict=True)
        return tuple(_only(both[side].tokens, new, old) for side, new, old in results)

    return jax.lax.fori_loop(1, queries.numbers[-1] // size + 1, another, call(*packs(0)))


class _SharedDocument:
    """Off the diagonal, only the last keys and the first queries can meet. cuDNN skips padding at the end alone."""

    def __init__(self, documents: Documents) -> None:
        self.queries = documents.of_queries == documents.of_keys[:, -1:]
        self.keys = documents.of_keys == documents.of_queries[:, :1]
        self.extent = Extent(*(seen.sum(axis=1, dtype=jnp.int32).clip(min=1) for seen in (self.queries, self.keys)))

    def to_front(self, x: Array) -> Array:
        return jax.vmap(lambda row, count: jnp.roll(row, count, axis=0))(x, self.extent.k_lengths)

    def to_back(self, x: Array) -> Array:
        return jax.vmap(lambda row, count: jnp.roll(row, -count, axis=0))(x, self.extent.k_lengths)


def _meeting_in_mirror(documents: Documents) -> tuple[Array, Array, Extent]:
    """The queries and the keys of the one document that has both. The other keys are padding at the end."""
    queries = documents.of_queries == documents.of_keys[:, :1]
    keys = documents.of_keys == documents.of_queries[:, -1:]
    k_lengths = keys.sum(axis=1, dtype=jnp.int32).clip(min=1)
    return queries, keys, Extent(jnp.full_like(k_lengths, queries.shape[1]), k_lengths)


def _only(tokens: Array, x: Array, elsewhere: Array | float = 0) -> Array:
    """cuDNN leaves the other tokens undefined."""
    return jnp.where(tokens[:, :, None, None], x, elsewhere)


def _one_tile(q: Array, k: Array) -> Tiled:
    return Tiled(max(q.shape[1], k.shape[1]))


def _forward(q: Array, k: Array, v: Array, causal: bool, extent: Extent | None = None) -> Pair:
    out, lse = fused._dot_product_attention_fwd_p.bind(
        q, k, v, *_optional_inputs(q, k, extent), is_training=True, **_settings(q, causal, extent)
    )
    return out, lse


def _backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array, causal: bool, extent: Extent | None = None
) -> Gradients:
    dq, dk, dv = fused._dot_product_attention_bwd_p.bind(
        q, k, v, *_optional_inputs(q, k, extent), lse, out, dout, **_settings(q, causal, extent)
    )
    return dq, dk, dv


def _optional_inputs(q: Array, k: Array, extent: Extent | None) -> list[Array]:
    """Bias, two lengths, two offsets and two page tables; an empty array stands for none.

    cuDNN counts offsets in elements. JAX's wrapper would convert them, but before 0.11.2 by the query heads for both.
    """
    none = jnp.zeros(0, q.dtype)
    if extent is None:
        return [none] * 7
    q_offsets, k_offsets = (none if at is None else at * x[0, 0].size for at, x in zip(extent[2:], (q, k), strict=True))
    return [none, extent.q_lengths, extent.k_lengths, q_offsets, k_offsets, none, none]


def _settings(q: Array, causal: bool, extent: Extent | None) -> dict[str, Any]:
    masks = [["NO_MASK", "CAUSAL"], ["PADDING", "PADDING_CAUSAL"]]
    return {
        "scale": q.shape[-1] ** -0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType[masks[extent is not None][causal]],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }

"""cuDNN's fused attention. The public entry point rounds the log-sum-exp to bf16 and drops its gradient, so this
file, alone in the project, binds JAX's private primitives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

from jax_impl.attention.kernel import Documents, Gradients

# Before 0.11.2, packed key offsets were scaled by the number of query heads.
_PACKS_GROUPED_HEADS = jax.__version_info__ >= (0, 11, 2)


class Extent(NamedTuple):
    """The real lengths within padded or packed inputs."""

    q_lengths: Array
    k_lengths: Array
    offsets: Array | None = None


@dataclass(frozen=True)
class Cudnn:
    documents_per_call: int = 64  # the packed form's statistics take this many times the usual memory

    def forward(
        self, q: Array, k: Array, v: Array, documents: Documents | None, *, causal: bool
    ) -> tuple[Array, Array]:
        if documents is None:
            return _forward(q, k, v, causal)
        if causal:
            return _each_row(self._forward_packed, q, k, v, documents.of_queries)
        shared = _SharedDocument(documents)
        out, lse = _forward(q, shared.to_front(k), shared.to_front(v), False, shared.extent)
        return _only(shared.queries, out), jnp.where(shared.queries[:, None], lse, -jnp.inf)

    def backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        lse: Array,
        dout: Array,
        documents: Documents | None,
        *,
        causal: bool,
    ) -> Gradients:
        if documents is None:
            return _backward(q, k, v, out, lse, dout, causal)
        if causal:
            return _each_row(self._backward_packed, q, k, v, out, lse, dout, documents.of_queries)
        shared = _SharedDocument(documents)
        dq, dk, dv = _backward(q, shared.to_front(k), shared.to_front(v), out, lse, dout, False, shared.extent)
        return _only(shared.queries, dq), _only(shared.keys, shared.to_back(dk)), _only(shared.keys, shared.to_back(dv))

    def _forward_packed(self, q: Array, k: Array, v: Array, ids: Array) -> tuple[Array, Array]:
        k, v = _for_packing(k, q), _for_packing(v, q)

        def call(pack: _Pack, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            out, statistics = _forward(q, k, v, True, pack.extent)
            lse = statistics[pack.slot, :, pack.place].T[None]
            return _only(pack.tokens, out, so_far[0]), jnp.where(pack.tokens[:, None], lse, so_far[1])

        return self._each_pack(ids, call, (jnp.zeros_like(q), jnp.zeros((1, q.shape[2], q.shape[1]), jnp.float32)))

    def _backward_packed(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array, ids: Array
    ) -> Gradients:
        inputs = (q, _for_packing(k, q), _for_packing(v, q))

        def call(pack: _Pack, so_far: Gradients) -> tuple[Array, ...]:
            statistics = lse[0][:, (pack.starts[:, None] + jnp.arange(q.shape[1])).clip(max=q.shape[1] - 1)]
            gradients = _backward(*inputs, out, statistics.swapaxes(0, 1), dout, True, pack.extent)
            return tuple(_only(pack.tokens, new, old) for new, old in zip(gradients, so_far, strict=True))

        dq, *repeated = self._each_pack(ids, call, tuple(map(jnp.zeros_like, inputs)))
        dk, dv = (x.reshape(*k.shape[:3], -1, k.shape[3]).sum(axis=3) for x in repeated)
        return dq, dk, dv

    def _each_pack(self, ids: Array, call: Callable[..., Any], start: Any) -> Any:
        """A loop of run-time length, so that one compiled program serves any number of documents."""
        size = self.documents_per_call
        numbers = jnp.cumsum(jnp.diff(ids[0], prepend=ids[0, :1]) != 0, dtype=jnp.int32)
        return jax.lax.fori_loop(
            0, numbers[-1] // size + 1, lambda index, so_far: call(_Pack(numbers - index * size, size), so_far), start
        )


class _Pack:
    """The documents numbered 0 to `size` - 1, in cuDNN's packed form. -1 fills the unused slots."""

    def __init__(self, numbers: Array, size: int) -> None:
        edges = jnp.searchsorted(numbers, jnp.arange(size + 1)).astype(jnp.int32)
        lengths = jnp.where(jnp.diff(edges) > 0, jnp.diff(edges), -1)[None]
        offsets = jnp.where(jnp.arange(size + 1) <= numbers[-1] + 1, edges, -1)[None]
        self.extent, self.starts = Extent(lengths, lengths, offsets), edges[:-1]
        self.tokens = ((numbers >= 0) & (numbers < size))[None]
        self.slot = numbers.clip(0, size - 1)
        self.place = (jnp.arange(len(numbers)) - edges[self.slot]).clip(min=0)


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


def _only(tokens: Array, x: Array, elsewhere: Array | int = 0) -> Array:
    """cuDNN leaves the other tokens undefined."""
    return jnp.where(tokens[:, :, None, None], x, elsewhere)


def _for_packing(x: Array, q: Array) -> Array:
    return x if _PACKS_GROUPED_HEADS else jnp.repeat(x, q.shape[2] // x.shape[2], axis=2)


def _each_row(function: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
    results = [function(*(x[row : row + 1] for x in arrays)) for row in range(len(arrays[0]))]
    return tuple(jnp.concatenate(parts) for parts in zip(*results, strict=True))


def _forward(q: Array, k: Array, v: Array, causal: bool, extent: Extent | None = None) -> tuple[Array, Array]:
    out, lse = fused._dot_product_attention_fwd_p_wrapper.bind(
        q, k, v, *_optional_inputs(q, extent), is_training=True, **_settings(q, causal, extent)
    )
    return out, lse


def _backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array, causal: bool, extent: Extent | None = None
) -> Gradients:
    dq, dk, dv = fused._dot_product_attention_bwd_p_wrapper.bind(
        q, k, v, *_optional_inputs(q, extent), lse, out, dout, **_settings(q, causal, extent)
    )
    return dq, dk, dv


def _optional_inputs(q: Array, extent: Extent | None) -> list[Array]:
    """Bias, two lengths, two offsets and two page tables; an empty array stands for none."""
    given = [None, *extent, extent.offsets, None, None] if extent else [None] * 7
    return [jnp.zeros(0, q.dtype) if x is None else x for x in given]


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

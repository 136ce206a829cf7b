"""Decoding, with the keys on their ranks. common/backend/decoding.py explains it; torch_impl/decode.py matches it.

B is rows, S a cache's slots, G key heads, R the query heads of each, and K the head size.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.backend.decoding import PromptShare, TokenShare
from common.mesh.layout import Layout
from common.model.delta_rule import Memory, Tokens
from jax_impl.attention.sinks import with_sinks
from jax_impl.linear import Arrays, Weights
from jax_impl.loops import Layer, Stack
from jax_impl.model import Context
from jax_impl.parallel.mesh import AXES
from jax_impl.products import widen
from jax_impl.step import BY_RANK, SAME, Programs, first_of

# From a layer's cache, its window, q, k and v, to the output, its log-sum-exp and the cache.
Attend = Callable[..., tuple[Array, Array, Array]]
Recur = Callable[..., tuple[Array, Any]]  # from a layer's tokens, filters and memory, to the output and the memory


class Caches(NamedTuple):
    by_window: dict[int, Stack]  # a layer's is keys over values: [2, B, S, G, K]
    memories: list[Stack]  # the fields of the recurrent layers' `Memory`


class Decoder:
    """Two programs, for prompts of one length. Between them the caches stay on their ranks."""

    def __init__(self, programs: Programs, layout: Layout) -> None:
        self._programs = programs
        self._layout = layout
        self._attention = replace(programs.attention, transport=replace(programs.attention.transport, layout=layout))
        specs = programs.weight_specs
        self.prefill = jax.jit(programs.on_mesh(self._prefill, in_specs=(specs, BY_RANK, BY_RANK), out_specs=BY_RANK))
        feed = programs.on_mesh(
            self._feed,
            in_specs=(specs, BY_RANK, BY_RANK, BY_RANK),
            out_specs=(BY_RANK, SAME if programs.stage.is_last else BY_RANK),
        )
        self.feed = jax.jit(feed, donate_argnums=1)

    def _prefill(self, masters: Arrays, prompts: PromptShare, arrived: Array | None) -> tuple[Array | None, Caches]:
        """Also returns what goes to the next pipeline stage, if there is one."""
        prompts = first_of(prompts)
        model = self._programs.model

        def keep(_empty: Array, window: int, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
            out, lse = self._attention.with_window(window).exchange(None).forward(q, k, v)
            return out, lse, jnp.stack([k, v])[:, jnp.arange(len(q))[:, None], prompts.kept[window]]

        caches = {}
        _, (_, _, *heads) = self._layout.attention_shapes(self._programs.config)
        for window, kept in prompts.kept.items():
            layers = tuple(
                layer for layer, kind in enumerate(model.kinds) if kind.window == window and not kind.recurrent
            )
            caches[window] = Stack(
                jnp.zeros((len(layers), 2, *kept.shape, *heads), model.runtime.precision.attention), layers
            )

        def remember(tokens: Tokens, filters: Array, _empty: Memory) -> tuple[Array, Any]:
            return self._programs.delta_rule.forward(tokens, filters, prompts.spans)

        empty = Caches(caches, self._empty_memories(len(prompts.tokens)))
        arrays = self._programs.sharding.gather(masters)
        x_BTD = model.entering(arrays, prompts.tokens, arrived)
        x_BTD, filled = self._forward(arrays, x_BTD, prompts.rope, empty, keep, remember)
        return None if model.stage.is_last else x_BTD, filled

    def _empty_memories(self, rows: int) -> list[Stack]:
        model, heads = self._programs.model, self._programs.delta_rule.heads
        layers, precision = tuple(i for i, kind in enumerate(model.kinds) if kind.recurrent), model.runtime.precision
        tokens = jnp.zeros((len(layers), rows, self._layout.reach, sum(heads.convolved)), precision.attention)
        states = jnp.zeros((len(layers), rows, heads.value_heads, heads.key_dim, heads.value_dim), precision.wide)
        return [Stack(tokens, layers), Stack(states, layers)] if layers else []

    def _feed(self, masters: Arrays, caches: Caches, new: TokenShare, arrived: Array | None) -> tuple[Caches, Array]:
        """The logits, or what goes to the next stage."""
        new, model = first_of(new), self._programs.model
        arrays = self._programs.sharding.gather(masters)
        attend, recur = partial(self._attend, new), self._programs.delta_rule.step
        hidden, caches = self._forward(
            arrays, model.entering(arrays, new.tokens, arrived), new.rope, caches, attend, recur
        )
        if not model.stage.is_last:
            return caches, hidden
        logits = model.output_head(arrays).for_decoding(hidden[:, 0])
        return caches, jax.lax.all_gather(logits, AXES)

    def _forward(
        self, arrays: Arrays, x_BTD: Array, rope: Array, caches: Caches, attend: Attend, recur: Recur
    ) -> tuple[Array, Caches]:
        model = self._programs.model

        def run(layer: Layer, weights: Weights, state: tuple[Array, Caches]) -> tuple[Array, Caches]:
            x_BTD, caches, memories = state[0], dict(state[1].by_window), list(state[1].memories)
            kind = model.kinds[layer.like]

            def with_cache(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
                out, lse, cache = attend(caches[kind.window].get(layer), kind.window, q, k, v)
                caches[kind.window] = caches[kind.window].put(layer, cache)
                return with_sinks(out, lse, sinks)[0].astype(q.dtype)

            def by_heads(q: Array, k: Array, v: Array, window: int, sinks: Array | None = None) -> Array:
                assert window == kind.window, "a layer's cache is made for the window of its kind"
                return self._attention.by_heads(with_cache, q, k, v, sinks)

            def with_memory(x: Array, filters: Array, *gates: Array) -> Array:
                out, memory = recur(Tokens(x, *gates), filters, Memory(*(stack.get(layer) for stack in memories)))
                memories[:] = [stack.put(layer, one) for stack, one in zip(memories, memory, strict=True)]
                return out

            x_BTD, _ = model.run_block(kind, weights, x_BTD, Context(rope[0], rope[1], by_heads, recur=with_memory))
            return x_BTD, Caches(caches, memories)

        x_BTD, caches = model.over_blocks(arrays, run, (x_BTD, caches))
        return model.leaving(arrays, x_BTD), caches

    def _attend(
        self, new: TokenShare, cache: Array, window: int, q: Array, k: Array, v: Array
    ) -> tuple[Array, Array, Array]:
        """One token of each row, whose copies are all alike."""
        cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k[:, :1], v[:, :1]]), new.slot[window][0], 2)
        keys_BSGK, values_BSGK = widen(cache)
        q_BGRK = widen(q[:, 0]).reshape(len(q), k.shape[2], -1, q.shape[3])
        scores = jnp.einsum("bgrk,bsgk->bgrs", q_BGRK, keys_BSGK) * q.shape[-1] ** -0.5
        lowest = jnp.finfo(scores.dtype).min  # finite, for a rank that sees no key
        scores = jnp.where(new.visible[window][:, None, None], scores, lowest)
        out_BGRK = jnp.einsum("bgrs,bsgk->bgrk", jax.nn.softmax(scores), values_BSGK)
        mine = jnp.concatenate([out_BGRK, jax.nn.logsumexp(scores, axis=-1, keepdims=True)], axis=-1)
        by_rank = self._attention.transport.all_gather(mine)
        merged = (by_rank[..., :-1] * jax.nn.softmax(by_rank[..., -1:], axis=0)).sum(axis=0)
        lse_BH1 = jax.nn.logsumexp(by_rank[..., -1], axis=0).reshape(len(q), -1, 1)
        return jnp.broadcast_to(merged.reshape(len(q), 1, *q.shape[2:]), q.shape), lse_BH1, cache

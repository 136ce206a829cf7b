"""The model, as code for one device. torch_impl/model.py matches it block for block.

Suffixes give shapes: B rows, T this rank's tokens, D width, H heads, K head size, F feed-forward, V vocabulary.
What crosses ranks is inside `linear` and `attend`. Training runs the same blocks in the schedule of layers.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from common.config.schema import Group
from common.mesh.pipeline import Stage
from common.model.delta_rule import unpacked
from common.model.dropout import in_layer
from common.model.layers import LayerKind, layer_kinds
from common.model.lora import TOKEN_ROWS
from common.model.parameters import Parameter
from common.model.parts.delta_net import DeltaHeads
from common.model.parts.latent import value_size
from common.model.rope import pairs_for
from common.plugins import may_mix_tokens, through_plugins
from jax_impl.chunks import mlp_in_chunks
from jax_impl.experts import mixture
from jax_impl.latent import latent_heads
from jax_impl.linear import Arrays, Runtime, Weights
from jax_impl.loops import Layer, Rolled, Stack
from jax_impl.lora import embedded_changes
from jax_impl.loss import Head
from jax_impl.pointwise import gated, rms_norm, scaled
from jax_impl.products import widen

T = TypeVar("T")


class Context(NamedTuple):
    """Where this rank's tokens lie, and how they reach the others."""

    cos_TK: Array  # or with the rows in front, where each has positions of its own
    sin_TK: Array
    attend: Callable[..., Array]  # from q, k, v, the window, and any sinks
    dropout_keys_BT: Array | None = None  # this and the next only in training, for all the tokens of tp's ranks
    is_real_BT: Array | None = None  # False for padding
    recur: Any = None  # a `DeltaRule` along these tokens

    def in_layer(self, layer: Array | int) -> "Context":
        keys_BT = self.dropout_keys_BT
        return self if keys_BT is None else self._replace(dropout_keys_BT=in_layer(keys_BT, jnp.int32(layer)))


def rotate(x_BTHK: Array, context: Context, pairs: slice = slice(None)) -> Array:
    """RoPE. Of a head's first 2P elements, `i` pairs with `i + P`, and each pair turns by its position's angle."""
    cos, sin = context.cos_TK[..., None, pairs], context.sin_TK[..., None, pairs]
    count = cos.shape[-1]
    first, second, *rest = jnp.split(x_BTHK.astype(cos.dtype), [*range(count, x_BTHK.shape[-1], count)][:2], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1)


class Block:
    """One pass through one layer. Each of the layer's parameters is an attribute. Plugins extend this class."""

    def __init__(self, kind: LayerKind, weights: Weights) -> None:
        self.kind = kind
        self.model = weights.runtime.model
        self._weights = weights
        self._routing: Array | None = None

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        x_BTD = x_BTD + self._attention_branch(x_BTD, context)
        return x_BTD + self.feed_forward(x_BTD, context)

    def attention(self, x_BTD: Array, context: Context) -> Array:
        """The branch that mixes tokens."""
        if self.kind.recurrent:
            return self._delta_net(x_BTD, context)
        return self._latent_attention(x_BTD, context) if self.kind.latent else self._softmax_attention(x_BTD, context)

    def _softmax_attention(self, x_BTD: Array, context: Context) -> Array:
        model, tp = self.model, self._weights.tp
        q, k, v = tp.split_heads(self.linear(self.branch_input(x_BTD, "attn_norm"), "qkv"), model)
        if model.attention_gate:
            q, gate = q[:, :, 0::2], q[:, :, 1::2]
        if model.qk_norm:
            q = self._head_norm(q, self.q_norm)
            k = self._head_norm(k, self.k_norm)
        if self.kind.rope:
            pairs = pairs_for(model, self.kind.window)
            q = rotate(q, context, pairs)
            k = rotate(k, context, pairs)
        q = scaled(q, model.query_scale)
        sinks_H = tp.own_heads(self.sinks, 0) if model.sinks else None
        out_BTHK = context.attend(q.astype(v.dtype), k.astype(v.dtype), v, self.kind.window, sinks_H)
        if model.attention_gate:
            out_BTHK = out_BTHK * jax.nn.sigmoid(gate)
        return self.linear(out_BTHK.reshape(*v.shape[:2], -1), "wo")

    def _latent_attention(self, x_BTD: Array, context: Context) -> Array:
        model, tp = self.model, self._weights.tp
        turn = partial(rotate, context=context, pairs=pairs_for(model, self.kind.window)) if self.kind.rope else None
        q, k, v = latent_heads(self._weights, self.branch_input(x_BTD, "attn_norm"), turn)
        sinks_H = tp.own_heads(self.sinks, 0) if model.sinks else None
        out_BTHK = context.attend(q, k, v, self.kind.window, sinks_H)[..., : value_size(model)]
        return self.linear(out_BTHK.reshape(*v.shape[:2], -1), "wo")

    def _delta_net(self, x_BTD: Array, context: Context) -> Array:
        qkv, z_BTHV, log_decay, strength = self._delta_inputs(x_BTD)
        out_BTHV = context.recur(qkv, self._weights.values["delta_conv"], log_decay, strength)
        return self._delta_output(out_BTHV, z_BTHV)

    def _delta_inputs(self, x_BTD: Array) -> tuple[Array, ...]:
        model, tp = self.model, self._weights.tp
        projected = self.linear(self.branch_input(x_BTD, "attn_norm"), "delta_in")
        qkv, z_BTHV, b, a = unpacked(projected, DeltaHeads.of(model, tp.size), model.delta_packing, jnp, jax.lax.split)
        steps = jax.nn.softplus(a + tp.own_heads(self.delta_step_bias, 0))
        return qkv, z_BTHV, -jnp.exp(tp.own_heads(self.delta_log_rate, 0)) * steps, jax.nn.sigmoid(widen(b))

    def _delta_output(self, out_BTHV: Array, z_BTHV: Array) -> Array:
        gated_BTHV = rms_norm(out_BTHV, self.delta_norm, self.model.norm_eps) * jax.nn.silu(widen(z_BTHV))
        return self.linear(gated_BTHV.reshape(*z_BTHV.shape[:2], -1), "delta_out")

    def feed_forward(self, x_BTD: Array, context: Context) -> Array:
        if self.kind.experts:
            return self.branch_output(self.experts(x_BTD, context), "mlp_post_norm")
        if self._weights.runtime.mlp_chunk_tokens:
            return mlp_in_chunks(lambda weights, x: type(self)(self.kind, weights)._mlp_branch(x), self._weights, x_BTD)
        return self._mlp_branch(x_BTD)

    def mlp(self, x_BTD: Array) -> Array:
        return self._gated_mlp(self.branch_input(x_BTD, "mlp_norm"), "gate_up", "down")

    def experts(self, x_BTD: Array, context: Context) -> Array:
        x_BTD = self.branch_input(x_BTD, "mlp_norm")
        mixed_BTD, self._routing = mixture(self._weights, x_BTD, context.is_real_BT)
        if self.model.shared_expert_hidden:
            mixed_BTD = mixed_BTD + self._shared_expert(x_BTD)
        return mixed_BTD

    def _shared_expert(self, x_BTD: Array) -> Array:
        y_BTD = self._gated_mlp(x_BTD, "shared_gate_up", "shared_down")
        return y_BTD * jax.nn.sigmoid(self.linear(x_BTD, "shared_share")) if self.model.shared_expert_gate else y_BTD

    def _gated_mlp(self, x_BTD: Array, gate_up: str, down: str) -> Array:
        gate_BTF, up_BTF = self._weights.runtime.halves(self.linear(x_BTD, gate_up), "mlp")
        return self.linear(gated(gate_BTF, up_BTF, self.model), down)

    def linear(self, x: Array, weight: str | Array, group: Group | None = None) -> Array:
        return self._weights.linear(x, weight, group)

    def _attention_branch(self, x_BTD: Array, context: Context) -> Array:
        return self.branch_output(self.attention(x_BTD, context), "attn_post_norm")

    def _mlp_branch(self, x_BTD: Array) -> Array:
        return self.branch_output(self.mlp(x_BTD), "mlp_post_norm")

    def branch_input(self, x_BTD: Array, gain: str) -> Array:
        return x_BTD if self.model.norms == "post" else rms_norm(x_BTD, getattr(self, gain), self.model.norm_eps)

    def branch_output(self, y_BTD: Array, gain: str) -> Array:
        """It stands outside `attention` and `mlp`, so that a plugin's own get it too."""
        if self.model.norms != "pre":
            y_BTD = rms_norm(y_BTD, getattr(self, gain), self.model.norm_eps)
        return scaled(y_BTD, self.model.residual_scale)

    def _head_norm(self, x_BTHK: Array, gain: Array) -> Array:
        """Across heads, the mean square is that of all ranks of tp."""
        model, tp = self.model, self._weights.tp
        if not model.qk_norm_across_heads:
            return rms_norm(x_BTHK, gain, model.norm_eps)
        x_BTHK = x_BTHK.astype(gain.dtype)
        square_BT = tp.mean((x_BTHK * x_BTHK).mean((2, 3)))
        gain_HK = tp.own_heads(gain.reshape(-1, model.head_dim), 0)
        return x_BTHK * jax.lax.rsqrt(square_BT + model.norm_eps)[..., None, None] * gain_HK

    def __getattr__(self, leaf: str) -> Array:
        if leaf == "_weights" or leaf not in self._weights.rows:
            raise AttributeError(f"this block has no parameter or attribute {leaf}")
        return self._weights.whole(leaf)


class Transformer:
    """It holds no array. `arrays` has each under its stored name, and `layers.NAME` is stacked over the layers.

    This is one pipeline stage of it, which without `parallel.pp` is all. Here its layers count from 0.
    """

    def __init__(
        self,
        runtime: Runtime,
        stage: Stage,
        table: Sequence[Parameter],
        gather_block: Callable[[Arrays, LayerKind], Arrays],
    ) -> None:
        self.runtime = runtime
        self.stage = stage
        self.kinds = layer_kinds(runtime.model)[stage.layers.start : stage.layers.stop]
        self._table = [
            row if row.layer is None else replace(row, layer=row.layer - stage.layers.start) for row in table
        ]
        self._gather_block = gather_block
        self._block_class = through_plugins("jax_block", Block, apply=runtime.model.takes_plugins)

    def __call__(
        self, arrays: Arrays, tokens_BT: Array, context: Context, arrived_BTD: Array | None = None
    ) -> tuple[Array, Array]:
        """The last hidden states, or what goes to the next stage; and the `routing` of common/model/experts.py."""

        def run(layer: Layer, weights: Weights, state: tuple[Array, Stack]) -> tuple[Array, Stack]:
            x_BTD, routings = state
            x_BTD, routing = self.run_block(self.kinds[layer.like], weights, x_BTD, self.context_in(layer, context))
            return x_BTD, routings if routing is None else routings.put(layer, routing)

        x_BTD = self.entering(arrays, tokens_BT, arrived_BTD)
        x_BTD, routings = self.over_blocks(arrays, run, (x_BTD, self.empty_routing(x_BTD)))
        return self.leaving(arrays, x_BTD), routings.values

    def entering(self, arrays: Arrays, tokens_BT: Array, arrived_BTD: Array | None) -> Array:
        return self.embed_tokens(arrays, tokens_BT) if arrived_BTD is None else arrived_BTD

    def leaving(self, arrays: Arrays, x_BTD: Array) -> Array:
        return self.last_hidden(arrays, x_BTD) if self.stage.is_last else x_BTD

    def context_in(self, layer: Layer, context: Context) -> Context:
        return context.in_layer(self.stage.layers.start + layer.number)

    def run_block(
        self, kind: LayerKind, weights: Weights, x_BTD: Array, context: Context
    ) -> tuple[Array, Array | None]:
        """Its output, and how its experts were chosen if it has any."""
        weights = weights.with_dropout(context.dropout_keys_BT)
        with jax.named_scope("layer"):
            if weights.tp.size > 1 and may_mix_tokens(self._block_class, Block):  # see parallel/tensor.py
                block = self._block_class(kind, weights.on_all_tokens())
                return weights.tp.own_tokens(block(weights.tp.gather(x_BTD), context)), block._routing
            block = self._block_class(kind, weights)
            return block(x_BTD, context), block._routing

    def embed_tokens(self, arrays: Arrays, tokens_BT: Array) -> Array:
        weights = self.weights_of(None, arrays)
        x_BTD = weights.tp.embed(tokens_BT, weights.values["embed"])
        if (changes_RD := weights.values.get(TOKEN_ROWS["embed"])) is not None:
            x_BTD = x_BTD + embedded_changes(weights.tp.own_tokens(tokens_BT), changes_RD, self.runtime.model)
        return scaled(x_BTD, self.runtime.model.embedding_scale)

    def last_hidden(self, arrays: Arrays, x_BTD: Array) -> Array:
        runtime = self.runtime
        hidden_BTD = rms_norm(x_BTD, self.weights_of(None, arrays).whole("final_norm"), runtime.model.norm_eps)
        return runtime.tp.gather(runtime.cast(scaled(hidden_BTD, 1 / runtime.model.logit_divisor), "head"))

    def output_head(self, arrays: Arrays) -> Head:
        """The loss multiplies by it a chunk at a time."""
        return Head.of(self.weights_of(None, arrays))

    def over_blocks(self, arrays: Arrays, run: Callable[[Layer, Weights, T], T], state: T) -> T:
        """`for layer in layers: state = run(layer, weights, state)`, with one period of the layers compiled."""
        stacks = self.stacks(arrays)

        def run_layer(layer: Layer, state: T) -> T:
            shards = {row.slot: stacks[row.slot].get(layer) for row in self.rows_of(layer.like)}
            return run(layer, self.weights_of(layer.like, self._gather_block(shards, self.kinds[layer.like])), state)

        return Rolled().run(self.kinds, run_layer, state)

    def empty_routing(self, x_BTD: Array) -> Stack:
        """With a place for each layer that has experts."""
        layers = tuple(layer for layer, kind in enumerate(self.kinds) if kind.experts)
        return Stack(jnp.zeros((len(layers), 2, len(x_BTD), self.runtime.model.n_experts), x_BTD.dtype), layers)

    def stacks(self, arrays: Arrays) -> dict[str, Stack]:
        """The blocks' parameters, by slot."""
        holders: dict[str, list[int]] = {}
        for row in self._table:
            if row.layer is not None:
                holders.setdefault(row.slot, []).append(row.layer)
        return {slot: Stack(arrays[f"layers.{slot}"], tuple(layers)) for slot, layers in holders.items()}

    def rows_of(self, layer: int | None) -> list[Parameter]:
        return [row for row in self._table if row.layer == layer]

    def weights_of(self, layer: int | None, by_slot: Arrays) -> Weights:
        rows = self.rows_of(layer)
        return Weights(self.runtime, {row.leaf: row for row in rows}, {row.leaf: by_slot[row.slot] for row in rows})

"""The Llama, as single-device code. torch_impl/model.py matches it block for block.

Suffixes give shapes: B rows, T this rank's tokens, D width, H heads, K head size, F feed-forward, V vocabulary.
Under `parallel.tp` the same code runs on slices of the matrices; parallel/tensor.py has what crosses ranks.
"""

import copy
import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.config.schema import Group, ModelConfig
from common.model.layers import PLAIN, LayerKind, layer_kinds
from common.model.lora import Part, adapted_matrices, trained_tokens
from common.model.parameters import BIAS, FROZEN, parameters
from common.model.precision import Precision
from common.model.slices import share
from common.plugins import through_plugins
from jax_impl import fp8
from jax_impl.experts import Experts, route
from jax_impl.lora import HeadRows, embedded_changes, linear_with_dropout
from jax_impl.parallel.tensor import TensorParallel

Weights = dict[str, Array]
RunBlock = Callable[[LayerKind, Any, Weights, Array], Array]  # from a layer's kind, number, weights and input


class Context(NamedTuple):
    """Where this rank's tokens lie, and how they reach the others."""

    cos_TK: Array  # or with the rows in front, where each has positions of its own
    sin_TK: Array
    attend: Callable[[Array, Array, Array], Array]
    dropout_keys_BT: Array | None = None  # this and the next only in training, for all the tokens of tp's ranks
    is_real_BT: Array | None = None  # False for padding


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    x = x.astype(gain.dtype)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def rotate(x_BTHK: Array, context: Context) -> Array:
    """RoPE. Element `i` of a head pairs with element `i + K/2`, and each pair turns by its position's angle."""
    cos, sin = context.cos_TK[..., None, :], context.sin_TK[..., None, :]
    first, second = jnp.split(x_BTHK.astype(cos.dtype), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    """Holds the parameters of its rows of the table."""

    tp = TensorParallel()  # the step replaces these two
    mixture = Experts()

    def __init__(self, model: ModelConfig, precision: Precision, weights: Weights) -> None:
        self.model = model
        self.precision = precision
        for leaf, values in weights.items():
            setattr(self, leaf.removesuffix(FROZEN), nnx.Param(values))

    def cast(self, x: Array, group: Group) -> Array:
        return x.astype(self.precision.dtype(group))

    def linear(self, x: Array, weight: nnx.Param, group: Group) -> Array:
        rows = self.cast(x, group).reshape(-1, x.shape[-1])  # or XLA copies each gradient to transpose it
        product = fp8.linear(rows, weight[...]) if group in self.precision.fp8_groups else rows @ weight[...].T
        # The name lets the recomputation policy keep a product for the backward pass.
        return checkpoint_name(product.reshape(*x.shape[:-1], -1), group)


class Block(Layer):
    attn_norm: nnx.Param
    qkv: nnx.Param
    q_norm: nnx.Param
    k_norm: nnx.Param
    wo: nnx.Param
    mlp_norm: nnx.Param
    gate_up: nnx.Param
    down: nnx.Param
    router: nnx.Param
    experts_gate_up: nnx.Param
    experts_down: nnx.Param
    dropout_keys_BT: Array | None = None  # of this pass; a plugin's `mlp` is given no context that could bring them

    def __init__(
        self,
        model: ModelConfig,
        precision: Precision,
        weights: Weights,
        mlp_chunk_tokens: int = 0,
        kind: LayerKind = PLAIN,
    ) -> None:
        super().__init__(model, precision, weights)
        self.mlp_chunk_tokens = mlp_chunk_tokens
        self.kind = kind

    @property
    def adapted(self) -> dict[str, tuple[Part, ...]]:
        return adapted_matrices(self.model, self.tp.size)

    def __call__(self, x_BTD: Array, context: Context) -> Any:
        """With experts, it also returns how they were chosen."""
        x_BTD = x_BTD + self.attention(x_BTD, context)
        if self.kind.experts:
            mixed_BTD, routing = self.experts(x_BTD, context)
            return x_BTD + mixed_BTD, routing
        return x_BTD + (self.mlp_in_chunks(x_BTD) if self.mlp_chunk_tokens else self.mlp(x_BTD))

    def attention(self, x_BTD: Array, context: Context) -> Array:
        model = self.model
        qkv = self.from_stream(rms_norm(x_BTD, self.attn_norm[...], model.norm_eps), "qkv", "qkv")
        tokens = qkv.shape[:2]
        keys = share(model.n_kv_heads * model.head_dim, self.tp.size)
        unit = math.gcd(keys, model.head_dim)  # a head, unless tp cuts one. XLA fuses more if it is split by heads
        qkv = qkv.reshape(*tokens, -1, unit)
        first_value = qkv.shape[2] - keys // unit
        q, k, v = jnp.split(qkv, [first_value - keys // unit, first_value], axis=2)
        q = q.reshape(*tokens, -1, model.head_dim)
        k = self.tp.whole_heads(k.reshape(*tokens, -1), model)
        v = self.tp.whole_heads(v.reshape(*tokens, -1), model)
        if model.qk_norm:
            q = rms_norm(q, self.q_norm[...], model.norm_eps)
            k = rms_norm(k, self.k_norm[...], model.norm_eps)
        if self.kind.rope:
            q = rotate(q, context)
            k = rotate(k, context)
        q = self.cast(q, "qkv")
        k = self.cast(k, "qkv")
        return self.into_stream(context.attend(q, k, v).reshape(*tokens, -1), "wo", "wo")

    def mlp(self, x_BTD: Array) -> Array:
        both_BTF = self.from_stream(rms_norm(x_BTD, self.mlp_norm[...], self.model.norm_eps), "gate_up", "mlp")
        gate_BTF, up_BTF = jnp.split(both_BTF, 2, axis=-1)
        return self.into_stream(jax.nn.silu(gate_BTF) * up_BTF, "down", "mlp")

    def experts(self, x_BTD: Array, context: Context) -> tuple[Array, Array]:
        model = self.model
        x_BTD = rms_norm(x_BTD, self.mlp_norm[...], model.norm_eps)
        logits_BTE = self.tp.gather(x_BTD @ self.router[...].T)
        choices_NC, weights_NC, routing = route(logits_BTE, model, context.is_real_BT)
        x_BTD = self.tp.gather(self.cast(x_BTD, "mlp"))
        mine = model.n_experts // self.mixture.ep
        gate_up, down = (w[...].reshape(mine, -1, w.shape[1]) for w in (self.experts_gate_up, self.experts_down))
        mixed_ND = self.mixture.mix(x_BTD.reshape(-1, model.d_model), choices_NC, weights_NC, gate_up, down)
        return self.tp.scatter(mixed_ND.reshape(x_BTD.shape)), routing

    def from_stream(self, x: Array, leaf: str, group: Group) -> Array:
        return self.project(self.tp.gather(self.cast(x, group)), leaf, group)

    def into_stream(self, x: Array, leaf: str, group: Group) -> Array:
        y = self.tp.scatter(self.project(x, leaf, group, terms=self.tp.size))
        return checkpoint_name(y, f"scattered {group}")

    def project(self, x: Array, leaf: str, group: Group, terms: int = 1) -> Array:
        """A Linear, with its bias and the adapters of its parts; or one of so many `terms` that add up to it."""
        y = self.linear(x, getattr(self, leaf), group)
        if hasattr(self, leaf + BIAS):
            y = self.cast(y + getattr(self, leaf + BIAS)[...] / terms, group)
        if leaf not in self.adapted:
            return y
        x = self.cast(x, group)
        outputs = list(jnp.split(y, list(accumulate(part.rows for part in self.adapted[leaf][:-1])), axis=-1))
        for index, part in enumerate(self.adapted[leaf]):
            if part.is_adapted:
                thin = self.into_adapter(x, part.a, is_cut=terms > 1) * self.model.lora.scale
                outputs[index] += thin @ getattr(self, part.b)[...].T
        return jnp.concatenate(outputs, axis=-1)

    def into_adapter(self, x: Array, leaf: str, is_cut: bool) -> Array:
        """`is_cut`: this rank has only its share of the input's width."""
        weight = getattr(self, leaf)[...]
        if self.dropout_keys_BT is None:
            return x @ weight.T
        first = self.tp.index * x.shape[-1] if is_cut else 0
        return linear_with_dropout(x, weight, self.dropout_keys_BT, leaf, first, self.model.lora.dropout)

    def mlp_in_chunks(self, x_BTD: Array) -> Array:
        keys = self.dropout_keys_BT
        if keys is not None:  # a position is gathered from all ranks of tp, so its keys are each rank's rows in turn
            keys = keys.reshape(len(keys), self.tp.size, -1).T.reshape(x_BTD.shape[1], -1)
        mlp = jax.checkpoint(lambda position: self.with_dropout(position[1]).mlp(position[0]))
        return jax.lax.map(mlp, (x_BTD.swapaxes(0, 1), keys), batch_size=self.mlp_chunk_tokens).swapaxes(0, 1)

    def with_dropout(self, keys_BT: Array | None) -> "Block":
        """A shallow copy, since a module may change only in the trace that made it."""
        twin = copy.copy(self)
        vars(twin)["dropout_keys_BT"] = keys_BT
        return twin


def block_class() -> type[Block]:
    return through_plugins("jax_block", Block)


def over_blocks(model: ModelConfig, stacked: Weights, x_BTD: Array, run_block: RunBlock) -> Array:
    """Blocks of one kind are a `scan`, which compiles only one."""
    kinds = layer_kinds(model)
    if len(set(kinds)) == 1:
        by_layer = (jnp.arange(model.n_layers), stacked)
        return jax.lax.scan(lambda x, layer: (run_block(kinds[0], *layer, x), None), x_BTD, by_layer)[0]
    for layer, kind in enumerate(kinds):
        x_BTD = run_block(kind, layer, of_layer(model, stacked, layer), x_BTD)
    return x_BTD


def of_layer(model: ModelConfig, stacked: Weights, layer: int) -> Weights:
    return {entry.slot: stacked[entry.slot][entry.stack_row] for entry in parameters(model) if entry.layer == layer}


class Llama(Layer):
    embed: nnx.Param
    final_norm: nnx.Param
    head: nnx.Param
    lora_embed_rows: nnx.Param
    lora_head_rows: nnx.Param

    def __init__(self, model: ModelConfig, precision: Precision, weights: Weights) -> None:
        """`layers.NAME` holds that parameter of every block, stacked."""
        super().__init__(model, precision, {name: w for name, w in weights.items() if "." not in name})
        self.layers = nnx.Param({name.removeprefix("layers."): w for name, w in weights.items() if "." in name})

    def __call__(self, tokens_BT: Array, run_block: Callable[[Weights, Array], Array]) -> tuple[Array, Array]:
        """The last hidden states and the head, which the loss multiplies a chunk at a time."""
        return self.by_kind(tokens_BT, lambda _kind, _layer, weights, x: run_block(weights, x))

    def by_kind(self, tokens_BT: Array, run_block: RunBlock) -> tuple[Array, Array]:
        x_BTD = over_blocks(self.model, self.layers.get_value(), self.before_blocks(tokens_BT), run_block)
        return self.after_blocks(x_BTD)

    def before_blocks(self, tokens_BT: Array) -> Array:
        x_BTD = self.tp.embed(tokens_BT, self.embed[...])
        if trained_tokens(self.model):
            x_BTD += embedded_changes(self.tp.own_tokens(tokens_BT), self.lora_embed_rows[...], self.model)
        return x_BTD

    def after_blocks(self, x_BTD: Array) -> tuple[Array, Array]:
        hidden_BTD = rms_norm(x_BTD, self.final_norm[...], self.model.norm_eps)
        head_VD = self.embed if self.model.tie_embeddings else self.head
        return self.tp.gather(self.cast(hidden_BTD, "head")), self.cast(head_VD[...], "head")

    def head_rows(self) -> HeadRows | None:
        """What `lora.tokens` adds to that head."""
        model = self.model
        if not trained_tokens(model):
            return None
        changes_RD = self.lora_embed_rows if model.tie_embeddings else self.lora_head_rows
        count = share(model.vocab_size, self.tp.size)
        return HeadRows.of(self.cast(changes_RD[...], "head"), model, self.tp.index * count, count)

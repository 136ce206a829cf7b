"""The model, as code for one device. jax_impl/model.py matches it block for block.

Suffixes give shapes: B rows, T this rank's tokens, D width, H heads, K head size, F feed-forward, V vocabulary.
What crosses ranks is inside `linear` and `attend`. layers.py compiles, recomputes and offloads the blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
from torch_impl.chunks import mlp_in_chunks
from torch_impl.experts import mixture
from torch_impl.fp8 import Rounded
from torch_impl.latent import latent_heads
from torch_impl.linear import Runtime, Weights
from torch_impl.lora import embedded_changes, hashable
from torch_impl.loss import Head
from torch_impl.pointwise import gated, rms_norm, scaled
from torch_impl.products import widen


class Context(NamedTuple):
    """Where this rank's tokens lie, and how they reach the others."""

    cos_TK: Tensor  # or with the rows in front, where each has positions of its own
    sin_TK: Tensor
    attend: Callable[..., Tensor]  # from q, k, v, the window, and any sinks
    dropout_keys_BT: Tensor | None = None  # this and the next only in training, for all the tokens of tp's ranks
    is_real_BT: Tensor | None = None  # False for padding
    recur: Any = None  # a `DeltaRule` along these tokens

    def in_layer(self, layer: int) -> "Context":
        keys_BT = self.dropout_keys_BT
        return self if keys_BT is None else self._replace(dropout_keys_BT=in_layer(hashable(keys_BT), layer))


def rotate(x_BTHK: Tensor, context: Context, pairs: slice = slice(None)) -> Tensor:
    """RoPE. Of a head's first 2P elements, `i` pairs with `i + P`, and each pair turns by its position's angle."""
    cos, sin = context.cos_TK[..., None, pairs], context.sin_TK[..., None, pairs]
    first, second, *rest = x_BTHK.to(cos.dtype).split(cos.shape[-1], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1)


class Block:
    """One pass through one layer. Each of the layer's parameters is an attribute. Plugins extend this class."""

    def __init__(self, kind: LayerKind, weights: Weights) -> None:
        self.kind = kind
        self.model = weights.runtime.model
        self._weights = weights
        self._routing: Tensor | None = None

    def __call__(self, x_BTD: Tensor, context: Context) -> Tensor:
        return self.forward(x_BTD, context)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        x_BTD = x_BTD + self._attention_branch(x_BTD, context)
        return x_BTD + self.feed_forward(x_BTD, context)

    def attention(self, x_BTD: Tensor, context: Context) -> Tensor:
        """The branch that mixes tokens."""
        if self.kind.recurrent:
            return self._delta_net(x_BTD, context)
        return self._latent_attention(x_BTD, context) if self.kind.latent else self._softmax_attention(x_BTD, context)

    def _softmax_attention(self, x_BTD: Tensor, context: Context) -> Tensor:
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
        out_BTHK = context.attend(q.to(v.dtype), k.to(v.dtype), v, self.kind.window, sinks_H)
        if model.attention_gate:
            out_BTHK = out_BTHK * torch.sigmoid(gate)
        return self.linear(out_BTHK.flatten(2), "wo")

    def _latent_attention(self, x_BTD: Tensor, context: Context) -> Tensor:
        model, tp = self.model, self._weights.tp
        turn = partial(rotate, context=context, pairs=pairs_for(model, self.kind.window)) if self.kind.rope else None
        q, k, v = latent_heads(self._weights, self.branch_input(x_BTD, "attn_norm"), turn)
        sinks_H = tp.own_heads(self.sinks, 0) if model.sinks else None
        out_BTHK = context.attend(q, k, v, self.kind.window, sinks_H)[..., : value_size(model)]
        return self.linear(out_BTHK.reshape(*v.shape[:2], -1), "wo")

    def _delta_net(self, x_BTD: Tensor, context: Context) -> Tensor:
        qkv, z_BTHV, log_decay, strength = self._delta_inputs(x_BTD)
        out_BTHV = context.recur(qkv, self._weights.values["delta_conv"], log_decay, strength)
        return self._delta_output(out_BTHV, z_BTHV)

    def _delta_inputs(self, x_BTD: Tensor) -> tuple[Tensor, ...]:
        model, tp = self.model, self._weights.tp
        projected = self.linear(self.branch_input(x_BTD, "attn_norm"), "delta_in")
        qkv, z_BTHV, b, a = unpacked(projected, DeltaHeads.of(model, tp.size), model.delta_packing, torch, torch.split)
        if torch.compiler.is_compiling():  # read back from its cache, a graph that returns views garbles their shapes
            qkv, z_BTHV = qkv.clone(), z_BTHV.clone()
        steps = F.softplus(a + tp.own_heads(self.delta_step_bias, 0), threshold=40)
        return qkv, z_BTHV, -torch.exp(tp.own_heads(self.delta_log_rate, 0)) * steps, torch.sigmoid(widen(b))

    def _delta_output(self, out_BTHV: Tensor, z_BTHV: Tensor) -> Tensor:
        gated_BTHV = rms_norm(out_BTHV, self.delta_norm, self.model.norm_eps) * F.silu(widen(z_BTHV))
        return self.linear(gated_BTHV.reshape(*z_BTHV.shape[:2], -1), "delta_out")

    def feed_forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        if self.kind.experts:
            return self.branch_output(self.experts(x_BTD, context), "mlp_post_norm")
        if self._weights.runtime.mlp_chunk_tokens:
            return mlp_in_chunks(lambda weights, x: type(self)(self.kind, weights)._mlp_branch(x), self._weights, x_BTD)
        return self._mlp_branch(x_BTD)

    def mlp(self, x_BTD: Tensor) -> Tensor:
        return self._gated_mlp(self.branch_input(x_BTD, "mlp_norm"), "gate_up", "down")

    def experts(self, x_BTD: Tensor, context: Context) -> Tensor:
        x_BTD = self.branch_input(x_BTD, "mlp_norm")
        mixed_BTD, self._routing = mixture(self._weights, x_BTD, context.is_real_BT)
        if self.model.shared_expert_hidden:
            mixed_BTD = mixed_BTD + self._shared_expert(x_BTD)
        return mixed_BTD

    def _shared_expert(self, x_BTD: Tensor) -> Tensor:
        y_BTD = self._gated_mlp(x_BTD, "shared_gate_up", "shared_down")
        return y_BTD * torch.sigmoid(self.linear(x_BTD, "shared_share")) if self.model.shared_expert_gate else y_BTD

    def _gated_mlp(self, x_BTD: Tensor, gate_up: str, down: str) -> Tensor:
        gate_BTF, up_BTF = self.linear(x_BTD, gate_up).chunk(2, dim=-1)
        return self.linear(gated(gate_BTF, up_BTF, self.model), down)

    def linear(self, x: Tensor, weight: str | Tensor, group: Group | None = None) -> Tensor:
        return self._weights.linear(x, weight, group)

    def _attention_branch(self, x_BTD: Tensor, context: Context) -> Tensor:
        return self.branch_output(self.attention(x_BTD, context), "attn_post_norm")

    def _mlp_branch(self, x_BTD: Tensor) -> Tensor:
        return self.branch_output(self.mlp(x_BTD), "mlp_post_norm")

    def branch_input(self, x_BTD: Tensor, gain: str) -> Tensor:
        return x_BTD if self.model.norms == "post" else rms_norm(x_BTD, getattr(self, gain), self.model.norm_eps)

    def branch_output(self, y_BTD: Tensor, gain: str) -> Tensor:
        """It stands outside `attention` and `mlp`, so that a plugin's own get it too."""
        if self.model.norms != "pre":
            y_BTD = rms_norm(y_BTD, getattr(self, gain), self.model.norm_eps)
        return scaled(y_BTD, self.model.residual_scale)

    def _head_norm(self, x_BTHK: Tensor, gain: Tensor) -> Tensor:
        """Across heads, the mean square is that of all ranks of tp."""
        model, tp = self.model, self._weights.tp
        if not model.qk_norm_across_heads:
            return rms_norm(x_BTHK, gain, model.norm_eps)
        x_BTHK = x_BTHK.to(gain.dtype)
        square_BT = tp.mean((x_BTHK * x_BTHK).mean((2, 3)))
        gain_HK = tp.own_heads(gain.reshape(-1, model.head_dim), 0)
        return x_BTHK * torch.rsqrt(square_BT + model.norm_eps)[..., None, None] * gain_HK

    def __getattr__(self, leaf: str) -> Tensor:
        if leaf == "_weights" or leaf not in self._weights.rows:
            raise AttributeError(f"this block has no parameter or attribute {leaf}")
        return self._weights.whole(leaf)


# From a layer's kind, weights and input, to its output, and how its experts were chosen if it has any.
RunBlock = Callable[[LayerKind, Weights, Tensor, Context], tuple[Tensor, Tensor | None]]


def run_block(
    block_class: type[Block], kind: LayerKind, weights: Weights, x_BTD: Tensor, context: Context
) -> tuple[Tensor, Tensor | None]:
    block = block_class(kind, weights.with_dropout(context.dropout_keys_BT))
    return block(x_BTD, context), block._routing


class Holder(nn.Module):
    """Holds the parameters of its rows of the table, without memory until they are sharded."""

    def __init__(self, runtime: Runtime, rows: Iterable[Parameter]) -> None:
        super().__init__()
        self.runtime = runtime
        self.rows = {row.leaf: row for row in rows}
        self.rounded: dict[str, Rounded] = {}  # those of its weights that the running step has rounded to FP8
        for leaf, row in self.rows.items():
            empty = torch.empty(row.shape, dtype=getattr(torch, runtime.precision.wide), device="meta")
            self._parameters[leaf] = nn.Parameter(empty, row.trains)

    def own_weights(self) -> Weights:
        return Weights(self.runtime, self.rows, dict(self._parameters), rounded=self.rounded)  # type: ignore[arg-type]


class Layer(Holder):
    def __init__(self, runtime: Runtime, rows: Iterable[Parameter], kind: LayerKind, run: RunBlock) -> None:
        super().__init__(runtime, rows)
        self._kind = kind
        self._run = run

    def forward(self, x_BTD: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        return self._run(self._kind, self.own_weights(), x_BTD, context)


class Transformer(Holder):
    """One pipeline stage of it, which without `parallel.pp` is all. `table` has that stage's rows."""

    def __init__(self, runtime: Runtime, stage: Stage, table: Sequence[Parameter], runs: Sequence[RunBlock]) -> None:
        super().__init__(runtime, (row for row in table if row.layer is None))
        self.stage, kinds = stage, layer_kinds(runtime.model)
        self.own_layers = {
            layer: Layer(runtime, (row for row in table if row.layer == layer), kinds[layer], runs[layer])
            for layer in stage.layers
        }
        self.layers = nn.ModuleDict({str(number): layer for number, layer in self.own_layers.items()})

    def forward(
        self, tokens_BT: Tensor, context: Context, arrived_BTD: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The last hidden states, or what goes to the next stage; and the `routing` of common/model/experts.py."""
        x_BTD = self.embed_tokens(tokens_BT) if arrived_BTD is None else arrived_BTD
        routings = []
        for number, layer in self.own_layers.items():
            x_BTD, routing = layer(x_BTD, context.in_layer(number))
            if routing is not None:
                routings.append(routing)
        return self.last_hidden(x_BTD) if self.stage.is_last else x_BTD, torch.stack(routings) if routings else None

    def embed_tokens(self, tokens_BT: Tensor) -> Tensor:
        weights = self.own_weights()
        x_BTD = weights.tp.embed(tokens_BT, weights.values["embed"])
        if (changes_RD := weights.values.get(TOKEN_ROWS["embed"])) is not None:
            x_BTD = x_BTD + embedded_changes(weights.tp.own_tokens(tokens_BT), changes_RD, self.runtime.model)
        return scaled(x_BTD, self.runtime.model.embedding_scale)

    def last_hidden(self, x_BTD: Tensor) -> Tensor:
        runtime = self.runtime
        hidden_BTD = rms_norm(x_BTD, self.own_weights().whole("final_norm"), runtime.model.norm_eps)
        return runtime.tp.gather(runtime.cast(scaled(hidden_BTD, 1 / runtime.model.logit_divisor), "head"))

    def output_head(self) -> Head:
        """The loss multiplies by it a chunk at a time."""
        return Head.of(self.own_weights())

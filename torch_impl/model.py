"""The Llama, as single-device code. jax_impl/model.py matches it block for block.

Suffixes give shapes: B rows, T this rank's tokens, D width, H heads, K head size, F feed-forward, V vocabulary.
Under `parallel.tp` the same code runs on slices of the matrices; parallel/tensor.py shows what crosses ranks.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.config.schema import Group, ModelConfig
from common.model.dropout import in_layer
from common.model.layers import PLAIN, LayerKind, layer_kinds
from common.model.lora import adapted_matrices, trained_tokens
from common.model.parameters import BIAS, Parameter, block_parameters, parameters
from common.model.precision import Precision
from common.model.slices import share
from common.plugins import through_plugins
from torch_impl import fp8, onednn
from torch_impl.attention.op import Route, attend
from torch_impl.experts import mix, route
from torch_impl.lora import HeadRows, embedded_changes, hashable, linear_with_dropout
from torch_impl.parallel.group import ALONE
from torch_impl.parallel.tensor import TensorParallel


class Context(NamedTuple):
    """Where this rank's tokens lie, and how they reach the others."""

    cos_TK: Tensor  # or with the rows in front, where each has positions of its own
    sin_TK: Tensor
    route: Route
    dropout_keys_BT: Tensor | None = None  # this and the next only in training, for all the tokens of tp's ranks
    is_real_BT: Tensor | None = None  # False for padding


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(gain.dtype), gain.shape, gain, eps)


def rotate(x_BTHK: Tensor, context: Context) -> Tensor:
    """RoPE. Element `i` of a head pairs with element `i + K/2`, and each pair turns by its position's angle."""
    cos, sin = context.cos_TK[..., None, :], context.sin_TK[..., None, :]
    first, second = x_BTHK.to(cos.dtype).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Layer(nn.Module):
    """Holds the parameters of its rows of the table, without memory until they are sharded."""

    tp = TensorParallel()  # `parallelize` replaces these two
    ep = ALONE

    def __init__(self, model: ModelConfig, precision: Precision, table: Iterable[Parameter]) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        for entry in table:
            empty = torch.empty(entry.shape, dtype=getattr(torch, precision.wide), device="meta")
            self.register_parameter(entry.leaf, nn.Parameter(empty, entry.trains))

    def cast(self, x: Tensor, group: Group) -> Tensor:
        return x.to(getattr(torch, self.precision.dtype(group)))

    def linear(self, x: Tensor, weight: Tensor, group: Group) -> Tensor:
        # The weight already has this type, unless FSDP holds it in a block of mixed types.
        weight = self.cast(weight, group)
        x = self.cast(x, group)
        if group in self.precision.fp8_groups:
            return fp8.linear(x, weight)
        return onednn.linear(x, weight) if onednn.serves(x) else F.linear(x, weight)


class Block(Layer):
    attn_norm: Tensor
    qkv: Tensor
    q_norm: Tensor
    k_norm: Tensor
    wo: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    router: Tensor
    experts_gate_up: Tensor
    experts_down: Tensor
    dropout_keys_BT: Tensor | None  # of this pass; a plugin's `mlp` is given no context that could bring them

    def __init__(
        self, model: ModelConfig, precision: Precision, mlp_chunk_tokens: int = 0, kind: LayerKind = PLAIN
    ) -> None:
        super().__init__(model, precision, block_parameters(model, kind))
        self.mlp_chunk_tokens = mlp_chunk_tokens
        self.kind = kind
        self.adapted = adapted_matrices(model)
        self.dropout_keys_BT = None

    def forward(self, x_BTD: Tensor, context: Context) -> Any:
        """With experts, it also returns how they were chosen."""
        x_BTD = x_BTD + self.attention(x_BTD, context)
        if self.kind.experts:
            mixed_BTD, routing = self.experts(x_BTD, context)
            return x_BTD + mixed_BTD, routing
        return x_BTD + (self.mlp_in_chunks(x_BTD) if self.mlp_chunk_tokens else self.mlp(x_BTD))

    def attention(self, x_BTD: Tensor, context: Context) -> Tensor:
        model = self.model
        qkv = self.from_stream(rms_norm(x_BTD, self.attn_norm, model.norm_eps), "qkv", "qkv")
        keys = share(model.n_kv_heads * model.head_dim, self.tp.size)
        q, k, v = qkv.split([qkv.shape[-1] - 2 * keys, keys, keys], dim=-1)
        q = q.unflatten(-1, (-1, model.head_dim))
        k = self.tp.whole_heads(k, model)
        v = self.tp.whole_heads(v, model)
        if model.qk_norm:
            q = rms_norm(q, self.q_norm, model.norm_eps)
            k = rms_norm(k, self.k_norm, model.norm_eps)
        if self.kind.rope:
            q = rotate(q, context)
            k = rotate(k, context)
        q = self.cast(q, "qkv")
        k = self.cast(k, "qkv")
        return self.into_stream(attend(q, k, v, context.route, self.kind.window).flatten(2), "wo", "wo")

    def mlp(self, x_BTD: Tensor) -> Tensor:
        both_BTF = self.from_stream(rms_norm(x_BTD, self.mlp_norm, self.model.norm_eps), "gate_up", "mlp")
        gate_BTF, up_BTF = both_BTF.chunk(2, dim=-1)
        return self.into_stream(F.silu(gate_BTF) * up_BTF, "down", "mlp")

    def experts(self, x_BTD: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        model = self.model
        x_BTD = rms_norm(x_BTD, self.mlp_norm, model.norm_eps)
        logits_BTE = self.tp.gather(F.linear(x_BTD, self.router))
        choices_NC, weights_NC, routing = route(logits_BTE, model, context.is_real_BT)
        x_BTD = self.tp.gather(self.cast(x_BTD, "mlp"))
        mine = (model.n_experts // self.ep.size, -1)
        gate_up, down = (self.cast(w, "mlp").unflatten(0, mine) for w in (self.experts_gate_up, self.experts_down))
        mixed_ND = mix(x_BTD.flatten(0, 1), choices_NC, weights_NC, gate_up, down, self.ep)
        return self.tp.scatter(mixed_ND.view_as(x_BTD)), routing

    def from_stream(self, x: Tensor, leaf: str, group: Group) -> Tensor:
        return self.tp.on_all_tokens(lambda x: self.project(x, leaf, group), self.cast(x, group))

    def into_stream(self, x: Tensor, leaf: str, group: Group) -> Tensor:
        return self.tp.scatter(self.project(x, leaf, group, terms=self.tp.size))

    def project(self, x: Tensor, leaf: str, group: Group, terms: int = 1) -> Tensor:
        """A Linear, with its bias and the adapters of its parts; or one of so many `terms` that add up to it."""
        y = self.linear(x, getattr(self, leaf), group)
        if hasattr(self, leaf + BIAS):
            y = self.cast(y + getattr(self, leaf + BIAS) / terms, group)
        if leaf not in self.adapted:
            return y
        x = self.cast(x, group)
        outputs = list(y.split([part.rows for part in self.adapted[leaf]], dim=-1))
        for index, part in enumerate(self.adapted[leaf]):
            if part.is_adapted:
                thin = self.into_adapter(x, part.a, is_cut=terms > 1) * self.model.lora.scale
                outputs[index] = outputs[index] + F.linear(thin, getattr(self, part.b))
        return torch.cat(outputs, dim=-1)

    def into_adapter(self, x: Tensor, leaf: str, is_cut: bool) -> Tensor:
        """`is_cut`: this rank has only its share of the input's width."""
        if self.dropout_keys_BT is None:
            return F.linear(x, getattr(self, leaf))
        first = self.tp.index * x.shape[-1] if is_cut else 0
        return linear_with_dropout(x, getattr(self, leaf), self.dropout_keys_BT, leaf, first, self.model.lora.dropout)

    def mlp_in_chunks(self, x_BTD: Tensor) -> Tensor:
        chunks = x_BTD.split(self.mlp_chunk_tokens, dim=1)
        if self.dropout_keys_BT is None:
            return torch.cat([checkpoint(self.mlp, chunk, use_reentrant=False) for chunk in chunks], dim=1)
        # A chunk is gathered from all ranks of tp, so its keys are those of each rank's chunk in turn.
        keys = self.dropout_keys_BT.unflatten(1, (self.tp.size, -1)).split(self.mlp_chunk_tokens, dim=2)
        pairs = zip(chunks, keys, strict=True)
        return torch.cat(
            [checkpoint(self._mlp_with_keys, x, k.flatten(1), use_reentrant=False) for x, k in pairs], dim=1
        )

    def _mlp_with_keys(self, x_BTD: Tensor, keys_BT: Tensor) -> Tensor:
        """On a shallow copy: what is recomputed may change no module, and the compiler cannot trace `copy.copy`."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.dropout_keys_BT = keys_BT
        return twin.mlp(x_BTD)


class Llama(Layer):
    embed: Tensor
    final_norm: Tensor
    head: Tensor
    lora_embed_rows: Tensor
    lora_head_rows: Tensor

    def __init__(self, model: ModelConfig, precision: Precision, mlp_chunk_tokens: int = 0) -> None:
        super().__init__(model, precision, (entry for entry in parameters(model) if entry.layer is None))
        block = through_plugins("torch_block", Block)
        self.layers = nn.ModuleList(block(model, precision, mlp_chunk_tokens, kind) for kind in layer_kinds(model))

    def forward(self, tokens_BT: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The last hidden states and the head, which the loss multiplies a chunk at a time."""
        x_BTD = self.tp.embed(tokens_BT, self.embed)
        if trained_tokens(self.model):
            x_BTD = x_BTD + embedded_changes(self.tp.own_tokens(tokens_BT), self.lora_embed_rows, self.model)
        self.routing: list[Tensor] = []  # of this pass, for each layer with experts
        keys_BT = context.dropout_keys_BT
        for layer, block in enumerate(cast(Iterable[Block], self.layers)):
            block.dropout_keys_BT = None if keys_BT is None else in_layer(hashable(keys_BT), layer)
            x_BTD = block(x_BTD, context)
            if isinstance(x_BTD, tuple):
                x_BTD, routing = x_BTD
                self.routing.append(routing)
        hidden_BTD = rms_norm(x_BTD, self.final_norm, self.model.norm_eps)
        head_VD = self.embed if self.model.tie_embeddings else self.head
        return self.tp.gather(self.cast(hidden_BTD, "head")), self.cast(head_VD, "head")

    def head_rows(self) -> HeadRows | None:
        """What `lora.tokens` adds to that head."""
        model = self.model
        if not trained_tokens(model):
            return None
        changes_RD = self.lora_embed_rows if model.tie_embeddings else self.lora_head_rows
        count = share(model.vocab_size, self.tp.size)
        return HeadRows.of(self.cast(changes_RD, "head"), model, self.tp.index * count, count)

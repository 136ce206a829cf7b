"""One rank's memory at the peak of a step, by part. experiments.memory holds these sums against real counts."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from common.config.schema import Config, ModelConfig
from common.context.layout import OF_EXPERTS, Layout, kv_heads_of_rank
from common.context.workspace import attention_workspace_bytes
from common.model.experts import expert_layers
from common.model.flops import loss_chunk_tokens, unrolls
from common.model.parameters import Parameter, head_trains
from common.model.precision import BYTES, Precision
from common.model.slices import first_slices


class Footprint(NamedTuple):
    """In bytes."""

    weights: float  # as the model computes with them
    gradients: float
    optimizer: float  # master weights and moments
    activations: float  # kept from the forward pass for the backward
    working: float  # the most that the loss, one block's backward pass or the reduction needs

    @property
    def total(self) -> float:
        return sum(self)


_BLOCKS_ON_THE_DEVICE = 3  # under offload: the one that runs, one on its way, and one of slack


def footprint(config: Config, layout: Layout, backend: str, device: str = "cuda") -> Footprint:
    whole = _without_offload(config, layout, backend, device)
    layers = config.model.n_layers
    if not config.speed.offload or device == "cpu":
        return whole
    return whole._replace(activations=whole.activations * min(layers, _BLOCKS_ON_THE_DEVICE) / layers)


def offloaded_bytes(config: Config, layout: Layout, backend: str) -> float:
    """In host memory, for each rank. Every micro-batch copies them there and back."""
    return _without_offload(config, layout, backend, "cuda").activations if config.speed.offload else 0


def _without_offload(config: Config, layout: Layout, backend: str, device: str) -> Footprint:
    precision = Precision.of(config.precision, device)
    weights, *for_training = (_state_in_torch if backend == "torch" else _state_in_jax)(config, layout, precision)
    state = (weights + _frozen(config, layout, precision), *for_training)
    compiled = device != "cpu" if config.speed.compile is None else config.speed.compile
    token = _Token.of(config, layout, precision)
    style = "jax" if backend == "jax" else "compiled" if compiled else "eager"
    speed = config.speed
    # tp splits the tokens of the residual stream, and the width of all else.
    tokens = config.train.micro_batch_size * layout.local_length // layout.tp
    into_chunks = token.from_wo if style == "jax" else token.stream
    whole_block = token.of_attention(style) + (into_chunks if speed.mlp_chunk_tokens else token.of_mlp(style))
    kept = {"none": whole_block, "selective": token.stream + token.attended, "full": token.stream}[speed.recompute]
    mlp_tokens = min(tokens, config.train.micro_batch_size * speed.mlp_chunk_tokens) or tokens
    if style == "jax":
        # XLA reserves one region for a block: about each of its tensors and their gradients. The head's gradient waits.
        in_block = 2 * (tokens * token.of_attention("compiled") + mlp_tokens * token.of_mlp("compiled"))
        in_block += BYTES[precision.wide] * _trained_head(config.model) / layout.tp
    else:
        in_mlp = mlp_tokens * (3 * token.hidden + (token.of_mlp(style) if speed.mlp_chunk_tokens else 0))
        in_attention = tokens * (token.attention_gradients(config, layout) - whole_block + token.of_attention(style))
        in_block = tokens * (whole_block - kept + 2 * token.stream) + max(in_mlp, in_attention)
    if layout.tp > 1:  # a branch's gathered input, its partial output, and their gradients
        in_block += 4 * tokens * layout.tp * token.into_mlp
    in_loss = _loss(config, precision, tokens * layout.tp, style, device)
    # gloo reduces a copy of each bucket, and all are in flight at the end of the backward pass.
    uses_gloo = (backend, device, config.parallel.sharding) == ("torch", "cpu", "zero1") and layout.shard_size > 1
    in_reduction = uses_gloo * BYTES[precision.reduce] * _size(_of_rank(config, layout))
    activations, working = tokens * config.model.n_layers * kept, max(in_block, in_loss, in_reduction)
    if style == "jax":
        working += _reserved_by_xla(config, layout, precision, device, activations)
        working += state[1] if device == "cpu" else 0  # measured: the peak is about one set of gradients higher
    return Footprint(state[0], state[1], state[2], activations, working)


def _reserved_by_xla(config: Config, layout: Layout, precision: Precision, device: str, activations: float) -> float:
    """What is taken beside the block or the loss that runs."""
    speed, total = config.speed, 0.0
    if unrolls(config, device) and speed.recompute == "none" and not (speed.mlp_chunk_tokens or speed.offload):
        # XLA puts off some of the weights' gradients and keeps their inputs, which FP8 halves. The share is fitted.
        total += activations / (6 if "mlp" in precision.fp8_groups else 3)
    if unrolls(config, device):  # each block's frozen weights are copied out of their stack
        total += _frozen(config, layout, precision)
    if device == "cuda" and precision.attention == "bfloat16" and speed.attention != "tiled":
        total += attention_workspace_bytes(config, layout)
    return total


def _of_rank(config: Config, layout: Layout, trains: bool = True) -> list[Parameter]:
    return [entry for entry in first_slices(config.model, layout.split) if entry.trains == trains]


def _sharded(entries: list[Parameter], layout: Layout) -> float:
    """The elements whose state one rank keeps."""
    of_experts = _size([entry for entry in entries if entry.experts]) if layout.ep > 1 else 0
    return (_size(entries) - of_experts) / layout.shard_size + of_experts / layout.size_of(OF_EXPERTS.shard)


def _largest_block(entries: list[Parameter]) -> list[Parameter]:
    by_layer = [list(block) for layer, block in groupby(entries, lambda entry: entry.layer) if layer is not None]
    return max(by_layer, key=_size, default=[])


def _size(entries: list[Parameter]) -> int:
    return sum(entry.size for entry in entries)


def _as_computed(entries: list[Parameter], precision: Precision) -> int:
    return sum(entry.size * BYTES[precision.dtype(entry.group)] for entry in entries)


def _frozen(config: Config, layout: Layout, precision: Precision) -> float:
    """In the type that they compute in, and nothing more. FSDP shards those of the blocks."""
    frozen = _of_rank(config, layout, trains=False)
    is_fsdp = config.parallel.sharding == "fsdp" and layout.shard_size > 1
    cut = [entry for entry in frozen if is_fsdp and entry.layer is not None and entry.cut_by_fsdp]
    running = 2 * _as_computed(_largest_block(cut), precision)
    return _as_computed(frozen, precision) - _as_computed(cut, precision) * (1 - 1 / layout.shard_size) + running


def _state_in_torch(config: Config, layout: Layout, precision: Precision) -> tuple[float, float, float]:
    table = _of_rank(config, layout)
    wide = BYTES[precision.wide]
    is_fsdp = config.parallel.sharding == "fsdp" and layout.shard_size > 1
    whole = [entry for entry in table if not (is_fsdp and entry.cut_by_fsdp)]
    narrow = [entry for entry in whole if precision.dtype(entry.group) != precision.wide]
    wire = BYTES[precision.reduce] if precision.reduce != precision.wide and layout.world > 1 else 0
    weights = _as_computed(whole, precision)
    gradients: float = (wide + wire) * _size(whole)
    optimizer = wide * (2 * _sharded(whole, layout) + _sharded(narrow, layout))
    if is_fsdp:
        # The running block and the next are whole, as are the embedding and the head.
        cut = [entry for entry in table if entry.cut_by_fsdp]
        block = _largest_block(cut)
        weights += wide * _size([entry for entry in cut if entry.layer is None]) + 2 * _as_computed(block, precision)
        gradients += wide * (_sharded(cut, layout) + _size(block))
        optimizer += 3 * wide * _sharded(cut, layout)
    return weights, gradients, optimizer


def _state_in_jax(config: Config, layout: Layout, precision: Precision) -> tuple[float, float, float]:
    table = _of_rank(config, layout)
    wide = BYTES[precision.wide]

    def is_cut(entry: Parameter) -> bool:
        return config.parallel.sharding == "fsdp" and entry.layer is not None and bool(entry.cut_by_fsdp)

    cut = [entry for entry in table if is_cut(entry)]
    whole = [entry for entry in table if not is_cut(entry)]
    copied = [entry for entry in whole if layout.shard_size > 1 or precision.dtype(entry.group) != precision.wide]
    # Under FSDP the running block and the next are whole, as are the gradients of the block that ran last.
    block = _largest_block(cut)
    weights = _as_computed(copied, precision) + 2 * _as_computed(block, precision)
    gradients = wide * (_size(whole) + _sharded(cut, layout) + _size(block))
    return weights, gradients, 3 * wide * _sharded(table, layout)


def _trained_head(model: ModelConfig) -> int:
    return model.vocab_size * model.d_model if head_trains(model) else 0


def _loss(config: Config, precision: Precision, tokens: int, style: str, device: str) -> float:
    model, wide, narrow = config.model, BYTES[precision.wide], BYTES[precision.dtype("head")]
    logits = min(tokens, loss_chunk_tokens(config, device)) * model.vocab_size / config.parallel.tp
    head = _trained_head(model) / config.parallel.tp
    in_jax = 3 * wide if device == "cpu" else 2 * narrow  # XLA fuses less for a CPU
    a_logit = {"compiled": 2 * narrow, "jax": in_jax, "eager": narrow + 3 * wide}[style]
    return (
        logits * a_logit
        + head * (wide + (narrow if narrow < wide else 0))
        + tokens * model.d_model * (wide + 2 * narrow)
    )


@dataclass(frozen=True)
class _Token:
    """The bytes of one token in each tensor of a block."""

    stream: float  # the residual stream
    into_qkv: float
    queries: float
    keys: float  # as the projection gives them; the values are the same
    sent_keys: float  # with the copies that an all-to-all needs
    attended: float  # attention's output and log-sum-exp
    from_wo: float
    into_mlp: float
    hidden: float  # each of the gate, the up projection and their product
    widening: float  # from attention's type to the residual stream's
    head_norms: bool
    exchanges_heads: bool
    dispatched: float = 0  # the copies that go to the experts; their results are as large

    @classmethod
    def of(cls, config: Config, layout: Layout, precision: Precision) -> "_Token":
        model, wide = config.model, BYTES[precision.wide]
        qkv, wo, mlp = (BYTES[precision.dtype(group)] for group in ("qkv", "wo", "mlp"))
        queries, keys = (heads * model.head_dim * qkv for heads in (model.n_heads, model.n_kv_heads))
        kv_heads = kv_heads_of_rank(model.n_kv_heads, layout.tp)
        with_experts = expert_layers(config) / model.n_layers  # the mean block stands for both kinds
        copies = with_experts * model.experts_per_token
        return cls(
            stream=model.d_model * wide,
            into_qkv=model.d_model * qkv,
            queries=queries,
            keys=keys,
            sent_keys=keys * layout.kv_repeats(kv_heads) * kv_heads * layout.tp / model.n_kv_heads,
            attended=queries + model.n_heads * wide,
            from_wo=model.d_model * wo,
            into_mlp=model.d_model * mlp,
            hidden=((1 - with_experts) * model.ffn_hidden + copies * model.expert_width) * mlp,
            widening=wide / qkv,
            head_norms=model.qk_norm,
            exchanges_heads=layout.all_to_all_size > 1,
            dispatched=copies * model.d_model * mlp * layout.tp,
        )

    def of_attention(self, style: str) -> float:
        """What the first half of a block keeps, the block's input included."""
        projected, rotated = self.queries + 2 * self.keys, self.queries + 2 * self.sent_keys
        exchanged = self.exchanges_heads * self.queries  # the output, once by heads and once by tokens
        if style == "jax":
            return self.stream + projected + self.exchanges_heads * rotated + self.attended + exchanged
        if style == "compiled":
            return self.stream + self.into_qkv + self.head_norms * projected + rotated + self.attended + exchanged
        in_head_norms = 2 * self.widening * (self.queries + self.keys) + self.keys if self.head_norms else 0
        return 2 * self.stream + self.into_qkv + in_head_norms + rotated + self.attended + exchanged

    def of_mlp(self, style: str) -> float:
        if style == "jax":
            return self.from_wo + 2 * self.hidden + 2 * self.dispatched
        if style == "compiled" and not self.dispatched:
            return self.from_wo + self.into_mlp + 3 * self.hidden
        return 2 * self.stream + self.into_mlp + 4 * self.hidden + 2 * self.dispatched

    def attention_gradients(self, config: Config, layout: Layout) -> float:
        pair = 2 * self.sent_keys
        direct = 2 * self.queries + pair
        if layout.ring_size == 1:
            return direct
        held = layout.ring_size if config.parallel.cp_mode == "allgather" else 2
        return direct + self.widening * self.queries + held * pair * (1 + self.widening)

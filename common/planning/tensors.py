"""The sizes from which both backends' memory is added up: of a block's tensors, and of sets of parameters."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from common.config.schema import Config, ModelConfig
from common.mesh.layout import OF_EXPERTS, Layout, kv_heads_of_rank
from common.mesh.pipeline import Stage
from common.model.layers import layers_by_part, recurrent_layers
from common.model.parameters import Parameter
from common.model.parts.attention import Attention
from common.model.parts.part import Part, Widths
from common.model.precision import BYTES, Precision
from common.model.slices import Split, first_slices
from common.model.table import head_trains
from common.plugins import Plugin, loaded_plugins, plugins_read_logits
from common.step.choices import loss_chunk_tokens


@dataclass(frozen=True)
class Tensors:
    """The bytes of each tensor of a block, for one rank's share of a micro-batch."""

    tokens: int  # tp splits the tokens of the residual stream, and the width of all else
    stream: float  # the residual stream
    into_qkv: float
    queries: float
    keys: float  # as the projection gives them; the values are the same
    sent_keys: float  # with the copies that an all-to-all needs
    gate: float  # of attention's output
    attended: float  # attention's output and log-sum-exp
    from_wo: float
    into_mlp: float
    hidden: float  # each of the gate, the up projection and their product
    dispatched: float  # the copies that go to the experts; their results are as large
    from_mlp: float  # only where a norm follows, whose backward pass needs it
    into_head: float
    widening: float  # from attention's type to the residual stream's
    chunked: float  # the share of the tokens that the MLP takes at a time
    logits: float  # the elements of a chunk of the loss
    trained_head: float  # elements

    @classmethod
    def of(cls, config: Config, layout: Layout, precision: Precision, device: str, stage: Stage) -> "Tensors":
        model, rows = config.model, config.train.micro_batch_size
        tokens = rows * layout.local_length // layout.tp
        wide = tokens * BYTES[precision.wide]
        qkv, wo, mlp, head = (tokens * BYTES[precision.dtype(group)] for group in ("qkv", "wo", "mlp", "head"))
        widths = _of_mean_block(model, tuple(loaded_plugins()))
        queries, keys = widths.queries * qkv, widths.keys * qkv
        kv_heads = kv_heads_of_rank(model.n_kv_heads, layout.tp)
        # A plugin's loss gets all columns from the ranks of tp, in a wider type, and they are copied to be joined.
        columns = 3 * model.vocab_size if layout.tp > 1 and plugins_read_logits() else model.vocab_size / layout.tp
        return cls(
            tokens=tokens,
            stream=model.d_model * wide,
            into_qkv=model.d_model * qkv,
            queries=queries,
            keys=keys,
            sent_keys=keys * layout.kv_repeats(kv_heads) * kv_heads * layout.tp / model.n_kv_heads,
            gate=model.attention_gate * queries,
            attended=queries + widths.log_sum_exp * wide,
            from_wo=model.d_model * wo,
            into_mlp=model.d_model * mlp,
            hidden=widths.hidden * mlp,
            dispatched=widths.dispatched * mlp * layout.tp,
            from_mlp=model.d_model * mlp if model.norms != "pre" else 0,
            into_head=model.d_model * head,
            widening=BYTES[precision.wide] / BYTES[precision.dtype("qkv")],
            chunked=min(1, rows * config.speed.mlp_chunk_tokens / max(1, tokens)) or 1,
            logits=min(tokens * layout.tp, loss_chunk_tokens(config, device)) * columns,
            trained_head=stage.is_last * head_trains(model) * model.vocab_size * model.d_model / layout.tp,
        )

    @property
    def projected(self) -> float:
        return self.queries + self.gate + 2 * self.keys

    @property
    def rotated(self) -> float:
        """The queries, keys and values as the kernel gets them."""
        return self.queries + 2 * self.sent_keys

    def kept(self, recompute: str, whole_block: float) -> float:
        """What a block holds on to until the backward pass."""
        return {"none": whole_block, "selective": self.stream + self.attended, "full": self.stream}[recompute]


class Teaching(NamedTuple):
    """The bytes that a teacher takes in its student's step, beside its weights."""

    forward: float = 0  # its own pass, while the student has no activations yet
    hidden: float = 0  # its last hidden states, from then until the loss
    logits: float = 0  # a chunk of them
    throughout: float = 0


NO_TEACHER = Teaching()


@lru_cache(maxsize=8)  # the planner asks thousands of times
def _of_mean_block(model: ModelConfig, _plugins: tuple[Plugin, ...]) -> Widths:
    """It stands for every kind. Attention's widths are the mean of the layers that have it."""
    by_part = [
        [layers * width / _alike(model, part) for width in part.widths(model)]
        for part, layers in layers_by_part(model).items()
    ]
    return Widths(*map(sum, zip(*by_part, strict=True)))


def _alike(model: ModelConfig, part: Part) -> int:
    return model.n_layers - (recurrent_layers(model) if isinstance(part, Attention) else 0)


def of_rank(config: Config, layout: Layout, stage: Stage, trains: bool = True) -> list[Parameter]:
    return list(_of_stage(config.model, layout.split, stage, trains, tuple(loaded_plugins())))


@lru_cache(maxsize=1024)
def _of_stage(
    model: ModelConfig, split: Split, stage: Stage, trains: bool, _plugins: tuple[Plugin, ...]
) -> list[Parameter]:
    return [entry for entry in first_slices(model, split) if entry.trains == trains and stage.holds(entry)]


def in_flight(config: Config, layout: Layout, stage: Stage) -> int:
    """The most micro-batches that a stage has between their two passes."""
    return max(1, min(stage.count - stage.index, layout.micro_batches(config.train)))


def cut_by_fsdp(entries: list[Parameter], config: Config) -> tuple[list[Parameter], list[Parameter]]:
    """Those that FSDP cuts, and those that stay whole."""
    is_fsdp = config.parallel.sharding == "fsdp"
    cut = [entry for entry in entries if is_fsdp and entry.cut_by_fsdp]
    return cut, [entry for entry in entries if not (is_fsdp and entry.cut_by_fsdp)]


def sharded(entries: list[Parameter], layout: Layout) -> float:
    """The elements whose state one rank keeps."""
    of_experts = elements([entry for entry in entries if entry.experts]) if layout.ep > 1 else 0
    return (elements(entries) - of_experts) / layout.shard_size + of_experts / layout.size_of(OF_EXPERTS.shard)


def largest_block(entries: list[Parameter]) -> list[Parameter]:
    by_layer = [list(block) for layer, block in groupby(entries, lambda entry: entry.layer) if layer is not None]
    return max(by_layer, key=elements, default=[])


def elements(entries: list[Parameter]) -> int:
    return sum(entry.size for entry in entries)


def as_computed(entries: list[Parameter], precision: Precision) -> int:
    return sum(entry.size * BYTES[precision.dtype(entry.group)] for entry in entries)


def frozen_bytes(config: Config, layout: Layout, precision: Precision, stage: Stage) -> float:
    """In the type that they compute in, and nothing more."""
    cut, whole = cut_by_fsdp(of_rank(config, layout, stage, trains=False), config)
    return as_computed(whole, precision) + as_computed(cut, precision) / layout.shard_size

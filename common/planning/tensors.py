"""What both backends' memory is added up from: the sizes of a block's tensors, and of a rank's weights."""

from dataclasses import dataclass
from typing import NamedTuple

from common.config.schema import Config, ModelConfig
from common.mesh.layout import Layout, kv_heads_of_rank
from common.mesh.pipeline import Stage
from common.model.cache import cached_by_plugins
from common.model.layers import layers_by_part, recurrent_layers
from common.model.parts.attention import Attention
from common.model.parts.part import Widths
from common.model.precision import BYTES, Precision
from common.model.table import head_trains
from common.planning.recurrence import Recurrence
from common.planning.weights import weights_of
from common.plugins import plugins_read_logits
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
        widths = _of_mean_block(model)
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


class RankMemory:
    """A backend's subclass gives `state`, `in_a_step`, `as_teacher`, and the bytes that a block has `kept`."""

    def __init__(self, config: Config, layout: Layout, stage: Stage, device: str) -> None:
        self._config, self._layout, self._stage, self._device = config, layout, stage, device
        self._precision = precision = Precision.of(config.precision, device)
        self._wide = BYTES[precision.wide]
        self._logit_bytes = BYTES[precision.dtype("head")]
        self._on_gpu = device == "cuda"
        self._offloads_state = self._on_gpu and config.speed.offload_optimizer
        self._in_flight = in_flight(config, layout, stage)
        self._tensors = Tensors.of(config, layout, precision, device, stage)
        self._recurrence = Recurrence.of(config, layout, precision, device)
        weights = weights_of(config, layout, stage, device)
        self._trained, self._frozen = weights.trained, weights.frozen


@cached_by_plugins
def _of_mean_block(model: ModelConfig) -> Widths:
    """It stands for every kind. Attention's widths are the mean of the layers that have it."""
    by_part = []
    for part, layers in layers_by_part(model).items():
        alike = model.n_layers - (recurrent_layers(model) if isinstance(part, Attention) else 0)
        by_part.append([layers * width / alike for width in part.widths(model)])
    return Widths(*map(sum, zip(*by_part, strict=True)))


def in_flight(config: Config, layout: Layout, stage: Stage) -> int:
    """The most micro-batches that a stage has between their two passes."""
    return max(1, min(stage.count - stage.index, layout.micro_batches(config.train)))

"""The dense gated feed-forward layer."""

from dataclasses import dataclass

from common.config.schema import ModelConfig
from common.model.parameters import Parameter
from common.model.parts.part import Part, Widths, between_norms, from_stream, into_stream

CLAMPED_SLOPE = 1.702  # x sigmoid(1.702 x) is nearly GELU


@dataclass(frozen=True)
class Mlp(Part):
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        gate_up = from_stream(model, "gate_up", "mlp", gate=model.ffn_hidden, up=model.ffn_hidden)
        return between_norms(model, "mlp", gate_up + into_stream(model, "down", "mlp", "down", model.ffn_hidden))

    def widths(self, model: ModelConfig) -> Widths:
        return Widths(hidden=model.ffn_hidden)

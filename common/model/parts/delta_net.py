"""Gated DeltaNet (Yang et al. 2024): linear attention with a state of fixed size. delta_rule.py has its recurrence."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from common.config.schema import ModelConfig
from common.model.parameters import Parameter, gain
from common.model.parts.part import Part, Widths, between_norms, from_stream, into_stream
from common.wording import count_of

CHUNK = 64  # tokens that the recurrence takes at once


class DeltaHeads(NamedTuple):
    """Each key head serves as many value heads, and each of those has a state of [key_dim, value_dim]."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, model: ModelConfig, tp: int = 1) -> "DeltaHeads":
        """One rank's."""
        key_heads = model.delta_key_heads or model.n_heads
        value_heads = model.delta_value_heads or key_heads
        key_dim = model.delta_key_dim or model.head_dim
        return cls(key_heads // tp, value_heads // tp, key_dim, model.delta_value_dim or key_dim)

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The widths of q, k and v."""
        return self.keys, self.keys, self.values

    def state_width(self, cp: int) -> int:
        """Across ranks, more columns carry the dependence on the state that enters."""
        return self.value_dim + (self.key_dim if cp > 1 else 0)

    def chunked_flops(self, cp: int) -> int:
        """A token's in one forward pass: the scores, the solve, and the products with the state and within a chunk."""
        width = self.state_width(cp)
        a_head = CHUNK**2 + 2 * CHUNK * self.key_dim + 6 * self.key_dim * width + 4 * CHUNK * width
        return 4 * CHUNK * self.keys + self.value_heads * a_head


@dataclass(frozen=True)
class DeltaNet(Part):
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """One Linear gives q, k and v; the output's gate z; the write's strength b; and the decay's a."""
        heads = DeltaHeads.of(model)
        convolved, count = sum(heads.convolved), heads.value_heads
        plain = replace(model, biases=())
        if model.delta_packing == "by_head":
            (projections,) = from_stream(plain, "delta_in", "qkv", in_qkvz=convolved + heads.values, in_ba=2 * count)
        else:
            (weight,) = from_stream(
                plain, "delta_in", "qkv", in_qkv=convolved, in_z=heads.values, in_b=count, in_a=count
            )
            parts = (*heads.convolved, *weight.parts[1:])
            projections = replace(weight, parts=parts, projections=("in_qkv", "in_qkv", *weight.projections))
        filters = Parameter("delta_conv", (convolved, model.delta_conv), init="uniform", cut_by_fsdp=False)
        rows = [
            projections,
            replace(filters, parts=heads.convolved, tp_axis=0),
            Parameter("delta_log_rate", (count,), init="log_rates"),
            Parameter("delta_step_bias", (count,), init="steps"),
            gain("delta_norm", heads.value_dim),
            *into_stream(plain, "delta_out", "wo", "out", heads.values),
        ]
        return between_norms(model, "attn", rows)

    def widths(self, model: ModelConfig) -> Widths:
        """It has none of those tensors. common/planning/recurrence.py counts its own."""
        return Widths()

    def flops_per_token(self, model: ModelConfig, lengths: np.ndarray) -> float:
        """The convolution, and the recurrence as it is defined: it reads its state twice and writes it once.

        The chunked form does more, as an attention kernel does beyond the causal half, and that does not count.
        """
        heads = DeltaHeads.of(model)
        return 6.0 * (3 * heads.values * heads.key_dim + sum(heads.convolved) * model.delta_conv)

    def describe(self, model: ModelConfig) -> str:
        heads = DeltaHeads.of(model)
        return f"Gated DeltaNet with {count_of(heads.value_heads, 'state')} of {heads.key_dim} x {heads.value_dim}"

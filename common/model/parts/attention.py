"""Causal attention with grouped queries, over the whole document or a sliding window."""

from dataclasses import dataclass

import numpy as np

from common.config.schema import ModelConfig
from common.model.parameters import Parameter, gain
from common.model.parts.part import Part, Widths, between_norms, from_stream, into_stream


@dataclass(frozen=True)
class Attention(Part):
    window: int = 0  # the keys that a query sees, its own included; 0: all

    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """With a gate, each head's queries are followed by its gate."""
        queries = model.n_heads * model.head_dim
        keys = model.n_kv_heads * model.head_dim
        rows = from_stream(model, "qkv", "qkv", q=2 * queries if model.attention_gate else queries, k=keys, v=keys)
        if model.qk_norm:
            sizes = (queries, keys) if model.qk_norm_across_heads else (model.head_dim, model.head_dim)
            rows += map(gain, ("q_norm", "k_norm"), sizes)
        if model.sinks:
            rows.append(Parameter("sinks", (model.n_heads,), init="zeros"))
        return between_norms(model, "attn", rows + into_stream(model, "wo", "wo", "o", queries))

    def widths(self, model: ModelConfig) -> Widths:
        return Widths(model.n_heads * model.head_dim, model.n_kv_heads * model.head_dim, log_sum_exp=model.n_heads)

    def flops_per_token(self, model: ModelConfig, lengths: np.ndarray) -> float:
        """Causal attention counts as half of the square. A window takes a smaller half square out of that."""
        unseen = (lengths - self.window).clip(min=0) if self.window else 0
        twice_the_keys = np.sum(lengths**2 - unseen**2) / lengths.sum()
        return 6.0 * model.n_heads * model.head_dim * float(twice_the_keys)

    def describe(self, model: ModelConfig) -> str | None:
        return f"a window of {self.window:,}" if self.window else None

"""Latent attention (DeepSeek-V2): queries, keys and values come through narrow bottlenecks, each with a norm.

Only a head's last `rope_dim` elements are rotated, and all heads share those of the key. Keys and values are widened
before attention, so the ring and the kernels see plain heads. Its `widths` are thus those of plain attention, with a
key for every head and values padded to the keys' size.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from common.config.schema import ModelConfig, RopeConfig
from common.model.parameters import Parameter, gain, matrix
from common.model.parts.attention import Attention
from common.model.parts.part import between_norms, from_stream, into_stream

LATENT_EPSILON = 1e-6  # of the bottlenecks' norms, whatever `norm_eps` is


@dataclass(frozen=True)
class LatentAttention(Attention):
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """tp leaves the narrow Linear whole, and each rank takes its own tokens through it."""
        heads, values = model.n_heads, value_size(model)
        narrow = {"q_a": model.q_latent} if model.q_latent else {}
        (down,) = from_stream(model, "latent_in", "qkv", **narrow, kv_a=model.kv_latent + model.rope_dim)
        rows = [replace(down, tp_axis=None)]
        if model.q_latent:
            rows += [gain("q_latent_norm", model.q_latent), _widening("q_b", heads * model.head_dim, model.q_latent)]
        else:
            rows += from_stream(model, "queries", "qkv", q=heads * model.head_dim)
        by_head = model.head_dim - model.rope_dim + values
        rows += [gain("kv_latent_norm", model.kv_latent), _widening("kv_b", heads * by_head, model.kv_latent)]
        if model.sinks:
            rows.append(Parameter("sinks", (heads,), init="zeros"))
        return between_norms(model, "attn", rows + into_stream(model, "wo", "wo", "o", heads * values))

    def flops_per_token(self, model: ModelConfig, lengths: np.ndarray) -> float:
        """The kernels take the values padded to the keys' size, which does not count."""
        return super().flops_per_token(model, lengths) * (model.head_dim + value_size(model)) / (2 * model.head_dim)

    def describe(self, model: ModelConfig) -> str:
        return " with ".join(filter(None, [f"latent attention of rank {model.kv_latent}", super().describe(model)]))


def _widening(name: str, rows: int, columns: int) -> Parameter:
    return replace(matrix(name, rows, columns, "qkv"), projections=(name,))


def value_size(model: ModelConfig) -> int:
    return model.value_dim or model.head_dim


def stretch_gain(rope: RopeConfig) -> float:
    """A stretch sharpens all of a score here, since RoPE's own magnitude reaches only the rotated part of a head."""
    return (1 + 0.1 * rope.mscale_all_dim * math.log(rope.factor)) ** 2 if rope.scaling == "yarn" else 1.0

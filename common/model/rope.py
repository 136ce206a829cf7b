"""Rotary position tables, in float64: in fp32 the angle at position 1M is off by up to 0.03."""

import math

import numpy as np

from common.config.schema import ModelConfig, RopeConfig
from common.plugins import array_through_plugins


def yarn_ramp(rope: RopeConfig, head_dim: int) -> tuple[float, float]:
    """The pairs at which YaRN starts, and finishes, slowing the rotation."""
    assert rope.original_context is not None
    context = rope.original_context

    def pair_turning(turns: float) -> float:
        return head_dim / 2 * math.log(context / (2 * math.pi * turns), rope.theta)

    low = pair_turning(rope.beta_fast)
    high = pair_turning(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, head_dim - 1)


def magnitude(rope: RopeConfig) -> float:
    """YaRN lengthens queries and keys, since a longer context flattens the softmax."""
    if rope.scaling != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(rope.factor)
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth


def frequencies(rope: RopeConfig, head_dim: int) -> np.ndarray:
    """Radians a position, for each pair. Every scaling blends the plain rate with that rate over `factor`."""
    pairs = np.arange(head_dim // 2)
    plain = rope.theta ** (-2.0 * pairs / head_dim)
    if rope.scaling == "yarn":
        low, high = yarn_ramp(rope, head_dim)
        slowed = (pairs - low) / ((high - low) or 1e-3)
    elif rope.scaling == "llama3":
        assert rope.original_context is not None
        turns = rope.original_context * plain / (2 * math.pi)
        slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        slowed = np.full(len(pairs), float(rope.scaling == "linear"))
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed + slowed / rope.factor)


def rope_tables(rope: RopeConfig, model: ModelConfig, positions: np.ndarray) -> np.ndarray:
    """Cosines over sines, [2, positions, pairs]. Where windowed layers have a RoPE of their own, its pairs follow."""
    tables = [_table(rope, model, positions, windowed=False)]
    if model.window_rope_theta:
        tables.append(_table(RopeConfig(model.window_rope_theta), model, positions, windowed=True))
    return np.concatenate(tables, axis=-1)


def _table(rope: RopeConfig, model: ModelConfig, positions: np.ndarray, windowed: bool) -> np.ndarray:
    flat = positions.flatten()
    angles = np.multiply.outer(flat.astype(np.float64), frequencies(rope, rotated_size(model)))
    angles = array_through_plugins("rope_angles", angles, flat, model, windowed, apply=model.takes_plugins)
    return magnitude(rope) * np.stack([np.cos(angles), np.sin(angles)]).reshape(2, *positions.shape, -1)


def rotated_size(model: ModelConfig) -> int:
    return model.rope_dim or model.head_dim


def pairs_for(model: ModelConfig, window: int) -> slice:
    """Those of `rope_tables` that turn a layer with this window."""
    count = rotated_size(model) // 2
    return slice(count, None) if window and model.window_rope_theta else slice(count)

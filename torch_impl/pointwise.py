"""What a block does to each token alone, beside its Linears. jax_impl/pointwise.py matches it."""

import torch.nn.functional as F
from torch import Tensor

from common.config.schema import ModelConfig
from common.model.parts.mlp import CLAMPED_SLOPE
from torch_impl.products import widen


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(gain.dtype), gain.shape, gain, eps)


def gated(gate: Tensor, up: Tensor, model: ModelConfig) -> Tensor:
    """`model.activation`."""
    if model.activation == "clamped":
        gate = gate.clamp(max=model.clamp_limit)
        return gate * (CLAMPED_SLOPE * gate).sigmoid() * (up.clamp(-model.clamp_limit, model.clamp_limit) + 1)
    return (F.gelu(gate, approximate="tanh") if model.activation == "geglu" else F.silu(gate)) * up


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else widen(x) * factor

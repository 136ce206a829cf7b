"""The heads of latent attention. common/model/parts/latent.py explains it; jax_impl/latent.py matches it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from common.model.parts.latent import LATENT_EPSILON, stretch_gain
from torch_impl.linear import Weights
from torch_impl.pointwise import rms_norm, scaled


def latent_heads(weights: Weights, x_BTD: Tensor, turn: Callable[[Tensor], Tensor] | None) -> tuple[Tensor, ...]:
    """q, k and v, each [B, T, H, K], with zeros after the values. `turn` is RoPE."""
    model, tp = weights.runtime.model, weights.tp
    unturned = model.head_dim - model.rope_dim

    def widened(latent: Tensor, gain: str, leaf: str) -> Tensor:
        return weights.linear(rms_norm(latent, weights.whole(gain), LATENT_EPSILON), leaf)

    def turned(x: Tensor) -> Tensor:
        """Here neighbours make a pair."""
        return turn(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)) if turn else x

    narrow = weights.linear(x_BTD, "latent_in")
    q_latent, kv_latent, k_shared = narrow.split([model.q_latent, model.kv_latent, model.rope_dim], dim=-1)
    q = widened(q_latent, "q_latent_norm", "q_b") if model.q_latent else weights.linear(x_BTD, "queries")
    q, kv = (
        x.reshape(*x.shape[:2], model.n_heads // tp.size, -1) for x in (q, widened(kv_latent, "kv_latent_norm", "kv_b"))
    )
    q = torch.cat([q[..., :unturned], turned(q[..., unturned:])], dim=-1)
    q = scaled(q, model.query_scale * stretch_gain(weights.runtime.rope)).to(kv.dtype)
    k_shared = turned(tp.all_tokens(k_shared)[:, :, None]).to(kv.dtype)
    k = torch.cat([kv[..., :unturned], torch.broadcast_to(k_shared, (*kv.shape[:3], model.rope_dim))], dim=-1)
    v = kv[..., unturned:]
    return q, k, F.pad(v, (0, model.head_dim - v.shape[3]))

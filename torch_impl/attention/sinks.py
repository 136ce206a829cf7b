"""Attention sinks: each head has one more score in its softmax, whose value is zero. jax_impl has its twin.

A sink is one more block, with an output of 0 and the sink as its log-sum-exp, so it needs no kernel. It is merged once,
after the last block of keys. Every block's backward pass is given the merged results, and so is right as it is.
"""

import torch
from torch import Tensor


def with_sinks(out_BTHK: Tensor, lse_BHT: Tensor, sinks_H: Tensor | None) -> tuple[Tensor, Tensor]:
    """Changes `out_BTHK` in place."""
    if sinks_H is None:
        return out_BTHK, lse_BHT
    share_BHT = torch.sigmoid(lse_BHT - sinks_H[:, None])
    return out_BTHK.mul_(share_BHT.mT[..., None]), torch.logaddexp(lse_BHT, sinks_H[:, None])


def sink_gradients(sinks_H: Tensor, out_BTHK: Tensor, lse_BHT: Tensor, dout_BTHK: Tensor) -> Tensor:
    """From the merged results. Whatever weight a sink gains, the output loses in proportion."""
    along_out_BTH = (out_BTHK * dout_BTHK).sum(dim=-1, dtype=lse_BHT.dtype)
    return -((sinks_H[:, None] - lse_BHT).exp() * along_out_BTH.mT).sum(dim=(0, 2))

"""A grouped matmul: each run of rows meets its own expert's matrix. jax_impl/grouped.py does the same job.

M is rows, E experts, I inputs and O outputs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.config.schema import Group
from common.model.experts import ADAPTER_ALIGNMENT
from torch_impl.linear import Runtime, Weights

_STRIDE_BYTES = 16  # the grouped kernel's rows must be aligned to this


def grouped_linear(weights: Weights, rows_MI: Tensor, leaf: str, ends_E: Tensor) -> Tensor:
    """The rows up to each end meet that expert's matrix, with its bias and its adapter."""
    runtime, row = weights.runtime, weights.rows[leaf]
    ends_branch = row.tp_axis == 1

    def by_expert(values: Tensor) -> Tensor:
        return runtime.cast(values, row.group).unflatten(0, (len(ends_E), -1))

    y_MO = _product(runtime, rows_MI, by_expert(weights.values[leaf]), ends_E, row.group)
    if row.bias:
        bias_EO = by_expert(weights.values[row.bias])
        bias_EO = weights.tp.among_zeros(bias_EO, y_MO.shape[1]) if ends_branch else bias_EO
        y_MO.addmm_(_membership(ends_E, len(y_MO)).to(y_MO.dtype), bias_EO)
    for a, b in filter(None, row.adapters):  # the one on the side of the stream is whole, as the stream is
        a_ERI = by_expert(weights.values[a] if ends_branch else weights.whole(a))
        b_EOR = by_expert(weights.whole(b) if ends_branch else weights.values[b])
        spare = -a_ERI.shape[1] % ADAPTER_ALIGNMENT
        thin_MR = _product(runtime, rows_MI, F.pad(a_ERI, (0, 0, 0, spare)), ends_E) * runtime.model.lora.scale
        y_MO = y_MO + _product(runtime, thin_MR, F.pad(b_EOR, (0, spare)), ends_E)
    return y_MO


def _membership(ends_E: Tensor, rows: int) -> Tensor:
    """[M, E]. A product with it picks each row's bias, and its gradient needs no atomics, as a gather's would."""
    places_M1 = torch.arange(rows, device=ends_E.device)[:, None]
    return (places_M1 < ends_E).diff(prepend=places_M1 < 0)


def _product(
    runtime: Runtime, rows_MI: Tensor, weights_EOI: Tensor, ends_E: Tensor, group: Group | None = None
) -> Tensor:
    """What the grouped kernel cannot take goes expert by expert, for which the host must wait to read the ends.

    FP8 is among that, since torch's grouped FP8 kernel takes no e5m2.
    """
    is_aligned = all(size * rows_MI.itemsize % _STRIDE_BYTES == 0 for size in weights_EOI.shape[1:])
    if len(rows_MI) and is_aligned and rows_MI.dtype != torch.float64 and group not in runtime.precision.fp8_groups:
        return _Grouped.apply(rows_MI, weights_EOI, ends_E)
    by_expert = zip(rows_MI.tensor_split(group_ends(ends_E, len(rows_MI))), weights_EOI.unbind(), strict=True)
    return torch.cat(
        [runtime.product(rows, one, group) if len(rows) and group else rows @ one.T for rows, one in by_expert]
    )


def group_ends(ends_E: Tensor, rows: int) -> list[int]:
    """On the host, without the last."""
    return ends_E[:-1].tolist() if rows else [0] * (len(ends_E) - 1)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows_MI: Tensor, weights_EOI: Tensor, ends_E: Tensor) -> Tensor:
        ctx.save_for_backward(rows_MI, weights_EOI, ends_E)
        return torch._grouped_mm(rows_MI, weights_EOI.mT, ends_E.int())

    @staticmethod
    def backward(ctx: Any, dy_MO: Tensor) -> tuple[Tensor | None, ...]:
        rows_MI, weights_EOI, ends_E = ctx.saved_tensors
        dy_MO = dy_MO.contiguous()
        dweights_EOI = None
        if ctx.needs_input_grad[1]:  # some GPU kernels leave an empty group's gradient unwritten
            is_empty_E = ends_E.diff(prepend=ends_E.new_zeros(1)) == 0
            dweights_EOI = torch._grouped_mm(dy_MO.T, rows_MI, ends_E.int()).masked_fill_(is_empty_E[:, None, None], 0)
        return torch._grouped_mm(dy_MO, weights_EOI, ends_E.int()), dweights_EOI, None

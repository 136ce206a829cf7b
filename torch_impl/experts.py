"""A mixture of experts that drops no token. jax_impl/experts.py does the same job, with shapes that never change.

    route      each token chooses C of the E experts, with a weight for each
    sort       its C copies are put in the order of their experts
    dispatch   under parallel.ep, an all-to-all takes them to the ranks that hold those experts
    compute    two grouped matmuls, in which each run of rows meets its own expert's matrix
    combine    the results go back the same way, and each token takes its weighted sum

Every rank makes every exchange and keeps every weight in the graph, also if no token comes to it. A rank that left
either out would skip a collective, and the others would wait for ever. N is tokens, and M the rows to compute.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.config.schema import ModelConfig
from torch_impl.parallel.group import Group

_STRIDE_BYTES = 16  # the grouped kernel's rows must be aligned to this


def route(logits_BTE: Tensor, model: ModelConfig, is_real_BT: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The choices and their weights, [N, C], and this layer's `routing` as common/model/experts.py has it."""
    probabilities_BTE = logits_BTE.softmax(dim=-1)
    choices_BTC = probabilities_BTE.detach().topk(model.experts_per_token).indices  # recomputation keeps these
    weights_BTC = probabilities_BTE.gather(-1, choices_BTC)
    if model.normalize_choices:
        weights_BTC = weights_BTC / weights_BTC.sum(dim=-1, keepdim=True)
    by_token = [torch.zeros_like(probabilities_BTE).scatter(-1, choices_BTC, 1), probabilities_BTE]
    if is_real_BT is not None:
        by_token = [torch.where(is_real_BT[..., None], x, 0) for x in by_token]
    routing = torch.stack([x.sum(dim=1) for x in by_token])
    return choices_BTC.flatten(0, 1), weights_BTC.flatten(0, 1), routing


def mix(
    x_ND: Tensor, choices_NC: Tensor, weights_NC: Tensor, gate_up_EFD: Tensor, down_EDF: Tensor, ep: Group
) -> Tensor:
    """The matrices are those of this rank's own experts."""
    experts_M, order = choices_NC.flatten().sort(stable=True)
    ends_E = _ends(experts_M, ep.size * len(down_EDF))
    rows_MD = _Reordered.apply(x_ND, order, choices_NC.shape[1])
    if ep.size > 1:
        results_MD = _on_their_ranks(rows_MD, ends_E, gate_up_EFD, down_EDF, ep)
    else:
        results_MD = _swiglu(rows_MD, ends_E, gate_up_EFD, down_EDF)
    results_NCD = _Reordered.apply(results_MD, order.argsort(), 1).unflatten(0, choices_NC.shape)
    return (weights_NC[:, None].to(x_ND.dtype) @ results_NCD)[:, 0]


def _on_their_ranks(rows_MD: Tensor, ends_E: Tensor, gate_up_EFD: Tensor, down_EDF: Tensor, ep: Group) -> Tensor:
    leaving_RE = ends_E.diff(prepend=ends_E.new_zeros(1)).view(ep.size, -1)
    coming_RE = ep.all_to_all(leaving_RE, "the experts' counts")
    leaving, coming = rows_by_rank(torch.stack([leaving_RE, coming_RE]))
    arrived_MD = _Exchanged.apply(rows_MD, ep, leaving, coming)

    # They arrive by rank, and within a rank by expert.
    own_experts = torch.arange(len(down_EDF), device=rows_MD.device).repeat(ep.size)
    experts_M, order = own_experts.repeat_interleave(coming_RE.flatten(), output_size=sum(coming)).sort(stable=True)
    results_MD = _swiglu(_Reordered.apply(arrived_MD, order, 1), _ends(experts_M, len(down_EDF)), gate_up_EFD, down_EDF)
    return _Exchanged.apply(_Reordered.apply(results_MD, order.argsort(), 1), ep, coming, leaving)


def rows_by_rank(counts_2RE: Tensor) -> tuple[list[int], list[int]]:
    """The rows that leave for each rank, and those that come. NCCL needs them on the host, which therefore waits."""
    leaving, coming = counts_2RE.sum(dim=2).tolist()
    return leaving, coming


def _swiglu(rows_MD: Tensor, ends_E: Tensor, gate_up_EFD: Tensor, down_EDF: Tensor) -> Tensor:
    gate_MF, up_MF = grouped_linear(rows_MD, gate_up_EFD, ends_E).chunk(2, dim=-1)
    return grouped_linear(F.silu(gate_MF) * up_MF, down_EDF, ends_E)


def grouped_linear(rows_MI: Tensor, weights_EOI: Tensor, ends_E: Tensor) -> Tensor:
    """The rows up to each end meet that expert's matrix. What the grouped kernel cannot take goes expert by expert."""
    is_aligned = all(size * rows_MI.itemsize % _STRIDE_BYTES == 0 for size in weights_EOI.shape[1:])
    if not len(rows_MI):
        return rows_MI @ weights_EOI[0].T  # every expert's gradient is then zero
    if is_aligned and rows_MI.dtype != torch.float64:
        return _Grouped.apply(rows_MI, weights_EOI, ends_E)
    groups = rows_MI.tensor_split(ends_E[:-1].tolist())
    return torch.cat([rows @ weight.T for rows, weight in zip(groups, weights_EOI.unbind(), strict=True)])


def _ends(sorted_experts: Tensor, count: int) -> Tensor:
    """Unlike `bincount`, this does not make the host wait."""
    return torch.searchsorted(sorted_experts, torch.arange(count, device=sorted_experts.device), right=True)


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


class _Reordered(torch.autograd.Function):
    """Each row `copies` times, in this order. The gradient is a gather too, where autograd's would need atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.copies = copies
        return rows[order // copies]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        back = gradient[ctx.saved_tensors[0].argsort()]
        return back if ctx.copies == 1 else back.unflatten(0, (-1, ctx.copies)).sum(dim=1), None, None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ep: Group, leaving: list[int], coming: list[int]) -> Tensor:
        ctx.way_back = ep, coming, leaving
        return ep.all_to_all_unevenly(rows, leaving, coming, "the experts' tokens")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ep, leaving, coming = ctx.way_back
        return (
            ep.all_to_all_unevenly(gradient.contiguous(), leaving, coming, "the experts' gradients"),
            None,
            None,
            None,
        )

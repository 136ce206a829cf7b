"""A mixture of experts that drops no token. jax_impl/experts.py does the same job, with shapes that never change.

    route      each token chooses C of the E experts, with a share for each
    sort       its C copies are put in the order of their experts
    dispatch   under parallel.ep, an all-to-all takes them to the ranks that hold those experts
    compute    two grouped matmuls, in which each run of rows meets its own expert's matrix
    combine    the results go back the same way, and each token takes its weighted sum

Every rank makes every exchange and keeps every weight in the graph, also if no token comes to it. A rank that left
either out would skip a collective, and the others would wait for ever. N is tokens, and M the rows to compute.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.config.schema import ModelConfig
from common.mesh.pieces import piece_count
from common.model.experts import LEAST_SHARES
from torch_impl.chunks import in_chunks
from torch_impl.grouped import grouped_linear
from torch_impl.linear import Weights
from torch_impl.parallel.rows import RowExchange
from torch_impl.pointwise import gated, scaled


def mixture(weights: Weights, x_BTD: Tensor, is_real_BT: Tensor | None) -> tuple[Tensor, Tensor]:
    """The layer's output, and its `routing` as common/model/experts.py has it."""
    runtime, tp = weights.runtime, weights.tp
    logits_BTE = tp.all_tokens(weights.linear(x_BTD, "router"))
    correction_E = weights.values.get("router_correction")
    choices_NC, shares_NC, routing = route(logits_BTE, runtime.model, is_real_BT, correction_E)
    x_BTD = tp.all_tokens(runtime.cast(x_BTD, "mlp"))
    for leaf, row in weights.rows.items():
        if row.experts and row.is_adapter:
            weights.whole(leaf)  # now, since a chunk's recomputation must do just what the chunk did
    by_token = (x_BTD.flatten(0, 1), choices_NC, shares_NC)
    chunk = runtime.mlp_chunk_tokens * len(x_BTD) * tp.token_shares
    mixed_ND = in_chunks(partial(_mix, weights), chunk, *by_token) if chunk else _mix(weights, *by_token)
    return tp.scatter(mixed_ND.view_as(x_BTD)), routing


def route(
    logits_BTE: Tensor, model: ModelConfig, is_real_BT: Tensor | None, correction_E: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The choices and their shares, [N, C], and the routing."""
    if correction_E is None:
        scores_BTE = probabilities_BTE = ranking_BTE = logits_BTE.softmax(dim=-1)
    else:
        scores_BTE = logits_BTE.sigmoid()
        probabilities_BTE = F.logsigmoid(logits_BTE).softmax(dim=-1)
        ranking_BTE = _in_best_groups((scores_BTE + correction_E).detach(), model)
    choices_BTC = ranking_BTE.detach().topk(model.experts_per_token).indices  # recomputation keeps these
    shares_BTC = scores_BTE.gather(-1, choices_BTC)
    if model.normalize_choices:
        shares_BTC = shares_BTC / shares_BTC.sum(dim=-1, keepdim=True).clamp(min=LEAST_SHARES)
    shares_BTC = scaled(shares_BTC, model.routed_scale)
    by_token = [torch.zeros_like(probabilities_BTE).scatter(-1, choices_BTC, 1), probabilities_BTE]
    if is_real_BT is not None:
        by_token = [torch.where(is_real_BT[..., None], x, 0) for x in by_token]
    routing = torch.stack([x.sum(dim=1) for x in by_token])
    return choices_BTC.flatten(0, 1), shares_BTC.flatten(0, 1), routing


def _in_best_groups(scores_BTE: Tensor, model: ModelConfig) -> Tensor:
    """With minus infinity for the experts of the others."""
    if model.groups_per_token == model.expert_groups:
        return scores_BTE
    by_group = scores_BTE.unflatten(-1, (model.expert_groups, -1))
    best = by_group.topk(2).values.sum(dim=-1).topk(model.groups_per_token).indices
    is_best = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter(-1, best, True)
    return torch.where(is_best[..., None], by_group, -torch.inf).flatten(-2)


class _Sorted(NamedTuple):
    """The copies of some tokens, in the order of their experts."""

    rows_MD: Tensor
    order: Tensor
    ends_E: Tensor

    @classmethod
    def of(cls, x_ND: Tensor, choices_NC: Tensor, experts: int) -> "_Sorted":
        experts_M, order = choices_NC.flatten().sort(stable=True)
        return cls(_Reordered.apply(x_ND, order, choices_NC.shape[1]), order, _ends(experts_M, experts))


def _mix(weights: Weights, x_ND: Tensor, choices_NC: Tensor, shares_NC: Tensor) -> Tensor:
    runtime = weights.runtime
    count = piece_count(runtime.tp.pieces, len(x_ND)) if runtime.ep.size > 1 else 1
    by_piece = zip(*(x.tensor_split(min(count, len(x))) for x in (x_ND, choices_NC)), strict=True)
    pieces = [_Sorted.of(x, choices, runtime.model.n_experts) for x, choices in by_piece]
    orders = [piece.order for piece in pieces]
    if runtime.ep.size > 1:
        results = on_their_ranks(weights, pieces)
    else:
        results = [_own_experts(weights, pieces[0].rows_MD, pieces[0].ends_E)]
    mixed = []
    for order, shares in zip(orders, shares_NC.to(x_ND.dtype).tensor_split(len(orders)), strict=True):
        results_NCD = _Reordered.apply(results.pop(0), order.argsort(), 1).unflatten(0, shares.shape)
        mixed.append((shares[:, None] @ results_NCD)[:, 0])
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


def on_their_ranks(weights: Weights, pieces: list[_Sorted]) -> list[Tensor]:
    """Uses up the `pieces`. Each travels while the experts compute another: see common/mesh/pieces.py."""
    ep = weights.runtime.ep
    ends_PE = torch.stack([piece.ends_E for piece in pieces])
    leaving_RPE = ends_PE.diff(prepend=ends_PE.new_zeros(len(pieces), 1)).unflatten(1, (ep.size, -1)).transpose(0, 1)
    coming_RPE = ep.all_to_all(leaving_RPE.contiguous(), "the experts' counts")
    leaving, coming = rows_by_rank(torch.stack([leaving_RPE, coming_RPE]))
    arriving = [RowExchange(ep, *sizes).post(pieces.pop(0).rows_MD) for sizes in zip(leaving, coming, strict=True)]
    returning = []
    for number, coming_RE in enumerate(coming_RPE.unbind(1)):
        results_MD = _by_expert(weights, arriving.pop(0)(), coming_RE)
        returning.append(RowExchange(ep, coming[number], leaving[number]).post(results_MD))
    return [arrival() for arrival in returning]


def _by_expert(weights: Weights, arrived_MD: Tensor, coming_RE: Tensor) -> Tensor:
    """The rows arrive by rank, and within a rank by expert. Their results leave in the same order."""
    ranks, count = coming_RE.shape
    own_experts = torch.arange(count, device=arrived_MD.device).repeat(ranks)
    experts_M, order = own_experts.repeat_interleave(coming_RE.flatten(), output_size=len(arrived_MD)).sort(stable=True)
    results_MD = _own_experts(weights, _Reordered.apply(arrived_MD, order, 1), _ends(experts_M, count))
    return _Reordered.apply(results_MD, order.argsort(), 1)


def rows_by_rank(counts_2RPE: Tensor) -> tuple[list[list[int]], list[list[int]]]:
    """By piece, the rows that leave for each rank, and those that come. NCCL needs them on the host, which waits."""
    leaving, coming = counts_2RPE.sum(dim=3).mT.tolist()
    return leaving, coming


def _own_experts(weights: Weights, rows_MD: Tensor, ends_E: Tensor) -> Tensor:
    runtime, activate = weights.runtime, _activate
    both_MF = grouped_linear(weights, rows_MD, "experts_gate_up", ends_E)
    # Uncompiled, `clamped` takes seven passes where the others take two. Under two rows would be another program.
    if runtime.model.activation == "clamped" and len(both_MF) > 1:
        torch._dynamo.mark_dynamic(both_MF, 0)
        activate = runtime.compile(_activate)
    return grouped_linear(weights, activate(both_MF, runtime.model), "experts_down", ends_E)


def _activate(both_MF: Tensor, model: ModelConfig) -> Tensor:
    gate_MF, up_MF = both_MF.chunk(2, dim=-1)
    return gated(gate_MF, up_MF, model)


def _ends(sorted_experts: Tensor, count: int) -> Tensor:
    """Unlike `bincount`, this does not make the host wait."""
    return torch.searchsorted(sorted_experts, torch.arange(count, device=sorted_experts.device), right=True)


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

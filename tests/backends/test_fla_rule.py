"""The adapter to flash-linear-attention, over a token loop with the signature of its `chunk_gated_delta_rule`."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common.config.build import load_config
from common.mesh.layout import Layout
from common.mesh.spans import spans_of
from common.model.delta_rule import Tokens
from common.model.parts.delta_net import DeltaHeads
from torch_impl.delta_rule import plain_rule
from torch_impl.fla_rule import FlaRule, fastest_rule, with_kernels

CPU = torch.device("cpu")
PLAIN = plain_rule(DeltaHeads(1, 2, 8, 4), CPU)
MODULE = "fla.ops.gated_delta_rule"


def token_loop(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    *, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None,
):  # fmt: skip
    edges = [0, q.shape[1]]
    if cu_seqlens is not None:
        edges = cu_seqlens_cpu.tolist()
        assert len(q) == 1 and cu_seqlens.tolist() == edges and len(initial_state) == len(edges) - 1
        starts = [start for first, stop in pairwise(edges) for start in range(first, stop, 64)]
        assert [edges[one] + 64 * chunk for one, chunk in chunk_indices.tolist()] == starts
    assert q.dtype == k.dtype == v.dtype and beta.shape == g.shape == v.shape[:3]
    dtype, outs, finals = v.dtype, [], []
    q, k = (x.to(g.dtype).repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    for one, (first, stop) in enumerate(pairwise(edges)):
        state = 0 * k[:, 0] * v[:, 0, :, None] if initial_state is None else initial_state[one, None]
        for t in range(first, stop):
            state = state * g[:, t, :, None, None].exp()
            state = state + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (state * k[:, t]).sum(2)))[:, :, None]
            outs.append((state * q[:, t]).sum(2) * (scale or q.shape[3] ** -0.5))
        finals.append(state)
    return torch.stack(outs, 1).to(dtype), torch.cat(finals) if output_final_state else None


def install(monkeypatch, kernel):
    monkeypatch.setitem(sys.modules, MODULE, SimpleNamespace(chunk_gated_delta_rule=kernel))


def chosen(others=None):
    warnings = []
    peers = SimpleNamespace(rank=0, describe=lambda _: "rank 0", gather=lambda _, mine: [mine, others])
    setup = SimpleNamespace(config=load_config("demo"), peers=peers, warn=lambda text: warnings.append(text))
    return fastest_rule(PLAIN, setup, CPU), warnings


def test_right_kernels_are_taken_unless_another_rank_lacks_them(monkeypatch):
    install(monkeypatch, token_loop)
    rule, warnings = chosen()
    assert isinstance(rule, FlaRule) and not warnings
    rule, (warning,) = chosen(others="is not installed")
    assert rule is PLAIN and "twinring[fla]" in warning


def test_kernels_with_a_wrong_gradient_give_way_to_the_plain_path(monkeypatch):
    install(monkeypatch, lambda q, k, v, g, beta, **rest: token_loop(q, k, v, 2 * g - g.detach(), beta, **rest))
    rule, (warning,) = chosen()
    assert rule is PLAIN and "failed its check on rank 0" in warning


@pytest.mark.parametrize("balance", ["headtail", "documents"])
def test_ranks_with_short_documents_and_empty_slots_give_what_one_rank_does(monkeypatch, balance):
    install(monkeypatch, token_loop)
    settings = {"data.seq_len": 48, "data.document_mask": True, "model.delta_layers": (True,), "parallel.dp": 1}
    settings["train.global_batch_tokens"] = 192
    alone, layout = (
        Layout.of(load_config("demo", settings | {"parallel.cp": cp, "parallel.load_balance": balance}))
        for cp in (1, 3)
    )
    documents = np.stack([np.repeat(np.arange(4), sizes) for sizes in ([27, 1, 2, 18], [8, 8, 8, 24])])
    generator = torch.Generator().manual_seed(0)
    x, g, beta, filters = (
        torch.rand(shape, generator=generator, dtype=torch.float64)
        for shape in ((2, 48, 24), (2, 48, 2), (2, 48, 2), (24, 4))
    )
    whole = PLAIN(x, filters, -g / 8, beta, spans=on_device(spans_of(alone, 0, documents)))
    sent = {}
    for _ in range(3):  # the halos settle, then the maps, then the outputs
        errors = []
        for rank in range(3):

            def gather(mine, rank=rank):
                sent[mine.ndim, rank] = mine
                return torch.stack([sent.get((mine.ndim, other), mine) for other in range(3)])

            rule = with_kernels(plain_rule(PLAIN.heads, CPU, gather=gather))
            own = np.arange(2)[:, None], np.stack([layout.positions(rank, row) for row in documents])
            spans = spans_of(layout, rank, documents)
            spans = on_device(spans)._replace(on_host=spans.crossings[:2])
            out, _ = rule.forward(Tokens(x[own], -g[own] / 8, beta[own]), filters, spans)
            errors.append((out - whole[own]).abs().max())
    assert max(errors) < 1e-12


def on_device(spans):
    return torch.utils._pytree.tree_map_only(np.ndarray, torch.from_numpy, spans)

"""The gated delta rule in flash-linear-attention's kernels, and their check against the plain path.

They keep an fp32 state for each sequence that they are given, 4 MB in Qwen3.5-9B, which short documents would make
gigabytes. So a sequence begins only where a span enters or has left. Other documents begin with a decay to zero.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.model.delta_rule import DeltaRule, Memory, Tokens
from common.model.parts.delta_net import CHUNK
from common.step.backend import Setup
from torch_impl.devices import to_device

_LARGEST_KEY = 256
_FORGET = -128.0  # its exponential is 0 in fp32, and a chunk's sum of them still has digits for the other decays
_TOLERANCE = 0.03  # of a norm; the kernels round the states to bf16 for their products
_ABSENT = "is not installed"


@dataclass(frozen=True)
class FlaRule(DeltaRule):
    kernel: Any  # `chunk_gated_delta_rule`
    crossing: Any = None  # `entering` and `leaving` of the running call, on the host

    def forward(self, tokens: Tokens, filters: Tensor, spans: Any) -> tuple[Tensor, Memory | None]:
        if spans.crossings is not None and spans.on_host is None:  # a decoder's prompts
            return DeltaRule(self.ops, self.heads, self.group_tokens).forward(tokens, filters, spans)
        return DeltaRule.forward(replace(self, crossing=spans.on_host), tokens, filters, spans)

    def over_row(self, tokens: Tokens, filters: Tensor, from_halos: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The wider state's columns on the right are zeros in a span that did not enter, where nothing reads them."""
        q, k, v = self.ops.recomputed(self.ops.fused(_operands))(self, tokens, filters, from_halos)
        g, beta = tokens.log_decay, tokens.strength
        if tokens.leaving is None:
            g = g if tokens.depth is None else g.masked_fill(tokens.depth[..., None] == 0, _FORGET)
            return self.kernel(q, k, v, g, beta, scale=1.0)[0], None

        entering, leaving = self.crossing
        enters_BT = entering.any(axis=2)
        edges, ending = _sequences(entering, leaving)
        begins_document = (tokens.depth == 0) & ~to_device(enters_BT, g.device)
        g = g.masked_fill(begins_document[..., None], _FORGET)
        identity = F.pad(torch.eye(self.heads.key_dim, dtype=g.dtype, device=g.device), (self.heads.value_dim, 0))
        chunks = [(one, chunk) for one, size in enumerate(np.diff(edges)) for chunk in range(-(-size // CHUNK))]
        out, finals = self.kernel(
            *(x.flatten(0, 1)[None] for x in (q, k, v, g, beta)),
            scale=1.0,
            initial_state=identity.expand(len(edges) - 1, self.heads.value_heads, -1, -1),
            output_final_state=True,
            cu_seqlens=to_device(edges, g.device),
            cu_seqlens_cpu=torch.from_numpy(edges),
            chunk_indices=to_device(np.array(chunks), g.device),  # fla's own copy of them would make the host wait
        )
        # An empty slot stays in the graph, since every rank must take part in the exchange's backward pass.
        ends = torch.stack([finals[one] * (one >= 0) for one in ending.ravel().tolist()])
        return out.view(v.shape), ends.unflatten(0, ending.shape)


def _operands(rule: DeltaRule, tokens: Tokens, filters: Tensor, from_halos: Tensor | None) -> list[Tensor]:
    before_BWX = tokens.x.new_zeros((len(tokens.x), filters.shape[1] - 1, tokens.x.shape[2]))
    q, k, v = (x.to(tokens.x.dtype) for x in rule.convolved(before_BWX, tokens, filters, from_halos))
    return [q, k, v if tokens.leaving is None else F.pad(v, (0, rule.heads.key_dim))]


def _sequences(entering_BTS: np.ndarray, leaving_BTS: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their edges in the joined rows; and [B, S], the one that ends with each slot's leaving span, or -1."""
    rows, length, _ = entering_BTS.shape
    row_starts = length * np.arange(rows + 1)
    starts, stops = (row_starts[:-1, None] + x.argmax(axis=1) for x in (entering_BTS, leaving_BTS))
    enters, leaves = entering_BTS.any(axis=1), leaving_BTS.any(axis=1)
    edges = np.unique(np.concatenate([row_starts, starts[enters], stops[leaves] + 1]))
    return edges, np.where(leaves, np.searchsorted(edges, stops, "right") - 1, -1)


def fastest_rule(plain: DeltaRule, setup: Setup, device: torch.device) -> DeltaRule:
    """For a GPU in bf16. All ranks take the kernels, or none."""
    if plain.heads.key_dim > _LARGEST_KEY or setup.config.speed.deterministic:  # each run tunes them anew
        return plain
    problem = None
    try:
        rule = with_kernels(plain)
        check_rule(rule, device)
    except Exception as error:  # the other ranks wait for this one's answer
        problem = f"failed its check on {setup.peers.describe([setup.peers.rank])}: {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            problem = _ABSENT
    if not (problems := [one for one in setup.peers.gather("DeltaNet's kernels", problem) if one]):
        return rule
    _warn_once(setup.warn, max(problems, key=lambda one: one != _ABSENT)[:500])
    return plain


@cache  # a teacher asks too
def _warn_once(warn: Callable[[str], None], problem: str) -> None:
    remedy = "; pip install 'twinring[fla]'" if problem == _ABSENT else ""
    warn(f"DeltaNet takes the plain path, which is slower on a GPU, since flash-linear-attention {problem}{remedy}")


def with_kernels(plain: DeltaRule) -> FlaRule:
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return FlaRule(plain.ops, plain.heads, plain.group_tokens, kernel)


def check_rule(rule: FlaRule, device: torch.device) -> float:
    """Forward and backward, with documents, alone and with the wider state. Returns the largest relative error."""
    heads, ops = rule.heads, rule.ops._replace(fused=lambda function: function)
    lengths = np.array([70, 3, 1, 60, 90, 32])
    span = np.repeat(np.arange(len(lengths)), lengths)[None, :, None].repeat(2, axis=0)
    depth = np.concatenate([np.arange(size) for size in lengths])[None].repeat(2, axis=0)
    entering, leaving = span == [0, 4], (span == [0, 5]) & (depth[..., None] == lengths[span] - 1)
    rules = DeltaRule(ops, heads, rule.group_tokens), replace(rule, ops=ops, crossing=(entering, leaving))

    def drawn(seed: int, *shape: int) -> Tensor:
        return to_device(np.random.default_rng(seed).standard_normal(shape, np.float32), device)

    def results(one: DeltaRule, is_wide: bool) -> list[Tensor]:
        x, filters = drawn(0, *depth.shape, sum(heads.convolved)).bfloat16(), drawn(1, sum(heads.convolved), 4)
        g, beta = (drawn(seed, *depth.shape, heads.value_heads).sigmoid() for seed in (2, 3))
        given = [x.requires_grad_() for x in (x, -g / 16, beta, filters)]
        leaves = to_device(leaving, device) if is_wide else None
        tokens = Tokens(given[0], given[1], given[2], to_device(depth, device), leaving=leaves)
        out, ends = one.over_row(tokens, filters, None)
        size = heads.value_dim
        read = [out[..., :size]]
        if ends is not None:  # only a span that enters depends on a state
            reads = out[..., size:] * to_device(entering.any(axis=2), device)[..., None, None]
            read += [reads, ends[..., :size], ends[:, 0, ..., size:]]
        return read + list(torch.autograd.grad(read, given, [drawn(4, *x.shape).to(x.dtype) for x in read]))

    pairs = (pair for wide in (False, True) for pair in zip(*(results(one, wide) for one in rules), strict=True))
    error = float(torch.stack([(x.float() - y.float()).norm() / x.float().norm() for x, y in pairs]).max().detach())
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"it differs from the plain path by {error:.2g}, and {_TOLERANCE} is allowed")
    return error

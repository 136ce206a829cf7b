"""Holds an attention kernel against the plain formula before a run trusts it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from common.config.schema import Config, ModelConfig
from common.kernels.miniature import Miniature, miniatures
from common.mesh.layout import Layout
from common.model.layers import narrow_windows

# Relative L2 error. Rounding gives about 0.003 in bf16 and 3e-7 in fp32; a wrong mask, scale or layout gives over 0.1.
TOLERANCES = {"bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-11}
_LENGTH = 128
_WINDOW = 19


class Attended(NamedTuple):
    """Heads are [batch, tokens, heads, head_dim]; the log-sum-exp is [batch, heads, tokens]."""

    out: np.ndarray
    lse: np.ndarray
    dq: np.ndarray
    dk: np.ndarray
    dv: np.ndarray


@dataclass(frozen=True)
class Case:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    dout: np.ndarray
    documents: np.ndarray | None  # [batch, tokens]
    window: int = 0
    layout: Layout | None = None  # the ring that gives it the blocks that it is meant to try; None: any

    def layout_for(self, cp: int, headtail: bool, by_documents: bool) -> Layout:
        windows = (self.window,) if self.window else ()
        asked = Layout(self.q.shape[1], cp=cp, headtail=headtail, by_documents=by_documents, windows=windows)
        return self.layout or asked

    def inputs(self) -> tuple[np.ndarray, ...]:
        return self.q, self.k, self.v, self.dout

    def split(self, layout: Layout) -> list[np.ndarray]:
        """The inputs, each by rank of a ring."""
        return [x[self._places(layout)] for x in self.inputs()]

    def join(self, layout: Layout, by_rank: Sequence[np.ndarray]) -> Attended:
        """The way back, for results that are all [ranks, batch, tokens, heads, ...]."""
        whole = [np.empty((*self.q.shape[:2], *x.shape[3:])) for x in by_rank]
        for target, x in zip(whole, by_rank, strict=True):
            target[self._places(layout)] = x
        out, lse, dq, dk, dv = whole
        return Attended(out, lse.swapaxes(1, 2), dq, dk, dv)

    def _places(self, layout: Layout) -> tuple[np.ndarray, ...]:
        rows = len(self.q)
        by_rank = (layout.places(rank, rows, rows, self.documents) for rank in range(layout.cp))
        return tuple(np.concatenate(axis) for axis in zip(*by_rank, strict=True))


# Runs a case through a backend's ring on one device, with the named kernel. That covers causal and plain blocks, the
# merge, and the backward pass from a merged result.
RunCase = Callable[[str, Case], Attended]


def make_case(model: ModelConfig, masked: bool, length: int = _LENGTH) -> Case:
    q, k, v, dout = _random_inputs(model, 2, length)
    edges = ([1, length // 4, length * 7 // 8], [length // 3])
    documents = np.stack([np.searchsorted(row, np.arange(length), "right") for row in edges]).astype(np.int32)
    return Case(q, k, v, dout, documents if masked else None)


def _random_inputs(model: ModelConfig, rows: int, length: int) -> list[np.ndarray]:
    """q, k, v and dout, which bf16 holds exactly, with the model's head size and grouping."""
    generator = np.random.default_rng(0)
    kv_heads = min(2, model.n_kv_heads)
    heads = kv_heads * model.n_heads // model.n_kv_heads
    return [
        generator.standard_normal((rows, length, count, model.head_dim)).astype(ml_dtypes.bfloat16).astype(np.float64)
        for count in (heads, kv_heads, kv_heads, heads)
    ]


def cases_for(config: Config) -> list[Case]:
    return cases_of(config.model, config.data.document_mask, bool(narrow_windows(config.model, config.data.seq_len)))


def cases_of(model: ModelConfig, masked: bool, windowed: bool) -> list[Case]:
    """With windows, also one whose band has every kind of block."""
    case = make_case(model, masked)
    return [case, replace(case, window=_WINDOW)] if windowed else [case]


def own_cases(config: Config, layout: Layout) -> list[Case]:
    """The run's own smallest and oddest blocks, with its heads as tp and any all-to-all leave them."""
    (_, _, heads, _), (_, _, kv_heads, _) = layout.attention_shapes(config)
    model = replace(config.model, n_heads=heads, n_kv_heads=kv_heads)
    masked = config.data.document_mask

    def case_of(small: Miniature) -> Case:
        documents = small.documents() if masked else None
        q, k, v, dout = _random_inputs(model, 2 if documents is None else len(documents), small.layout.seq_len)
        return Case(q, k, v, dout, documents, small.window, small.layout)

    return [case_of(small) for small in miniatures(layout, masked)]


def plain_attention(case: Case) -> Attended:
    batch, length, heads, size = case.q.shape
    repeats = heads // case.k.shape[2]
    q, dout = case.q.swapaxes(1, 2), case.dout.swapaxes(1, 2)
    k, v = (x.repeat(repeats, axis=2).swapaxes(1, 2) for x in (case.k, case.v))
    visible = np.tri(length, dtype=bool)
    if case.window:
        visible = visible & ~np.tri(length, k=-case.window, dtype=bool)
    if case.documents is not None:
        visible = visible & (case.documents[:, None, :, None] == case.documents[:, None, None, :])
    scores = np.where(visible, q @ k.swapaxes(2, 3) / size**0.5, -np.inf)
    top = scores.max(axis=-1, keepdims=True)
    lse = top + np.log(np.exp(scores - top).sum(axis=-1, keepdims=True))
    weights = np.exp(scores - lse)
    out = weights @ v
    dscores = weights * (dout @ v.swapaxes(2, 3) - (dout * out).sum(axis=-1, keepdims=True)) / size**0.5
    dk, dv = (
        x.swapaxes(1, 2).reshape(batch, length, -1, repeats, size).sum(axis=3)
        for x in (dscores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dout)
    )
    return Attended(out.swapaxes(1, 2), lse[..., 0], (dscores @ k).swapaxes(1, 2), dk, dv)


def errors(found: Attended, expected: Attended) -> dict[str, float]:
    pairs = zip(Attended._fields, found, expected, strict=True)
    return {name: float(np.linalg.norm(ours - plain) / _scale_of(plain)) for name, ours, plain in pairs}


def _scale_of(plain: np.ndarray) -> float:
    """Where every query sees one key, dQ and dK are zero. Their errors are then relative to the inputs, of size 1."""
    return plain.size**0.5 if np.allclose(plain, 0, atol=1e-12) else float(np.linalg.norm(plain))


def check_kernel(run: RunCase, name: str, case: Case, dtype: str) -> dict[str, float]:
    """The kernel's errors; raises if one is more than rounding."""
    found = errors(run(name, case), plain_attention(case))
    if wrong := [f"{part} is off by {error:.2g}" for part, error in found.items() if not error <= TOLERANCES[dtype]]:
        raise ArithmeticError(
            f"against the plain formula{' with a window' if case.window else ''}, " + ", ".join(wrong)
        )
    return found

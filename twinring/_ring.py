"""What the two `ring_attention`s share."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.config.schema import ModelConfig
from common.errors import InputError
from common.kernels.check import TOLERANCES, RunCase, cases_of, check_kernel
from common.kernels.choice import LAST_RESORT, Unavailable
from common.mesh.layout import Layout
from common.wording import count_of


class Use(NamedTuple):
    """What a kernel is checked for."""

    dtype: str
    heads: tuple[int, ...]  # of the queries and of the keys, and their size
    masked: bool
    windowed: bool


def positions(length: int, cp: int, rank: int) -> np.ndarray:
    """The positions of a sequence that a rank holds: of `2 cp` equal chunks, numbers `rank` and `2 cp - 1 - rank`."""
    if not 0 <= rank < cp:
        raise InputError(f"rank={rank} must be from 0 to cp - 1 = {cp - 1}")
    return ring_layout(length, cp).positions(rank)


def ring_layout(length: int, cp: int, window: int = 0) -> Layout:
    """A window that covers the whole sequence is none."""
    if not isinstance(window, int) or window < 0:
        raise InputError(f"window={window!r} must be the number of keys that a query sees, or 0 for all")
    if length < 1 or (cp > 1 and length % (2 * cp)):
        raise InputError(
            f"a sequence of {count_of(length, 'token')} must be a multiple of 2 x {count_of(cp, 'rank')}; "
            "pad it at the end"
        )
    return Layout(length, cp=cp, windows=(window,) if 0 < window < length else ())


def check_inputs(arrays: Sequence[Any], dtypes: set[str]) -> None:
    """`arrays` are q, k, v, the documents and the sinks."""
    q, k, v = (tuple(x.shape) for x in arrays[:3])
    documents, sinks = (None if x is None else tuple(x.shape) for x in arrays[3:])
    if not (len(q) == len(k) == 4 and k == v and (*q[:2], q[3]) == (*k[:2], k[3]) and k[2] and q[2] % k[2] == 0):
        raise InputError(
            f"q, k and v are {q}, {k} and {v}; give [batch, this rank's tokens, heads, size], "
            "with a number of key and value heads that divides that of the queries"
        )
    if documents is not None and documents != q[:2]:
        raise InputError(f"documents is {documents}; give [batch, this rank's tokens], which is {q[:2]}")
    if sinks is not None and sinks != q[2:3]:
        raise InputError(f"sinks is {sinks}; give one score for each query head, which is {q[2:3]}")
    if len(dtypes) > 1 or not dtypes <= set(TOLERANCES):
        raise InputError(f"q, k and v are {' and '.join(sorted(dtypes))}; cast all to one of {', '.join(TOLERANCES)}")


def first_sound_kernel(names: Sequence[str], run: RunCase, use: Use, on_gpu: bool) -> str:
    """The first that agrees with the plain formula."""
    heads, kv_heads, size = use.heads
    cases = cases_of(ModelConfig(n_heads=heads, n_kv_heads=kv_heads, head_dim=size), use.masked, use.windowed)
    for name in names:
        if name == LAST_RESORT:
            break
        try:
            for case in cases:
                check_kernel(run, name, case, use.dtype)
            return name
        except Unavailable:
            continue
        except Exception as error:
            warnings.warn(f"attention kernel {name} failed its check: {error}; trying the others", stacklevel=2)
    if on_gpu:
        warnings.warn(f"attention uses the {LAST_RESORT} kernel, which is slow; the others need bf16", stacklevel=2)
    return LAST_RESORT

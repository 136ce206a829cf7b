"""Muon (Jordan et al. 2024), scaled to AdamW's size of step (Liu et al. 2025), so that one learning rate serves both.

A matrix's gradient is dominated by a few directions. Muon steps along all of them alike: it replaces the momentum
U S V' by about U V'. No SVD is needed, since an odd polynomial of a matrix acts on each singular value by itself, and
five rounds of this one carry any from 0.003 to 1 into about 0.7 to 1.2.

The arithmetic here runs on the arrays of either framework.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

MOMENTUM = 0.95
_ROUNDS = 5
_A, _B, _C = 3.4445, -4.775, 2.0315  # steep at 0, at the price of never settling on 1
_EPSILON = 1e-7
_ADAMW_RMS = 0.2  # of a typical AdamW step. That of an orthogonal matrix is 1 / sqrt(its longer side)


def orthogonalised(x: Any, to_narrow: Callable[[Any], Any]) -> Any:
    """[..., rows, columns] in fp32 or wider. The products, and the result, have the type that `to_narrow` gives."""
    is_tall = x.shape[-2] > x.shape[-1]
    norm = (x * x).sum(axis=(-2, -1), keepdims=True) ** 0.5
    # As wide arrays. JAX would round a plain number to bf16 before it multiplies, which moves the step by 7%.
    a, b, c = (coefficient * norm**0 for coefficient in (_A, _B, _C))
    x = to_narrow(x / (norm + _EPSILON))
    x = x.mT if is_tall else x  # so that the Gram matrix is the small one
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = to_narrow(a * x + to_narrow(b * gram + c * (gram @ gram)) @ x)
    return x.mT if is_tall else x


def step_size(rows: int, columns: int) -> float:
    return _ADAMW_RMS * max(rows, columns) ** 0.5


def flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return _ROUNDS * 2 * short * short * (2 * long + short)


def deal(costs: Sequence[int], ranks: int) -> list[int]:
    """A rank for each piece of work: the costliest first, each to the rank that has the least so far."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], owners[index]))
    return owners

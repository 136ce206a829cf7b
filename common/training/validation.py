"""Scores any number of rows with a backend that takes one micro-batch at a time."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from common.backend.interface import Backend, Scores
from common.data.batch import Batch


def score_rows(backend: Backend, batch: Batch, rows_at_once: int, tick: Callable[[], None] = lambda: None) -> Scores:
    """The last row fills up the last micro-batch, so that its shape never changes; its copies are dropped."""
    total, parts = len(batch.tokens), []
    for first in range(0, total, rows_at_once):
        tick()
        parts.append(backend.score(batch.rows(np.arange(first, first + rows_at_once).clip(max=total - 1))))
    return Scores(*(np.concatenate(column)[:total] for column in zip(*parts, strict=True)))


def mean_losses(
    backend: Backend, batches: Iterable[Batch], rows_at_once: int, tick: Callable[[], None] = lambda: None
) -> tuple[np.ndarray, np.ndarray]:
    """The mean at each position, and that of each row. The mean of either is the validation loss."""
    total, by_row = np.float64(0), []
    for batch in batches:
        losses = score_rows(backend, batch, rows_at_once, tick).loss
        total = total + losses.sum(axis=0, dtype=np.float64)
        by_row += losses.mean(axis=1, dtype=np.float64).tolist()
    return np.asarray(total / len(by_row)), np.array(by_row)


def loss_by_position(
    backend: Backend, batches: Iterable[Batch], rows_at_once: int, tick: Callable[[], None] = lambda: None
) -> np.ndarray:
    return mean_losses(backend, batches, rows_at_once, tick)[0]


def position_rows(step: int, by_position: np.ndarray, bins: int) -> list[dict[str, Any]]:
    """For loss_by_position.csv: the mean loss of the predictions made at positions `first` to `last`."""
    bins = min(bins, len(by_position))
    edges = [index * len(by_position) // bins for index in range(bins + 1)] if bins else []
    return [
        {"step": step, "first": start, "last": stop - 1, "loss": float(by_position[start:stop].mean())}
        for start, stop in pairwise(edges)
    ]


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)

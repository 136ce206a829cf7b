"""Adapters and trained token rows, added into the frozen weights as those are read."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from common.config.schema import ModelConfig
from common.model.lora import TOKEN_ROWS, trained_tokens
from common.model.parameters import Adapter, Kind, Parameter, StateReader
from common.model.table import parameters


def merged(read: StateReader, model: ModelConfig) -> StateReader:
    """Reads the model that has no adapters and computes the same."""
    table = {entry.name: entry for entry in parameters(model)}

    @lru_cache(maxsize=8)  # the ranges of one matrix come one after another
    def factor(name: str, expert: int = 0) -> np.ndarray:
        entry = table[name]
        size = entry.size // (entry.experts or 1)
        return read("weights", entry, expert * size, (expert + 1) * size).reshape(-1, entry.shape[1])

    def changes(parameter: Parameter, first: int, last: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Which of these rows differ from the base's, and by how much."""
        if TOKEN_ROWS.get(parameter.name) in table:
            rows = np.array(trained_tokens(model))
            is_here = (first <= rows) & (rows < last)
            yield rows[is_here], factor(TOKEN_ROWS[parameter.name])[is_here]
        for adapter, expert, top, bottom in _adapted_rows(parameter):
            if adapter and len(rows := np.arange(max(first, top), min(last, bottom))):
                a, b = (factor(f"layers.{parameter.layer}.{leaf}", expert) for leaf in adapter)
                yield rows, model.lora.scale * b[rows - top] @ a

    def read_merged(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        parameter = table.get(parameter.name, parameter)
        if kind != "weights" or not (model.lora.rank and parameter.is_matrix):
            return read(kind, parameter, start, stop)
        width = parameter.size // parameter.shape[0]
        first, last = start // width, -(-stop // width)
        values = read(kind, parameter, first * width, last * width).reshape(-1, width)
        for number, (rows, change) in enumerate(changes(parameter, first, last)):
            values = values.astype(np.promote_types(values.dtype, change.dtype), copy=number == 0)
            values[rows - first] += change
        return values.ravel()[start % width :][: stop - start]

    return read_merged


def _adapted_rows(entry: Parameter) -> Iterator[tuple[Adapter | None, int, int, int]]:
    """Each adapter, for each expert, with the start and the stop of the rows that it changes."""
    count = entry.experts or 1
    sizes = [entry.shape[0] // count] * count if entry.experts else entry.projection_rows
    spans = pairwise(accumulate(sizes, initial=0))
    for number, (adapter, (top, bottom)) in enumerate(zip(entry.adapters * count, spans, strict=False)):
        yield adapter, number % count, top, bottom

"""What one rank computes with under tensor and expert parallelism, and the way to and from the whole parameter.

A slice is a row of the parameter table like any other, with a smaller shape. So ZeRO-1, FSDP, the optimizers and the
checkpoint writers shard and store it without knowing that it is one. Only the readers here know:

    qkv, tp=2       q q q q | k k | v v      slice 0 has the first half of each part: q q | k | v
    experts, ep=2   e0 e1 e2 e3              slice 0 has e0 e1, each of them cut again by tp

Where tp does not divide a size, the last slices end in zeros. Those get no gradient, so they stay zeros.
"""

import math
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from common.config.schema import ModelConfig
from common.model.cache import cached_by_plugins
from common.model.parameters import Kind, Parameter, Slice, StateReader
from common.model.table import parameters

_PADDING = -1


class Split(NamedTuple):
    ep: int = 1
    tp: int = 1

    def of(self, entry: Parameter) -> "Split":
        """As far as it cuts this parameter."""
        return Split(self.ep if entry.experts else 1, 1 if entry.tp_axis is None else self.tp)

    @property
    def slices(self) -> int:
        return self.ep * self.tp


def share(size: int, tp: int) -> int:
    return -(-size // tp)


def slice_of(entry: Parameter, split: Split, ep_rank: int = 0, tp_rank: int = 0) -> Parameter:
    ep, tp = split.of(entry)
    # FSDP gathers a block over one group of ranks. Whatever has other holders than the usual is left to ZeRO-1.
    local = replace(entry, cut_by_fsdp=False) if (ep, tp) != (1, split.tp) else entry
    if ep == tp == 1:
        return local
    parts = entry.part_rows[: len(entry.part_rows) // ep]
    columns = entry.shape[1:]
    if entry.tp_axis == 0:
        parts = tuple(share(rows, tp) for rows in parts)
    if entry.tp_axis == 1:
        columns = (share(columns[0], tp),)
    where = Slice(entry, ep, tp, ep_rank % ep * tp + tp_rank % tp)
    return replace(local, shape=(sum(parts), *columns), parts=parts, experts=entry.experts // ep, slice=where)


@cached_by_plugins
def first_slices(model: ModelConfig, split: Split) -> tuple[Parameter, ...]:
    """The table of one rank. All ranks have the same shapes."""
    return tuple(slice_of(entry, split) for entry in parameters(model))


def every_slice(entry: Parameter, split: Split) -> list[Parameter]:
    ep, tp = split.of(entry)
    return [slice_of(entry, split, *divmod(number, tp)) for number in range(ep * tp)]


def slicing(read: StateReader) -> StateReader:
    """From a reader of whole parameters, one that serves their slices too."""

    def read_slice(kind: Kind, entry: Parameter, start: int, stop: int) -> np.ndarray:
        if entry.slice is None:
            return read(kind, entry, start, stop)
        width, whole_width = _width(entry), _width(entry.whole)
        rows = _rows(entry)[start // width : share(stop, width)]
        blocks = []
        for run in np.split(rows, np.flatnonzero((np.diff(rows) != 1) | (rows[:-1] == _PADDING)) + 1):
            if run[0] == _PADDING:
                blocks.append(np.zeros((1, width), np.float32))
                continue
            values = read(kind, entry.whole, int(run[0]) * whole_width, int(run[-1] + 1) * whole_width)
            values = values.reshape(-1, whole_width)[:, _columns(entry)]
            blocks.append(np.pad(values, [(0, 0), (0, width - values.shape[1])]))
        return np.concatenate(blocks).ravel()[start % width :][: stop - start]

    return read_slice


def joining(read: StateReader, split: Split) -> StateReader:
    """From a reader of the slices that a run stored, one of whole parameters."""

    def read_whole(kind: Kind, entry: Parameter, start: int, stop: int) -> np.ndarray:
        if split.of(entry).slices == 1:
            return read(kind, entry, start, stop)
        width = _width(entry)
        first, last = start // width, share(stop, width)
        found = []
        for one in every_slice(entry, split):
            rows = _rows(one)
            if len(wanted := np.flatnonzero((first <= rows) & (rows < last))):
                values = read(kind, one, int(wanted[0]) * _width(one), int(wanted[-1] + 1) * _width(one))
                found.append((rows[wanted] - first, _columns(one), values.reshape(-1, _width(one))[wanted - wanted[0]]))
        whole = np.empty((last - first, width), found[0][2].dtype)
        for places, columns, values in found:
            whole[places, columns] = values[:, : len(range(width)[columns])]
        return whole.ravel()[start % width :][: stop - start]

    return read_whole


def joined(entry: Parameter, split: Split, by_slice: np.ndarray) -> np.ndarray:
    """From [slices, elements of each]."""

    def read(_kind: Kind, one: Parameter, start: int, stop: int) -> np.ndarray:
        return by_slice[one.slice_number, start:stop]

    return joining(read, split)("weights", entry, 0, entry.size).reshape(entry.shape)


def _width(entry: Parameter) -> int:
    return math.prod(entry.shape[1:])


def _rows(entry: Parameter) -> np.ndarray:
    """For each row of a slice, the row of the whole parameter."""
    assert entry.slice is not None
    ep_rank, tp_rank = divmod(entry.slice.number, entry.slice.tp)
    mine = slice(ep_rank * len(entry.parts), (ep_rank + 1) * len(entry.parts))
    starts = list(accumulate(entry.whole.part_rows, initial=0))
    rows = []
    for count, start, whole_count in zip(entry.parts, starts[mine], entry.whole.part_rows[mine], strict=True):
        in_part = np.arange(count) + (tp_rank * count if entry.tp_axis == 0 else 0)
        rows.append(np.where(in_part < whole_count, start + in_part, _PADDING))
    return np.concatenate(rows)


def _columns(entry: Parameter) -> slice:
    assert entry.slice is not None
    first = entry.slice.number % entry.slice.tp * _width(entry) if entry.tp_axis == 1 else 0
    return slice(first, first + _width(entry))

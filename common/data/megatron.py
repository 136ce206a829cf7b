"""Megatron's `.idx`: the lengths and places of the sequences in the `.bin` beside it.

After the header come three tables: each sequence's length in tokens (int32), its offset in bytes (int64), and the
number of each document's first sequence (int64), with one more entry for the end of the last.
"""

import os
import shutil
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.errors import InputError
from common.files import in_blocks
from common.wording import count_of

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16_BELOW = 65_500
_PROBES = 8
_BLOCK = 2**16  # entries in memory at once


@dataclass(frozen=True)
class Index:
    path: Path
    dtype: np.dtype
    sequences: int
    documents: int
    tokens: int

    def document_lengths(self) -> Iterator[np.ndarray]:
        """In blocks. Checks every entry on the way."""
        with self.path.open("rb") as file:
            for first, stop in in_blocks(self.sequences, _BLOCK):
                self.check_sequences(file, first, stop - first)
            for first, stop in in_blocks(self.documents, _BLOCK):
                edges = _entries(file, _HEADER.size + 12 * self.sequences, "<i8", first, stop - first + 1)
                if edges[0] < 0 or edges[-1] > self.sequences or (np.diff(edges) < 0).any():
                    raise self._damaged("documents are out of order")
                starts = self._starts(file, int(edges[0]), int(edges[-1] - edges[0]))
                yield np.diff(starts[edges - edges[0]]) // self.dtype.itemsize

    def document_starts(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        """The first tokens of the documents that begin from token `start` up to `stop`.

        Two binary searches in the file: from tokens to sequences, and from those to the ones that open a document.
        """
        offsets_at = _HEADER.size + 4 * self.sequences
        edges_at = _HEADER.size + 12 * self.sequences
        first, last = (_search(file, offsets_at, self.sequences, at * self.dtype.itemsize) for at in (start, stop))
        low, high = (_search(file, edges_at, self.documents + 1, sequence) for sequence in (first, last))
        self.check_sequences(file, first, last - first)
        opening = _entries(file, edges_at, "<i8", low, high - low) - first
        if (np.diff(opening, prepend=0, append=last - first) < 0).any():
            raise self._damaged("documents are out of order")
        return _entries(file, offsets_at, "<i8", first, last - first)[opening] // self.dtype.itemsize

    def check_sequences(self, file: BinaryIO, first: int, count: int) -> None:
        lengths = _entries(file, _HEADER.size, "<i4", first, count).astype(np.int64)
        starts = self._starts(file, first, count)
        is_end_to_end = (lengths >= 0).all() and (np.diff(starts) == lengths * self.dtype.itemsize).all()
        if not is_end_to_end or (first == 0 and starts[0] != 0):
            raise self._damaged("lengths and offsets disagree")

    def _damaged(self, reason: str) -> InputError:
        return InputError(f"the index {self.path} is damaged: its {reason}; copy or prepare the shard again")

    def _starts(self, file: BinaryIO, first: int, count: int) -> np.ndarray:
        """The byte offsets of `count` sequences, and of the end of the last."""
        stored = min(count + 1, self.sequences - first)
        starts = _entries(file, _HEADER.size + 4 * self.sequences, "<i8", first, stored)
        return starts if stored > count else np.append(starts, self.tokens * self.dtype.itemsize)


def read_index(path: Path, data_bytes: int) -> Index:
    """Checks the sizes and a few entries, so the cost does not grow with the index. Raises ValueError."""
    with path.open("rb", buffering=0) as file:
        head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(MAGIC):
            raise ValueError(f"{path.name} beside it is cut short, or is no Megatron index")
        _, version, code, sequences, edges = _HEADER.unpack(head)
        if version != 1 or code not in _TYPES:
            raise ValueError(f"its index {path.name} has version {version} and type {code}, not version 1 and integers")
        size, expected = os.fstat(file.fileno()).st_size, _HEADER.size + 12 * sequences + 8 * edges
        if size not in (expected, expected + sequences):  # a multimodal index adds a byte for each sequence
            raise ValueError(
                f"its index {path.name} has {count_of(size, 'byte', ',')} where its header promises {expected:,}"
            )
        dtype, end = np.dtype(_TYPES[code]), 0
        if sequences:
            last_length = int(_entries(file, _HEADER.size, "<i4", sequences - 1, 1)[0])
            last_start = int(_entries(file, _HEADER.size + 4 * sequences, "<i8", sequences - 1, 1)[0])
            end = last_start + last_length * dtype.itemsize
        if end != data_bytes:
            raise ValueError(
                f"it has {count_of(data_bytes, 'byte', ',')} where its index {path.name} describes {end:,}"
            )
        index = Index(path, dtype, sequences, max(0, edges - 1), end // dtype.itemsize)
        for first in range(0, sequences, sequences // _PROBES + 1):
            index.check_sequences(file, first, min(16, sequences - first))
    return index


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < _UINT16_BELOW else "<i4")


def write_index(path: Path, lengths_path: Path, dtype: np.dtype) -> None:
    """One sequence a document, from a file of their int32 lengths."""
    count = lengths_path.stat().st_size // 4
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    with path.open("wb") as index, lengths_path.open("rb") as lengths:
        index.write(_HEADER.pack(MAGIC, 1, code, count, count + 1))
        shutil.copyfileobj(lengths, index)
        offset = 0
        for first, stop in in_blocks(count, _BLOCK):
            sizes = _entries(lengths, 0, "<i4", first, stop - first).astype(np.int64) * dtype.itemsize
            index.write((offset + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
            offset += int(sizes.sum())
        for first, stop in in_blocks(count + 1, _BLOCK):
            index.write(np.arange(first, stop, dtype="<i8").tobytes())


def _search(file: BinaryIO, table_offset: int, count: int, value: int) -> int:
    """The first place in a sorted table of int64 that holds `value` or more."""

    def entry(place: int) -> int:
        return int.from_bytes(os.pread(file.fileno(), 8, table_offset + 8 * place), "little", signed=True)

    return bisect_left(range(count), value, key=entry)


def _entries(file: BinaryIO, table_offset: int, dtype: str, first: int, count: int) -> np.ndarray:
    width = np.dtype(dtype).itemsize
    file.seek(table_offset + first * width)
    return np.frombuffer(file.read(count * width), dtype, count)

"""Shards as one stream of tokens."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from common.data.seal import Seal
from common.data.shards import Shard, damaged
from common.data.tokenizer import BYTES_EOD
from common.errors import InputError

_FINGERPRINT_PROBES = 64
_PROBE_TOKENS = 256


class TokenStream(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> np.ndarray: ...

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """By the index: the places in that span at which a document begins."""

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Whether each of those tokens counts as a target."""

    @property
    def has_mask(self) -> bool:
        """Whether any token does not."""


class ShardStream:
    """Maps nothing and holds no file open, so memory stays flat however much has been read."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int, with_indexes: bool = False) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self._starts = [0, *accumulate(shard.length for shard in self.shards)]
        self._vocab_size = vocab_size
        self._seals = [Seal(shard.path, shard.offset) for shard in self.shards]
        self._index_seals = [Seal(shard.index.path) for shard in self.shards if with_indexes and shard.index]
        self._mask_seals = [shard.mask and Seal(shard.mask) for shard in self.shards]
        self.has_mask = any(self._mask_seals)
        self.touched: list[Path] = []  # since whoever reads this list last emptied it

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [self._read_shard(number, first, last - first) for number, first, last in self._spans(start, stop)]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        parts = [np.zeros(0, np.int64)]
        for number, first, last in self._spans(start, stop):
            shard = self.shards[number]
            assert shard.index is not None
            with self._index_seals[number].open() as file:
                try:
                    parts.append(self._starts[number] + shard.index.document_starts(file, first, last))
                except ValueError as error:
                    raise damaged(shard.path, error) from None
        return np.concatenate(parts)

    def counted(self, start: int, stop: int) -> np.ndarray:
        parts = [np.zeros(0, bool)]
        for number, first, last in self._spans(start, stop):
            if seal := self._mask_seals[number]:
                with seal.open() as file:
                    parts.append(np.frombuffer(os.pread(file.fileno(), last - first, first), np.uint8) > 0)
            else:
                parts.append(np.ones(last - first, bool))
        return np.concatenate(parts)

    def part(self, number: int) -> "StreamPart":
        """One shard's tokens."""
        return StreamPart(self, self._starts[number], self._starts[number + 1])

    @cached_property
    def samples(self) -> list[tuple[int, str]]:
        """Each shard's length and a digest of sampled tokens. None is given where they are bad and must be mended."""
        found = []
        for shard, seal in zip(self.shards, self._seals, strict=True):
            with seal.open() as file:
                tokens = np.frombuffer(seal.samples(file), shard.dtype)
            found.append((shard.length, f"{shard.dtype.str} {seal.digest}" if self._are_valid(tokens) else ""))
        return found

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The shards that a span meets, each with its own part."""
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[number + 1])
            yield number, start - self._starts[number], end - self._starts[number]
            start = end

    def _are_valid(self, tokens: np.ndarray) -> bool:
        return int(tokens.max()) < self._vocab_size and (tokens.dtype.kind == "u" or tokens.min() >= 0)

    def _read_shard(self, number: int, first: int, count: int) -> np.ndarray:
        shard, seal = self.shards[number], self._seals[number]
        with seal.open() as file:
            tokens = _read_from(file, shard, first, count)
        if seal.was_touched:
            seal.was_touched = False
            self.touched.append(shard.path)
        if not self._are_valid(tokens):
            where = int(np.argmax((tokens >= self._vocab_size) | (tokens < 0)))
            raise InputError(
                f"{shard.path} holds token {tokens[where]} at position {first + where}, outside "
                f"model.vocab_size={self._vocab_size}; use the model's tokenizer, or raise model.vocab_size"
            )
        return tokens


class ArrayStream:
    has_mask = False

    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop].astype(np.int32)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The built-in corpora have no index; their end token says the same."""
        before = max(0, start - 1)
        return before + 1 + np.flatnonzero(self._tokens[before : max(0, stop - 1)] == BYTES_EOD)

    def counted(self, start: int, stop: int) -> np.ndarray:
        return np.ones(stop - start, bool)


class StreamPart:
    def __init__(self, whole: TokenStream, start: int, stop: int) -> None:
        self.whole, self._start, self._stop = whole, start, stop
        self.has_mask = whole.has_mask

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.whole.read(self._start + start, self._start + stop)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        return self.whole.document_starts(self._start + start, self._start + stop) - self._start

    def counted(self, start: int, stop: int) -> np.ndarray:
        return self.whole.counted(self._start + start, self._start + stop)

    def within(self, edges: np.ndarray) -> np.ndarray:
        """Of the whole stream's document edges, those of the documents that lie wholly in this part."""
        return edges[(self._start <= edges) & (edges <= self._stop)] - self._start


def read_tokens(shard: Shard, first: int, count: int) -> np.ndarray:
    with Seal(shard.path).open() as file:
        return _read_from(file, shard, first, count)


def _read_from(file: BinaryIO, shard: Shard, first: int, count: int) -> np.ndarray:
    """A plain read: on a mapped file that shrinks or whose server is lost, the process would die of SIGBUS."""
    width = shard.dtype.itemsize
    return np.frombuffer(os.pread(file.fileno(), count * width, shard.offset + first * width), shard.dtype, count)


def fingerprint(stream: TokenStream) -> str:
    """The length and evenly spread samples: the same cost at any size, and blind to file names and formats."""
    digest = hashlib.sha256(str(len(stream)).encode())
    last_start = max(0, len(stream) - _PROBE_TOKENS)
    for probe in range(_FINGERPRINT_PROBES):
        start = last_start * probe // (_FINGERPRINT_PROBES - 1)
        stop = min(len(stream), start + _PROBE_TOKENS)
        digest.update(stream.read(start, stop).tobytes())
        if stream.has_mask:
            digest.update(stream.counted(start, stop).tobytes())
    return digest.hexdigest()[:32]

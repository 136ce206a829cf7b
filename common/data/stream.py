"""Shards as one stream of tokens."""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data.pairs import counted_in, parts_in
from common.data.shards import Shard
from common.data.tokenizer import BYTES_EOD
from common.errors import InputError
from common.files import in_blocks, reading

_FINGERPRINT_PROBES, _PROBE_TOKENS = 64, 256  # of a stream
_SAMPLES, _SAMPLE_BYTES = 4, 2**14  # of a file
_BLOCK_TOKENS = 2**22


class _WatchedFile:
    """Notices a change during the run. Every read compares the inode and times; if they have moved, samples decide.

    That lets a run outlive a `touch`, with which people keep files on a scratch disk, or a copy of the same file.
    """

    def __init__(self, path: Path, offset: int = 0, touched: list[Path] | None = None) -> None:
        """The path is added to `touched` when it has a new time stamp and the same samples."""
        self._path, self._offset, self._touched = path, offset, touched
        with reading(path), path.open("rb", buffering=0) as file:
            self._stamp, self.digest = self._stamp_of(file), self._digest_of(file)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with io.FileIO(self._path) as file:
                yield file
                if (stamp := self._stamp_of(file)) != self._stamp:  # after the read, so that none slips through
                    if stamp[0] != self._stamp[0] or self._digest_of(file) != self.digest:
                        raise ValueError
                    self._stamp = stamp
                    if self._touched is not None:
                        self._touched.append(self._path)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "its content is no longer the same"
            raise InputError(f"{self._path} changed or vanished during the run ({reason}); restore it") from None

    def read(self, dtype: np.dtype, first: int, count: int) -> np.ndarray:
        """A plain read: on a mapped file that shrinks or whose server is lost, the process would die of SIGBUS."""
        with self.open() as file:
            content = os.pread(file.fileno(), count * dtype.itemsize, self._offset + first * dtype.itemsize)
            return np.frombuffer(content, dtype, count)

    def _stamp_of(self, file: BinaryIO) -> tuple[int, ...]:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _digest_of(self, file: BinaryIO) -> str:
        return hashlib.sha256(sampled_bytes(file, self._offset)).hexdigest()[:16]


class TokenStream(ABC):
    """Tokens by their place. A part of a stream is a stream too, and counts places from its own start."""

    shards: Sequence[Shard] = ()  # of the whole stream
    has_mask = has_pairs = False

    def __init__(self, length: int) -> None:
        self.whole = self
        self.span = range(length)  # its places in the whole
        self.touched: list[Path] = []  # shards with a new time stamp, since whoever reads this list last emptied it

    def __len__(self) -> int:
        return len(self.span)

    @cached_property
    def samples(self) -> list[tuple[int, str]]:
        """Each shard's length and a digest of sampled tokens. None is given where they are bad and must be mended."""
        return []

    def between(self, start: int, stop: int) -> "TokenStream":
        part = copy(self)
        part.span = self.span[start:stop]
        return part

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...

    @abstractmethod
    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """By the index: the places from `start` up to `stop` at which a document begins."""

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Whether each of those tokens counts as a target."""
        return counted_in(self.mask(start, stop))

    def parts(self, start: int, stop: int) -> np.ndarray:
        """Of pairs: whether each of those tokens is in the prompt, the chosen answer or the rejected one."""
        return parts_in(self.mask(start, stop))

    def mask(self, start: int, stop: int) -> np.ndarray:
        """A byte for each token, which says both."""
        return np.ones(stop - start, np.uint8)


class ShardStream(TokenStream):
    """Maps nothing and holds no file open, so memory stays flat however much has been read."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int, with_indexes: bool = False) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self._starts = [0, *accumulate(shard.length for shard in self.shards)]
        super().__init__(self._starts[-1])
        self._vocab_size = vocab_size
        self._files = [_WatchedFile(shard.path, shard.offset, self.touched) for shard in self.shards]
        self._indexes = [_WatchedFile(shard.index.path) for shard in self.shards if with_indexes and shard.index]
        self._masks = [shard.mask and _WatchedFile(shard.mask) for shard in self.shards]
        self.has_mask = any(self._masks)
        self.has_pairs = any(shard.has_pairs for shard in self.shards)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [self._read_shard(*span) for span in self._spans(start, stop)]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        parts = [np.zeros(0, np.int64)]
        for number, first, count in self._spans(start, stop):
            index = self.shards[number].index
            assert index is not None
            with self._indexes[number].open() as file:
                parts.append(self._starts[number] + index.document_starts(file, first, first + count))
        return np.concatenate(parts) - self.span.start

    def mask(self, start: int, stop: int) -> np.ndarray:
        parts = [np.zeros(0, np.uint8)]
        for number, first, count in self._spans(start, stop):
            file = self._masks[number]
            mask = file.read(np.dtype(np.uint8), first, count) if file else np.ones(count, np.uint8)
            parts.append(mask if self.shards[number].has_pairs else np.minimum(mask, 1))
        return np.concatenate(parts)

    def part(self, number: int) -> TokenStream:
        """One shard's tokens."""
        return self.whole.between(self._starts[number], self._starts[number + 1])

    @cached_property
    def samples(self) -> list[tuple[int, str]]:
        found = []
        for shard, watched in zip(self.shards, self._files, strict=True):
            with watched.open() as file:
                tokens = np.frombuffer(sampled_bytes(file, shard.offset), shard.dtype)
            found.append((shard.length, f"{shard.dtype.str} {watched.digest}" if self._are_valid(tokens) else ""))
        return found

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The shards that a span meets, each with its own first token and count."""
        start, stop = self.span.start + start, self.span.start + stop
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[number + 1])
            yield number, start - self._starts[number], end - start
            start = end

    def _are_valid(self, tokens: np.ndarray) -> bool:
        return int(tokens.max()) < self._vocab_size and (tokens.dtype.kind == "u" or tokens.min() >= 0)

    def _read_shard(self, number: int, first: int, count: int) -> np.ndarray:
        shard = self.shards[number]
        tokens = self._files[number].read(shard.dtype, first, count)
        if not self._are_valid(tokens):
            where = int(np.argmax((tokens >= self._vocab_size) | (tokens < 0)))
            raise InputError(
                f"{shard.path} holds token {tokens[where]} at position {first + where}, outside "
                f"model.vocab_size={self._vocab_size}; use the model's tokenizer, or raise model.vocab_size"
            )
        return tokens


class ArrayStream(TokenStream):
    """A built-in corpus."""

    def __init__(self, tokens: np.ndarray) -> None:
        super().__init__(len(tokens))
        self._tokens = tokens

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[self.span.start :][start:stop].astype(np.int32)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """It has no index; its end token says the same."""
        before = max(0, start - 1)
        return before + 1 + np.flatnonzero(self.read(before, max(0, stop - 1)) == BYTES_EOD)


def blocks(stream: TokenStream, most: int) -> Iterator[tuple[int, np.ndarray]]:
    """Its first `most` tokens, a few megabytes at a time, each block with its place."""
    return ((start, stream.read(start, stop)) for start, stop in in_blocks(min(len(stream), most), _BLOCK_TOKENS))


def sampled_bytes(file: BinaryIO, offset: int) -> bytes:
    """All of a small file; of a large one its two ends and stretches between. They cut no token in two."""
    size = os.fstat(file.fileno()).st_size - offset
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return os.pread(file.fileno(), max(0, size), offset)
    starts = [(size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1) // 8 * 8 for sample in range(_SAMPLES)]
    return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset + start) for start in starts)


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
        if stream.has_pairs:
            digest.update(stream.parts(start, stop).tobytes())
    return digest.hexdigest()[:32]

"""Shards as one stream of tokens."""

import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from common.data.shards import Shard
from common.errors import InputError

_FINGERPRINT_PROBES = 64
_PROBE_TOKENS = 256


class TokenStream(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> np.ndarray: ...


class ShardStream:
    """Maps only the pages of each read, so memory and open files stay flat however much has been read."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int) -> None:
        self.shards = [shard for shard in shards if shard.length]
        self._starts = [0, *accumulate(shard.length for shard in self.shards)]
        self._vocab_size = vocab_size

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            count = min(stop, self._starts[index + 1]) - start
            parts.append(self._read_shard(self.shards[index], start - self._starts[index], count))
            start += count
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _read_shard(self, shard: Shard, first: int, count: int) -> np.ndarray:
        begin = shard.offset + first * shard.dtype.itemsize
        lead = begin % mmap.ALLOCATIONGRANULARITY
        size = lead + count * shard.dtype.itemsize
        try:
            with shard.path.open("rb", buffering=0) as file:
                pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=begin - lead)
        except (OSError, ValueError) as error:
            raise InputError(f"{shard.path} changed or vanished during the run ({error}); restore it") from None
        tokens = np.frombuffer(pages, shard.dtype, count, lead)
        if tokens.max() >= self._vocab_size or tokens.min() < 0:
            where = int(np.argmax((tokens >= self._vocab_size) | (tokens < 0)))
            raise InputError(
                f"{shard.path} holds token {tokens[where]} at position {first + where}, outside "
                f"model.vocab_size={self._vocab_size}; use the model's tokenizer, or raise model.vocab_size"
            )
        return tokens


class ArrayStream:
    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop].astype(np.int32)


def fingerprint(stream: TokenStream) -> str:
    """The length and evenly spread samples: the same cost at any size, and blind to file names and formats."""
    digest = hashlib.sha256(str(len(stream)).encode())
    last_start = max(0, len(stream) - _PROBE_TOKENS)
    for probe in range(_FINGERPRINT_PROBES):
        start = last_start * probe // (_FINGERPRINT_PROBES - 1)
        digest.update(stream.read(start, min(len(stream), start + _PROBE_TOKENS)).tobytes())
    return digest.hexdigest()[:32]

"""Shards as one stream of tokens."""

import hashlib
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
    """Maps nothing and holds no file open, so memory stays flat however much has been read."""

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
        tokens = read_tokens(shard, first, count)
        if int(tokens.max()) >= self._vocab_size or (shard.dtype.kind == "i" and tokens.min() < 0):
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


class StreamPart:
    def __init__(self, whole: TokenStream, start: int, stop: int) -> None:
        self._whole, self._start, self._stop = whole, start, stop

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._whole.read(self._start + start, self._start + stop)


def read_tokens(shard: Shard, first: int, count: int) -> np.ndarray:
    """A plain read: on a mapped file that shrinks or whose server is lost, the process would die of SIGBUS."""
    try:
        with shard.path.open("rb") as file:
            file.seek(shard.offset + first * shard.dtype.itemsize)
            return np.frombuffer(file.read(count * shard.dtype.itemsize), shard.dtype, count)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is shorter now"
        raise InputError(f"{shard.path} changed or vanished during the run ({reason}); restore it") from None


def fingerprint(stream: TokenStream) -> str:
    """The length and evenly spread samples: the same cost at any size, and blind to file names and formats."""
    digest = hashlib.sha256(str(len(stream)).encode())
    last_start = max(0, len(stream) - _PROBE_TOKENS)
    for probe in range(_FINGERPRINT_PROBES):
        start = last_start * probe // (_FINGERPRINT_PROBES - 1)
        digest.update(stream.read(start, min(len(stream), start + _PROBE_TOKENS)).tobytes())
    return digest.hexdigest()[:32]

"""A run's data once it is open: its sources, and what a run asks about them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import numpy as np

from common.data.meanings import ShardsOfTokenizer
from common.data.order import shares_of
from common.data.packing import Packing
from common.data.shards import Shard
from common.data.stream import TokenStream, fingerprint
from common.data.tokenizer import Tokenizer
from common.errors import InputError

_MOST_SPANS, _MOST_TOKENS = 2**14, 2**28  # that are searched for a target


@dataclass(frozen=True)
class Source:
    name: str
    stream: TokenStream
    share: Fraction  # of the windows; a corpus's shares add up to 1
    packing: Packing | None = None  # None: its windows are cut from the stream

    @property
    def pairs(self) -> int:
        """With those that fit no window."""
        return len(self.packing.starts) + self.packing.too_long if self.packing and self.stream.has_pairs else 0

    def windows(self, seq_len: int) -> int:
        """In one epoch."""
        return self.packing.windows if self.packing else (len(self.stream) - 1) // seq_len

    def has_targets(self, seq_len: int) -> bool:
        """Stops at the first that counts. Of a huge source it tries an even sample of the documents or windows."""
        if not self.stream.has_mask:
            return True
        spans = len(self.packing.starts) if self.packing else self.windows(seq_len)
        tried = min(spans, _MOST_SPANS, _MOST_TOKENS // seq_len)
        for span in np.linspace(0, spans - 1, tried).round().astype(np.int64).tolist():
            start = int(self.packing.starts[span]) if self.packing else span * seq_len
            length = int(self.packing.lengths[span]) if self.packing else seq_len + 1
            if self.stream.counted(start + 1, start + length).any():  # nothing predicts the first token
                return True
        return False


@dataclass(frozen=True)
class Corpus:
    train: tuple[Source, ...]
    val: tuple[Source, ...] | None
    fingerprint: str  # of the training tokens and their shares
    eod_id: int | None
    tokenizer: str | None  # "bytes", a Hub name or a path, where the data says what made it
    warnings: tuple[str, ...] = ()
    by_tokenizer: tuple[ShardsOfTokenizer, ...] = ()  # the shards that say what made them, the largest tokenizer first
    by_index: bool = False  # whether the .idx files say where documents end
    too_long: str = "auto"

    @property
    def has_mask(self) -> bool:
        """Whether it holds conversations or pairs."""
        return any(source.stream.has_mask for source in self._sources)

    @property
    def has_pairs(self) -> bool:
        """If any source has, all hold nothing else."""
        return any(source.stream.has_pairs for source in self._sources)

    def pairs_before(self, source: Source) -> int:
        """The prepared pairs of the training sources before this one."""
        earlier = takewhile(lambda other: other is not source, self.train)
        return sum(shard.index.documents for shard in shards_of(earlier) if shard.index)

    @cached_property
    def all_targets_count(self) -> bool:
        return not self.has_mask and not any(source.packing for source in self._sources)

    @property
    def turn_end_id(self) -> int | None:
        recorded = (shard.provenance.turn_end_id for shard in shards_of(self.train) if shard.provenance)
        return next((token for token in recorded if token is not None), None)

    def fingerprint_under(self, weights: Sequence[float]) -> str:
        """As it was, or would be, with other weights for the same sources."""
        if len(weights) != len(self.train) or shares_of(weights) == [source.share for source in self.train]:
            return self.fingerprint
        pairs = zip(self.train, shares_of(weights), strict=True)
        return fingerprint_of([replace(source, share=share) for source, share in pairs])

    def own_tokenizer(self) -> Tokenizer | None:
        """The one that made the data. Where several did, the largest, which must read the others' ids as they do."""
        if not self.by_tokenizer or (largest := self.by_tokenizer[0].tokenizer) is None:
            return None
        if clash := self.clash_with(largest):
            raise InputError(
                f"the shards were made with different tokenizers, and {self.by_tokenizer[0].provenance.tokenizer} "
                f"does not fit all: {clash}. Prepare all with the same --tokenizer"
            )
        return largest

    def clash_with(self, tokenizer: Tokenizer) -> str | None:
        """In words, an id in the data that this tokenizer would misread."""
        return next(filter(None, (shards.clash_with(tokenizer) for shards in self.by_tokenizer)), None)

    @property
    def shard_samples(self) -> list[tuple[int, str]]:
        """Of the training shards. The fingerprint's samples are too few to meet each of many shards."""
        return [sample for source in self.train for sample in source.stream.samples]

    def replaced_shard(self, earlier: Sequence[Sequence[object]]) -> Path | None:
        """One whose tokens differ from those of `earlier` samples. Shards that were cut anew cannot be compared."""
        now = self.shard_samples
        if [length for length, _ in earlier] != [length for length, _ in now]:
            return None
        for shard, (_, before), (_, digest) in zip(shards_of(self.train), earlier, now, strict=True):
            if str(before).startswith(shard.dtype.str) and digest not in ("", before):
                return shard.path
        return None

    def take_touched(self) -> list[Path]:
        """The shards that were found with a new time stamp since the last call."""
        return [source.stream.touched.pop() for source in self._sources for _ in range(len(source.stream.touched))]

    @cached_property
    def _sources(self) -> tuple[Source, ...]:
        return self.train + (self.val or ())


def shards_of(sources: Iterable[Source]) -> list[Shard]:
    return [shard for source in sources for shard in source.stream.shards]


def fingerprint_of(sources: list[Source]) -> str:
    if len(sources) == 1:
        return fingerprint(sources[0].stream)
    parts = " ".join(f"{fingerprint(source.stream)}:{source.share}" for source in sources)
    return hashlib.sha256(parts.encode()).hexdigest()[:32]

"""Whether the ids in shards mean to another tokenizer what they meant to the one that made them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.data.provenance import Provenance
from common.data.stream import TokenStream, blocks
from common.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from common.errors import InputError
from common.wording import count_of

SCAN_TOKENS = 2**32


class RecordedShard(NamedTuple):
    """One that says what made it."""

    path: Path
    provenance: Provenance
    tokens: TokenStream


@dataclass(frozen=True)
class ShardsOfTokenizer:
    """The shards that one tokenizer made."""

    shards: Sequence[RecordedShard]

    @property
    def provenance(self) -> Provenance:
        return self.shards[0].provenance

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """From a copy beside the shards, once its content is seen to be right. None if they have moved without it."""
        if self.provenance.tokenizer == BYTES:
            return load_tokenizer(BYTES)
        for path, provenance, _ in self.shards:
            if provenance.tokenizer_copy and (copy := path.absolute().parent / provenance.tokenizer_copy).is_dir():
                tokenizer = load_tokenizer(copy, "the shards' tokenizer")
                if not _has_made(tokenizer, provenance):
                    raise InputError(f"{copy} is not the tokenizer that made {path}; restore it, or prepare that again")
                return tokenizer
        return None

    def clash_with(self, other: Tokenizer) -> str | None:
        """In words, an id in these shards to which `other` gives another meaning. One that it lacks is no clash."""
        if self.tokenizer is None:
            is_alike = other.digest == self.provenance.tokenizer_digest
            return None if is_alike else f"its vocabulary is not that of {self.shards[0].path}"
        ours, theirs = self.tokenizer.vocabulary(), other.vocabulary()
        differing = [number for number, token in ours.items() if theirs.get(number, token) != token]
        if not differing:
            return None
        budget = SCAN_TOKENS
        for path, _, stream in self.shards:
            if (used := _first_use(stream, differing, budget)) is not None:
                return f"id {used} in {path} stands for {ours[used][:80]!r}, which it reads as {theirs[used][:80]!r}"
            budget -= len(stream)
            if budget < 0:
                ids = count_of(len(differing), "id", ",")
                return f"{ids} would be read otherwise, and only the first {SCAN_TOKENS:,} tokens are searched"
        return None


def _has_made(tokenizer: Tokenizer, provenance: Provenance) -> bool:
    if provenance.vocabulary_digest:
        return tokenizer.vocabulary_digest == provenance.vocabulary_digest
    return (tokenizer.digest, tokenizer.vocab_size) == (provenance.tokenizer_digest, provenance.vocab_size)


def by_tokenizer(shards: Sequence[RecordedShard]) -> tuple[ShardsOfTokenizer, ...]:
    """The largest tokenizer first: it may be the others with tokens added."""
    groups: dict[object, list[RecordedShard]] = {}
    for shard in shards:
        # An older record does not cover the added tokens, so there only the name tells two tokenizers apart.
        identity = shard.provenance.vocabulary_digest or (shard.provenance.tokenizer, shard.provenance.vocab_size)
        groups.setdefault(identity, []).append(shard)
    return tuple(sorted(map(ShardsOfTokenizer, groups.values()), key=lambda group: -group.provenance.vocab_size))


def _first_use(stream: TokenStream, ids: Collection[int], most: int) -> int | None:
    is_wanted = np.zeros(max(ids) + 2, bool)
    is_wanted[list(ids)] = True
    for _, block in blocks(stream, most):
        if (found := is_wanted.take(block, mode="clip")).any():
            return int(block[found.argmax()])
    return None

"""The batch as a function of the step, so that a resume reads no earlier batch and every mesh sees the same data.

A source is one stream of tokens, cut into windows of `seq_len`. From a step to its tokens:

1. The step and the saved `Cursor` give how many windows were read before it.
2. `Mixture` says how many of those, and of this step's, fall to each source. Where the weights change, a new mixture
   starts from the counts that the old one had reached, so every source goes on from where it was.
3. A source's `n`th window is at place `n % windows` of epoch `n // windows`.
4. With `shuffle`, a permutation keyed by the seed, the source and the epoch turns that place into a window.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from common.config.schedule import Stretch, stretches
from common.config.schema import Config, DataConfig, Phase
from common.data.order import Mixture, permute, shares_of
from common.data.packing import packs_whole
from common.data.pairs import documents_of, is_one_pair
from common.data.sources import Corpus, Source
from common.errors import InputError
from common.mesh.ring_plan import PROMPT
from common.step.batch import Batch


@dataclass(frozen=True)
class Cursor:
    """A place in the data: all that a checkpoint needs to go on reading."""

    windows: int = 0  # read so far, over all sources and epochs
    first_tokens: tuple[int, ...] = ()  # where each source's first epoch began, after a change of seq_len
    order: int = 0  # how many fresh shuffles came before this one
    before: tuple[int, ...] = ()  # by source, the windows read under earlier weights
    weights: tuple[float, ...] = ()  # those since then; none: data.weights
    credit: int = 0  # added to `windows` for train.epochs: more from an earlier order, fewer for a rollback

    def __post_init__(self) -> None:
        for name in ("first_tokens", "before", "weights"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON brings them back as lists

    def trained(self, seq_len: int) -> int:
        """The windows that count towards train.epochs."""
        return self.windows + self.credit + sum(self.first_tokens) // seq_len

    def shares(self, corpus: Corpus) -> list[Fraction]:
        return shares_of(self.weights) if self.weights else [source.share for source in corpus.train]

    def read_by_source(self, corpus: Corpus) -> list[int]:
        since = Mixture(self.shares(corpus)).counts(self.windows - sum(self.before))
        return [sum(counts) for counts in zip_longest(self.before, since, fillvalue=0)]

    def under(self, weights: tuple[float, ...], corpus: Corpus) -> "Cursor":
        """The same place, to go on from under these weights."""
        if not weights or shares_of(weights) == self.shares(corpus):
            return self
        return replace(self, before=tuple(self.read_by_source(corpus)), weights=weights)


class _Phase(NamedTuple):
    """Steps with one batch size and one mixture."""

    first_step: int
    rows: int
    cursor: Cursor  # at the first
    mixture: Mixture

    def cursor_at(self, step: int) -> Cursor:
        return replace(self.cursor, windows=self.cursor.windows + (step - self.first_step) * self.rows)


class Loader:
    def __init__(
        self,
        corpus: Corpus,
        data: DataConfig,
        seed: int,
        batch_tokens: int,
        first_step: int,
        cursor: Cursor,
        phases: tuple[Phase, ...] = (),
        epochs: float | None = None,
    ) -> None:
        self._last = sys.maxsize  # the cursor's windows at the end of the epochs
        if epochs:
            left = windows_of_epochs(corpus, data, epochs) - cursor.trained(data.seq_len)
            self._last = cursor.windows + max(0, left)
        self._corpus = corpus
        self._data = data
        self._walks = _walks(corpus, data, seed, cursor)
        self._phases: list[_Phase] = []
        for stretch in stretches(phases, Stretch(first_step, sys.maxsize, batch_tokens, data.weights)):
            cursor = cursor.under(stretch.weights, corpus)
            rows = stretch.batch_tokens // data.seq_len
            self._phases.append(_Phase(stretch.first, rows, cursor, Mixture(cursor.shares(corpus))))
            cursor = self._phases[-1].cursor_at(stretch.stop)

    @classmethod
    def of(cls, corpus: Corpus, config: Config, first_step: int, cursor: Cursor) -> "Loader":
        train = config.train
        batch_tokens = train.global_batch_tokens
        return cls(corpus, config.data, config.run.seed, batch_tokens, first_step, cursor, train.phases, train.epochs)

    def cursor_at(self, step: int) -> Cursor:
        """As the step before leaves it."""
        cursor = self._phase_of(step - 1).cursor_at(step)
        return replace(cursor, windows=min(cursor.windows, self._last))

    def batch(self, step: int) -> Batch:
        """Where the epochs end within the step, its other rows are padding."""
        rows = self._windows(step)
        return read_rows(self._corpus, self._data, rows, padding=self._phase_of(step).rows - len(rows))

    def records(self, step: int) -> list[list[int]]:
        """For each row of a step of pairs, its pairs' places among the prepared ones, through all of data.train."""
        rows = []
        for source, start in self._windows(step):
            assert source.packing is not None
            before = self._corpus.pairs_before(source)
            rows.append([before + record for record in source.packing.records_in(start // self._data.seq_len)])
        return rows + [[] for _ in range(self._phase_of(step).rows - len(rows))]

    def notices(self, step: int) -> list[str]:
        """What a user should hear about the data of this step."""
        repeating = [walk.source for walk, first, stop in self._spans(step) if first <= walk.in_first_epoch < stop]
        names = ["the training data" if len(self._walks) == 1 else f"source {source.name}" for source in repeating]
        notices = [f"{name} starts to repeat: its first epoch is over" for name in names]
        if touched := self._corpus.take_touched():
            others = f" and {len(touched) - 1} more" if len(touched) > 1 else ""
            notices.append(f"{touched[0]}{others} got a new time stamp; the size and sampled tokens are the same")
        return notices

    def _windows(self, step: int) -> list[tuple[Source, int]]:
        windows = [(walk, index) for walk, first, stop in self._spans(step) for index in range(first, stop)]
        starts = _first_tokens(windows) if windows else []
        return [(walk.source, start) for (walk, _), start in zip(windows, starts, strict=True)]

    def _spans(self, step: int) -> list[tuple["_Walk", int, int]]:
        """The sources of this step, each with how many of its windows have been read before the step and after it."""
        phase = self._phase_of(step)
        earlier = phase.cursor.before or (0,) * len(self._walks)
        first = phase.cursor_at(step).windows - sum(earlier)
        rows = min(phase.rows, self._last - phase.cursor_at(step).windows)
        spans = phase.mixture.spans(first, first + rows) if rows > 0 else []
        return [(self._walks[source], earlier[source] + a, earlier[source] + b) for source, a, b in spans]

    def _phase_of(self, step: int) -> _Phase:
        return self._phases[max(0, bisect_right(self._phases, step, key=lambda phase: phase.first_step) - 1)]


def windows_of_epochs(corpus: Corpus, data: DataConfig, epochs: float) -> int:
    an_epoch = sum(source.windows(data.seq_len) for source in corpus.train)
    return max(1, math.floor(round(epochs * an_epoch, 6)))


def carry_cursor(
    corpus: Corpus, cursor: Cursor, before: DataConfig, seed_before: int, now: DataConfig, seed: int
) -> tuple[Cursor, str | None]:
    """Where a resume under other settings goes on in the same data, and what to say about it."""
    if before.weights != now.weights and not cursor.weights:
        cursor = replace(cursor, weights=before.weights)
    credit = cursor.trained(before.seq_len) * before.seq_len // now.seq_len
    if _order_of(corpus, before, seed_before) != _order_of(corpus, now, seed):
        cause = "data.seq_len, data.shuffle or run.seed changed"
        if packs_whole(before, corpus.has_mask) or packs_whole(now, corpus.has_mask):
            cause = "the documents are packed or ordered in another way"
        notice = f"{cause}, so the data starts a fresh order and may repeat tokens already seen"
        return Cursor(order=cursor.order + 1, credit=credit), notice
    if before.seq_len == now.seq_len:
        return cursor, None
    read = cursor.read_by_source(corpus)
    tokens = tuple(_first_tokens(list(zip(_walks(corpus, before, seed, cursor), read, strict=True))))
    moved = Cursor(first_tokens=tokens, order=cursor.order, credit=credit - sum(tokens) // now.seq_len)
    listed = " and ".join(f"{token:,}" for token in tokens)
    return moved, f"data.seq_len changed; the data goes on at token {listed}"


def _order_of(corpus: Corpus, data: DataConfig, seed: int) -> tuple[object, ...]:
    """All that decides it. A stream that is not shuffled has one order, whatever the length."""
    shuffled = (data.seq_len, seed) if data.shuffle else None
    if not packs_whole(data, corpus.has_mask):
        return (shuffled,)
    return shuffled, data.seq_len, data.too_long, data.boundaries == "token", corpus.has_pairs and data.share_prompts


def read_rows(corpus: Corpus, data: DataConfig, windows: Sequence[tuple[Source, int]], padding: int = 0) -> Batch:
    """Each window is given by its source and its first token. A packed one's is its number times `seq_len`."""
    rows, seq_len = len(windows) + padding, data.seq_len
    if corpus.all_targets_count and not padding:
        tokens = np.stack([source.stream.read(start, start + seq_len + 1) for source, start in windows])
        return _with_documents(corpus, tokens, windows) if data.document_mask else Batch(tokens)
    tokens, documents, answers = np.zeros((3, rows, seq_len + 1), np.int32)
    is_target = np.zeros(tokens.shape, bool)
    filled = np.zeros(rows, np.int32)
    for row, (source, start) in enumerate(windows):
        place = document = 0
        for ids, counted, answer in _contents(source, start, data):
            at = np.s_[row, place : place + len(ids)]
            tokens[at], is_target[at], answers[at], documents[at] = ids, counted, answer, document
            is_target[row, place] = False  # nothing predicts a document's first token
            place, document = place + len(ids), document + 1
        documents[row, place:] = document  # the padding is one more
        filled[row] = min(place, seq_len)
        if data.document_mask and not source.packing:
            alone = _with_documents(corpus, tokens[[row]], [(source, start)])
            assert alone.documents is not None
            documents[row, :-1] = alone.documents[0]
    return Batch(
        tokens,
        documents[:, :-1].copy() if data.document_mask else None,
        is_target[:, 1:].copy(),
        filled,
        answers=answers[:, :-1].copy() if corpus.has_pairs else None,
    )


def _contents(source: Source, start: int, data: DataConfig) -> Iterator[tuple[np.ndarray, ...]]:
    """Each document of a packed window, or another window whole: its ids, which count, and its `Batch.answers`."""
    pieces = source.packing.pieces(start // data.seq_len) if source.packing else [(start, data.seq_len + 1)]
    for number, (first, length) in enumerate(pieces):
        ids, counted = source.stream.read(first, first + length), source.stream.counted(first, first + length)
        if not source.stream.has_pairs:
            yield ids, counted, np.zeros_like(ids)
            continue
        parts = source.stream.parts(first, first + length)
        if not is_one_pair(parts):
            raise InputError(f"a mask in {source.name} is damaged, or is another shard's; copy or prepare it again")
        answers = np.where(parts == PROMPT, 0, 2 * number + parts.astype(np.int32))
        for places in documents_of(parts, data.share_prompts):
            yield ids[places], counted[places], answers[places]


def _with_documents(corpus: Corpus, tokens: np.ndarray, windows: Sequence[tuple[Source, int]]) -> Batch:
    if not corpus.by_index:
        return Batch.of(tokens, corpus.eod_id)
    seq_len = tokens.shape[1] - 1
    starts = [source.stream.document_starts(start + 1, start + seq_len) - start for source, start in windows]
    return Batch.cut_at(tokens, starts)


@dataclass(frozen=True)
class _Walk:
    """The endless sequence of one source's windows."""

    source: Source
    seq_len: int
    first_token: int
    shuffle_key: tuple[int, ...] | None

    @cached_property
    def per_epoch(self) -> int:
        return self.source.windows(self.seq_len)

    @cached_property
    def in_first_epoch(self) -> int:
        if self.source.packing:
            return self.per_epoch
        return (len(self.source.stream) - 1 - self.first_token) // self.seq_len

    def locate(self, index: int) -> tuple[int, int]:
        """The epoch of that window of the sequence, and its place in the epoch."""
        if index >= self.in_first_epoch:
            index += self.per_epoch - self.in_first_epoch
        return divmod(index, self.per_epoch)


def _first_tokens(windows: Sequence[tuple[_Walk, int]]) -> list[int]:
    """Each window is given by its walk and its number in it."""
    walks = [walk for walk, _ in windows]
    epochs, places = zip(*(walk.locate(index) for walk, index in windows), strict=True)
    keys = [(*walk.shuffle_key, epoch) for walk, epoch in zip(walks, epochs, strict=True) if walk.shuffle_key]
    if keys:
        places = tuple(permute(np.array(places), [walk.per_epoch for walk in walks], keys).tolist())
    return [
        place * walk.seq_len + (walk.first_token if epoch == 0 else 0)
        for walk, epoch, place in zip(walks, epochs, places, strict=True)
    ]


def _walks(corpus: Corpus, data: DataConfig, seed: int, cursor: Cursor) -> list[_Walk]:
    first_tokens = cursor.first_tokens or (0,) * len(corpus.train)
    return [
        _Walk(source, data.seq_len, first_token, (seed, cursor.order, number) if data.shuffle else None)
        for number, (source, first_token) in enumerate(zip(corpus.train, first_tokens, strict=True))
    ]

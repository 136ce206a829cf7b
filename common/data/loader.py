"""The batch as a function of the step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.config.schema import DataConfig
from common.data.batch import Batch
from common.data.corpus import Corpus, whole_windows
from common.data.mixture import Source, apportion, apportion_once
from common.data.order import permute


@dataclass(frozen=True)
class Cursor:
    """A place in the data: all that a checkpoint needs to go on reading."""

    windows: int = 0  # read so far, over all sources and epochs
    first_tokens: tuple[int, ...] = ()  # where each source's first epoch began, after a change of seq_len
    order: int = 0  # how many fresh shuffles came before this one

    def __post_init__(self) -> None:
        object.__setattr__(self, "first_tokens", tuple(self.first_tokens))  # JSON brings it back as a list


class Loader:
    def __init__(
        self, corpus: Corpus, data: DataConfig, seed: int, batch_tokens: int, first_step: int, cursor: Cursor
    ) -> None:
        self._corpus, self._data = corpus, data
        self._rows = batch_tokens // data.seq_len
        self._first_step, self._cursor = first_step, cursor
        self._walks = _walks(corpus, data, seed, cursor)

    def cursor_at(self, step: int) -> Cursor:
        return replace(self._cursor, windows=self._cursor.windows + (step - self._first_step) * self._rows)

    def batch(self, step: int) -> Batch:
        starts = [walk.starts(first, stop) for walk, first, stop in self._turns(step)]
        return _read(self._corpus.train, starts, self._data, self._corpus.eod_id)

    def notices(self, step: int) -> list[str]:
        """What a user should hear about the data of this step."""
        repeating = [walk.source for walk, first, stop in self._turns(step) if first <= walk.in_first_epoch < stop]
        names = ["the training data" if source.share == 1 else f"source {source.name}" for source in repeating]
        return [f"{name} starts to repeat: its first epoch is over" for name in names]

    def _turns(self, step: int) -> Iterator[tuple["_Walk", int, int]]:
        """Each source, with how many of its windows have been read before this step and after it."""
        before, after = (_read_so_far(self._corpus, self.cursor_at(s)) for s in (step, step + 1))
        return zip(self._walks, before, after, strict=True)


def carry_cursor(
    corpus: Corpus, cursor: Cursor, before: DataConfig, seed_before: int, now: DataConfig, seed: int
) -> tuple[Cursor, str | None]:
    """Where a resume under other settings goes on in the same data, and what to say about it."""
    if before.shuffle or now.shuffle:
        if (before.shuffle, before.seq_len, seed_before) == (now.shuffle, now.seq_len, seed):
            return cursor, None
        notice = "data.seq_len, data.shuffle or run.seed changed, so the data starts a fresh order"
        return Cursor(order=cursor.order + 1), f"{notice} and may repeat tokens already seen"
    if before.seq_len == now.seq_len:
        return cursor, None
    places = zip(_walks(corpus, before, seed, cursor), _read_so_far(corpus, cursor), strict=True)
    tokens = tuple(int(walk.starts(read, read + 1)[0]) for walk, read in places)
    listed = " and ".join(f"{token:,}" for token in tokens)
    return Cursor(first_tokens=tokens, order=cursor.order), f"data.seq_len changed; the data goes on at token {listed}"


def validation_batches(corpus: Corpus, data: DataConfig, batch_tokens: int, batches: int) -> Iterator[Batch]:
    """The first windows of the validation data, each at most once; the last batch may be short."""
    if corpus.val is None:
        return
    rows = batch_tokens // data.seq_len
    shares = [source.share for source in corpus.val]
    available = [whole_windows(source.stream, data.seq_len) for source in corpus.val]
    for first in range(0, min(rows * batches, sum(available)), rows):
        before, after = (apportion_once(windows, shares, available) for windows in (first, first + rows))
        starts = [np.arange(*span) * data.seq_len for span in zip(before, after, strict=True)]
        yield _read(corpus.val, starts, data, corpus.eod_id)


@dataclass(frozen=True)
class _Walk:
    """The endless sequence of one source's windows."""

    source: Source
    seq_len: int
    first_token: int
    shuffle_key: tuple[int, ...] | None

    @property
    def in_first_epoch(self) -> int:
        return (len(self.source.stream) - 1 - self.first_token) // self.seq_len

    def starts(self, first: int, stop: int) -> np.ndarray:
        """The first token of windows `first` to `stop` of that sequence."""
        per_epoch = whole_windows(self.source.stream, self.seq_len)
        indices = np.arange(first, stop)
        indices[indices >= self.in_first_epoch] += per_epoch - self.in_first_epoch
        epochs, places = np.divmod(indices, per_epoch)
        if self.shuffle_key is not None:
            for epoch in np.unique(epochs):
                chosen = epochs == epoch
                places[chosen] = permute(places[chosen], per_epoch, (*self.shuffle_key, epoch))
        return places * self.seq_len + np.where(epochs == 0, self.first_token, 0)


def _walks(corpus: Corpus, data: DataConfig, seed: int, cursor: Cursor) -> list[_Walk]:
    first_tokens = cursor.first_tokens or (0,) * len(corpus.train)
    return [
        _Walk(source, data.seq_len, first_token, (seed, cursor.order, number) if data.shuffle else None)
        for number, (source, first_token) in enumerate(zip(corpus.train, first_tokens, strict=True))
    ]


def _read_so_far(corpus: Corpus, cursor: Cursor) -> list[int]:
    return apportion(cursor.windows, [source.share for source in corpus.train])


def _read(sources: Sequence[Source], starts: list[np.ndarray], data: DataConfig, eod_id: int | None) -> Batch:
    windows = [
        source.stream.read(start, start + data.seq_len + 1)
        for source, its_starts in zip(sources, starts, strict=True)
        for start in its_starts.tolist()
    ]
    return Batch.of(np.stack(windows), eod_id if data.document_mask else None)

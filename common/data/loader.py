"""The batch as a function of the step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from common.config.schema import DataConfig
from common.data.batch import Batch
from common.data.corpus import Corpus, whole_windows
from common.data.order import permute
from common.data.stream import TokenStream


@dataclass(frozen=True)
class Cursor:
    """A place in the data: all that a checkpoint needs to go on reading."""

    windows: int = 0  # read so far, over all epochs
    first_token: int = 0  # where the first epoch began; not 0 after a change of seq_len without shuffling
    order: int = 0  # how many fresh shuffles came before this one


class Loader:
    def __init__(
        self, corpus: Corpus, data: DataConfig, seed: int, batch_tokens: int, first_step: int, cursor: Cursor
    ) -> None:
        self._corpus, self._data, self._seed = corpus, data, seed
        self._rows = batch_tokens // data.seq_len
        self._first_step, self._cursor = first_step, cursor

    def cursor_at(self, step: int) -> Cursor:
        return replace(self._cursor, windows=self._cursor.windows + (step - self._first_step) * self._rows)

    def batch(self, step: int) -> Batch:
        cursor = self.cursor_at(step)
        starts = _window_starts(self._corpus.train, self._data, self._seed, cursor, self._rows)
        return _read(self._corpus.train, starts, self._data, self._corpus.eod_id)

    def notices(self, step: int) -> list[str]:
        """What a user should hear about the data of this step."""
        stream, length = self._corpus.train, self._data.seq_len
        cursor = self.cursor_at(step)
        epochs, _ = _epochs_and_places(stream, length, cursor, np.array([-1, self._rows - 1]) + cursor.windows)
        return ["the training data starts to repeat: its first epoch is over"] if epochs[0] < 1 <= epochs[1] else []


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
    token = int(_window_starts(corpus.train, before, seed, cursor, 1)[0])
    return Cursor(first_token=token), f"data.seq_len changed; the data goes on at token {token:,}"


def validation_batches(corpus: Corpus, data: DataConfig, batch_tokens: int, batches: int) -> Iterator[Batch]:
    """The first windows of the validation data; the last batch may be short."""
    if corpus.val is None:
        return
    rows = batch_tokens // data.seq_len
    total = min(rows * batches, whole_windows(corpus.val, data.seq_len))
    for first in range(0, total, rows):
        yield _read(corpus.val, np.arange(first, min(total, first + rows)) * data.seq_len, data, corpus.eod_id)


def _epochs_and_places(
    stream: TokenStream, seq_len: int, cursor: Cursor, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    per_epoch = whole_windows(stream, seq_len)
    in_first_epoch = (len(stream) - 1 - cursor.first_token) // seq_len
    return np.divmod(np.where(indices < in_first_epoch, indices, indices - in_first_epoch + per_epoch), per_epoch)


def _window_starts(stream: TokenStream, data: DataConfig, seed: int, cursor: Cursor, count: int) -> np.ndarray:
    epochs, places = _epochs_and_places(stream, data.seq_len, cursor, cursor.windows + np.arange(count))
    if data.shuffle:
        for epoch in np.unique(epochs):
            chosen = epochs == epoch
            places[chosen] = permute(places[chosen], whole_windows(stream, data.seq_len), (seed, cursor.order, epoch))
    return places * data.seq_len + np.where(epochs == 0, cursor.first_token, 0)


def _read(stream: TokenStream, starts: np.ndarray, data: DataConfig, eod_id: int | None) -> Batch:
    tokens = np.stack([stream.read(start, start + data.seq_len + 1) for start in starts.tolist()])
    return Batch.of(tokens, eod_id if data.document_mask else None)

"""Decoding on the trainer's own mesh: all of it that is not tensor arithmetic.

The prompts run through the model once, as a batch does in training, and every rank keeps the keys and values of its own
positions. From then on all ranks of a sequence run each new token through the model. In attention each looks only at
its own keys, and the ranks merge their results as a ring would. So no key moves.

A layer's cache has slots for the prompt, and then slots for new tokens, which count on the ring's first rank alone:

    | this rank's keys of the prompt | new tokens |

Under a window both parts are at most that long, and a new token takes the slot of one that has left the window.
A recurrent layer has no cache. Every rank gets the state that the prompt leaves, and carries it on.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from common.config.schema import Config
from common.mesh.layout import Layout
from common.mesh.spans import Spans, spans_of
from common.model.layers import layer_kinds, narrow_windows
from common.model.rope import rope_tables
from common.step.backend import Backend

_ROOM_STEP = 128  # caches of nearly one size share their compiled programs


class PromptShare(NamedTuple):
    """One rank's share."""

    tokens: Any  # [rows, local_length], padded at the end
    rope: Any  # [2, local_length, pairs], cosines over sines
    kept: dict[int, Any]  # by window, [rows, slots]: the key that each slot starts with
    spans: Spans | None  # for recurrent layers


class TokenShare(NamedTuple):
    """One rank's share: a token for each of its rows."""

    tokens: Any  # [rows, tp]: copies, so that each rank of tp has a token of its own
    rope: Any  # [2, rows, 1, pairs]
    slot: dict[int, Any]  # by window, where their keys go
    visible: dict[int, Any]  # by window, [rows, slots]


def resized(config: Config, layout: Layout, rows: int, length: int) -> tuple[Config, Layout]:
    """For one pass over rows that are a text each. `data.seq_len` stays, since the pipeline's stages follow from it."""
    train = replace(config.train, micro_batch_size=rows // layout.dp)
    windows = tuple(narrow_windows(config.model, length))
    layout = replace(layout, seq_len=length, by_documents=False, windows=windows, shares_prompts=False)
    return replace(config, train=train), layout


class Decoding:
    """The inputs of each pass. New token 0 is the prompt's last, so the pass over the prompts needs no logits."""

    def __init__(
        self, config: Config, layout: Layout, wide: str, prompts: Sequence[Sequence[int]], length: int, most: int
    ) -> None:
        self.config, self.layout = resized(config, layout, len(prompts), layout.padded(length))
        self._wide = wide
        self._prompts = prompts
        self._last = np.array([len(ids) - 1 for ids in prompts])
        self._room = most + -most % _ROOM_STEP
        self._windows = sorted({kind.window for kind in layer_kinds(config.model) if not kind.recurrent})

    def prompts(self, rank: int) -> PromptShare:
        mine = [np.array(self._prompts[row], np.int32) for row in self._rows(rank)]
        padded = np.stack([np.pad(ids, (0, self.layout.seq_len - len(ids))) for ids in mine])
        positions = self.layout.positions(rank)
        kept = {w: np.pad(self._kept(rank, w), [(0, 0), (0, self._new_slots(w))]) for w in self._windows}
        stops = self._last[self._rows(rank)]
        spans = spans_of(self.layout, rank, np.zeros_like(padded), stops) if self.config.model.is_recurrent else None
        return PromptShare(padded[:, positions], self._rope(positions), kept, spans)

    def new_tokens(self, rank: int, number: int, tokens: np.ndarray) -> TokenShare:
        rows = self._rows(rank)
        copies = np.repeat(tokens[rows, None].astype(np.int32), self.layout.tp, axis=1)
        slot = {w: np.array([self._prompt_slots(w) + number % self._new_slots(w)], np.int32) for w in self._windows}
        visible = {window: self._visible(rank, number, window) for window in self._windows}
        return TokenShare(copies, self._rope(self._last[rows, None] + number), slot, visible)

    def logits(self, by_rank: np.ndarray) -> np.ndarray:
        """From [ranks, rows, columns]. A sequence's first ranks speak for all, so no near tie parts them."""
        by_tp = by_rank.reshape(self.layout.dp, -1, self.layout.tp, *by_rank.shape[1:])[:, 0]
        return by_tp.swapaxes(1, 2).reshape(len(self._prompts), -1)[:, : self.config.model.vocab_size]

    def _visible(self, rank: int, number: int, window: int) -> np.ndarray:
        last = self._last[self._rows(rank), None]
        behind = last + number - self._key_positions(rank)[self._kept(rank, window)]
        of_prompt = (behind > number) & (behind < (window or np.inf))
        of_new = (np.arange(self._new_slots(window)) <= number) & (self.layout.ring_rank(rank) == 0)
        return np.concatenate([of_prompt, np.tile(of_new, (len(last), 1))], axis=1)

    def _kept(self, rank: int, window: int) -> np.ndarray:
        """Of this rank's keys, the last that come before each prompt's end."""
        stops = np.searchsorted(self._key_positions(rank), self._last[self._rows(rank), None])
        count = self._prompt_slots(window)
        return ((stops - count).clip(min=0) + np.arange(count)).astype(np.int32)

    def _prompt_slots(self, window: int) -> int:
        return min(self.layout.ring_length, window or self.layout.ring_length)

    def _new_slots(self, window: int) -> int:
        return min(self._room, window or self._room)

    def _key_positions(self, rank: int) -> np.ndarray:
        return self.layout.ring_positions(self.layout.ring_rank(rank))

    def _rows(self, rank: int) -> np.ndarray:
        return self.layout.rows(rank, len(self._prompts), len(self._prompts) // self.layout.dp)[0]

    def _rope(self, positions: np.ndarray) -> np.ndarray:
        return rope_tables(self.config.rope, self.config.model, positions).astype(self._wide)


def continuations(
    backend: Backend,
    prompts: Sequence[Sequence[int]],
    length: int,
    most: int,
    choose: Callable[[np.ndarray], np.ndarray],
    is_over: Callable[[int, list[int]], bool],
) -> list[list[int]]:
    """Up to `most` new tokens for each row. `choose` goes from all rows' logits to their tokens."""
    feed = backend.prefill(prompts, length, most)
    tokens = np.array([ids[-1] for ids in prompts])
    answers: list[list[int]] = [[] for _ in prompts]
    open_rows = list(range(len(prompts)))
    for _ in range(most):
        tokens = choose(feed(tokens))
        for row in open_rows:
            answers[row].append(int(tokens[row]))
        open_rows = [row for row in open_rows if not is_over(row, answers[row])]
        if not open_rows:
            break
    return answers


def greedy(
    backend: Backend, prompts: Sequence[Sequence[int]], length: int, most: int, ends: Collection[int]
) -> list[list[int]]:
    """The first of `ends` is a row's last token."""
    return continuations(backend, prompts, length, most, lambda x: x.argmax(-1), lambda _, new: new[-1] in ends)

"""Balances packed documents for a model with sliding windows or recurrent layers.

Wherever a document is cut, a window's worth of keys, or a state, must cross the cut. balance.py cuts each long document
`2n - 1` times, so the traffic would grow with their number. Here the longest are laid end to end, as one spine, and
that is cut `2n - 1` times, which costs no more traffic than head-tail balance. The other documents stay whole.

    the spine     aaaaaaaaaaaaaaaaaaaaaaaaaaa bbbbbbbbbbbbbbbb      whole:  cccc  ddd  ee
    its ranks     |   0    |  1  |  2  |   2   |   1    |  0  |              0     1    2

Rank 0 fills its room from both ends of the spine, then rank 1 from what is left, and so on. Each has one choice: how
much to take from the front. A token costs more the later it lies in its document, so that choice sets the rank's work.

How well that goes depends on which documents are in the spine, and in what order. So many spines are tried at once,
along the first axis of every array. Even work is not all: a rank also waits for its neighbours at each hop of a full
layer's ring. So both decide which spine wins.
"""

from functools import lru_cache

import numpy as np

from common.mesh.balance import GOOD_ENOUGH, LayersByWindow, cut_at, work_by_rank, work_of

_TRIALS = 192
_EVENNESS = 10  # what work beyond GOOD_ENOUGH counts against a trial, besides its duration
_CHOICES = np.arange(33)  # of how much a rank takes from the front


@lru_cache(maxsize=1024)  # a row's positions, its plans and the log all ask
def spine_chunks(lengths: tuple[int, ...], ranks: int, layers: LayersByWindow, shortest: int) -> np.ndarray:
    """As `balanced_chunks`. No chunk of the spine has fewer than `shortest` tokens."""
    documents = np.array(lengths)
    chunks = cut_at(documents, np.arange(2 * ranks + 1) * documents.sum() // (2 * ranks))  # head-tail
    work = work_by_rank(chunks, layers)
    good_enough = GOOD_ENOUGH * work.mean()
    if work.max() > good_enough:
        trials = _Trials(documents, ranks, layers, shortest)
        excess = (trials.work.max(axis=1) - good_enough).clip(min=0)
        chunks = trials.chunks(int(np.argmin(trials.durations() + _EVENNESS * excess)))
    chunks.flags.writeable = False
    return chunks


class _Trials:
    """A trial is an order of the documents, with its spine first. The trials lie end to end on one line of tokens.

    The first is head-tail balance: all documents as they come, in equal chunks.
    """

    def __init__(self, documents: np.ndarray, ranks: int, layers: LayersByWindow, shortest: int) -> None:
        self._ranks, self._layers = ranks, layers
        places = np.arange(len(documents))
        in_spine = np.geomspace(1, len(documents), _TRIALS).round().astype(int)[:, None]
        dice = np.random.RandomState(0).random((_TRIALS, len(documents)))  # the same on every rank
        shuffled = np.argsort(np.where(places < in_spine, dice, 1 + places), axis=1)
        orders = np.argsort(-documents, kind="stable")[shuffled]
        orders[0], in_spine[0] = places, len(documents)

        # The others are dealt by size, back and forth, each trial from another rank on. The spine's go to no rank.
        turn = (places + np.arange(_TRIALS)[:, None]) % (2 * ranks)
        holders = np.where(places < in_spine, ranks, np.minimum(turn, 2 * ranks - 1 - turn))
        room = documents.sum() // ranks - self._by_rank(holders, documents[orders])
        fits = room.min(axis=1) >= 2 * shortest
        self._orders, self._holders, self._lengths = orders[fits], holders[fits], documents[orders[fits]]

        self._starts = np.append(0, self._lengths.cumsum())
        work = work_of(self._lengths, layers)
        self._work_before = np.append(0, work.cumsum())
        self.work = self._by_rank(self._holders, work)  # [trials, ranks]
        self._edges = self._cut(room[fits], shortest, total=work[0].sum())

    def chunks(self, trial: int) -> np.ndarray:
        order, holders, lengths = self._orders[trial], self._holders[trial], self._lengths[trial]
        chunks = np.empty((len(order), 2 * self._ranks), np.int64)
        chunks[order] = cut_at(lengths, self._edges[trial] - self._edges[trial, 0])
        is_whole = holders < self._ranks
        chunks[order[is_whole], holders[is_whole]] = lengths[is_whole]
        return chunks

    def durations(self) -> np.ndarray:
        """Of each trial, in visible pairs. A hop ends when the rank has done it, and both neighbours have begun it."""
        firsts, stops = self._edges[:, :-1], self._edges[:, 1:]
        # Only a chunk's first document has keys in earlier chunks.
        document = np.searchsorted(self._starts, firsts, "right") - 1
        queries = np.minimum(self._starts[document + 1], stops) - firsts
        keys = (stops[:, None] - np.maximum(firsts[:, None], self._starts[document, None])).clip(min=0)
        pairs = dict(self._layers).get(0, 0) * np.tril(queries[..., None] * keys, -1)  # [trials, chunks, chunks]

        rank = np.arange(self._ranks)
        pairs = pairs[:, rank] + pairs[:, -1 - rank]
        pairs = pairs[:, :, rank] + pairs[:, :, -1 - rank]
        visits = [pairs[:, rank, rank - hop] for hop in range(1, self._ranks)]
        began, done = np.zeros_like(self.work), self.work - sum(visits)
        for visit in visits:
            began = np.maximum.reduce([done, np.roll(began, 1, axis=1), np.roll(began, -1, axis=1)])
            done = began + visit
        return done.max(axis=1)

    def _cut(self, room: np.ndarray, shortest: int, total: int) -> np.ndarray:
        """Returns the edges of the spine's chunks, [trials, 2 * ranks + 1], and adds the chunks to `work`."""
        trials = np.arange(len(room))
        edges = np.empty((len(room), 2 * self._ranks + 1), np.int64)
        edges[:, 0] = trials * self._lengths[0].sum()
        edges[:, -1] = edges[:, 0] + room.sum(axis=1)
        for rank in range(self._ranks):
            front, back, mine = edges[:, rank, None], edges[:, -1 - rank, None], room[:, rank, None]
            head = shortest + (mine - 2 * shortest) * _CHOICES // _CHOICES[-1]
            tail = mine - head
            work = self.work[:, rank, None] + self._between(front, front + head) + self._between(back - tail, back)
            fair = (total - self.work[:, :rank].sum(axis=1, keepdims=True)) // (self._ranks - rank)
            chosen = trials, np.where(trials, abs(work - fair).argmin(axis=1), len(_CHOICES) // 2)
            self.work[:, rank] = work[chosen]
            edges[:, rank + 1], edges[:, -2 - rank] = (front + head)[chosen], (back - tail)[chosen]
        return edges

    def _between(self, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The work of these tokens of the line."""

        def before(token: np.ndarray) -> np.ndarray:
            document = np.searchsorted(self._starts, token, "right") - 1
            return self._work_before[document] + work_of(token - self._starts[document], self._layers)

        return before(stop) - before(first)

    def _by_rank(self, holders: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sums the values of each rank's whole documents."""
        sums = np.zeros((len(holders), self._ranks + 1), np.int64)
        np.add.at(sums, (np.arange(len(holders))[:, None], holders), values)
        return sums[:, :-1]

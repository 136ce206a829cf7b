"""Where a recurrence passes from rank to rank. common/model/delta_rule.py does the arithmetic.

A span is a run of one document's tokens on one rank. Where the document goes on on another rank, one span leaves and
the next one enters. A rank has at most one of each for every chunk that it holds, in so many slots:

    documents   aaaaaaaaaaaaaaaaaaaaaa bbbbbbbbbbbbbbbbb
    ranks       |    0    |    1    |    1    |    0    |
    cuts                  ^                   ^

Every rank gathers what all slots leave with. In the order of their cuts those make a chain, along which each rank works
out for itself what enters its own spans.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from common.mesh.layout import Layout


class Crossings(NamedTuple):
    """B is rows, T this rank's tokens, S its slots, P the slots of all ranks, and W the convolution's reach."""

    entering: Any  # [B, T, S]: whether the token is in the span that enters at that slot
    leaving: Any  # [B, T, S]: whether it is the last of the span that leaves at that slot
    near_start: Any  # [B, T, S x W]: whether it is that one of an entering span's first W
    halo: Any  # [B, S + 1, W]: the tokens before an entering span, among the P x W that leave; -1: none
    chain: Any  # [B, P]: the slots in the order of their cuts
    continues: Any  # [B, P]: whether that one's span began with the state of the one before it
    takes: Any  # [B, S + 1]: the place in the chain whose state enters at that slot; -1: none


class Spans(NamedTuple):
    depth: Any = None  # [B, T]: the tokens before each in its span; None where every row is one span
    crossings: Crossings | None = None
    on_host: Any = None  # a copy of `entering` and `leaving`, for kernels that are planned there


def slot_count(layout: Layout) -> int:
    """An all-to-all's ranks cut their ring rank's tokens again, which under balanced documents is anywhere."""
    if layout.moves_with_documents:
        return 2 + (layout.all_to_all_size > 1)
    return 2 if layout.headtail and layout.ring_size > 1 else 1


def spans_of(layout: Layout, rank: int, documents: np.ndarray, stops: np.ndarray | None = None) -> Spans:
    """`documents` is [..., seq_len]. With `stops`, the spare slot gets what the tokens before each row's stop leave."""
    rows, me = documents.reshape(-1, layout.seq_len), rank // layout.tp % layout.cp
    if stops is None:
        by_row = [_of_row(layout, me, row) if row.any() else _of_one_document(layout, me) for row in rows]
    else:
        by_row = [_of_row(layout, me, row, stop) for row, stop in zip(rows, stops.tolist(), strict=True)]
    depth, *tables = (np.stack(x).reshape(*documents.shape[:-1], *x[0].shape) for x in zip(*by_row, strict=True))
    return Spans(depth, Crossings(*tables) if layout.cp > 1 or stops is not None else None)


@lru_cache(maxsize=256)  # without the document mask, that is every row of every step
def _of_one_document(layout: Layout, me: int) -> list[np.ndarray]:
    return _of_row(layout, me, np.zeros(layout.seq_len, np.int32))


def _of_row(layout: Layout, me: int, documents: np.ndarray, stop: int | None = None) -> list[np.ndarray]:
    """`me` is this rank's place among those of its sequence."""
    slots, reach, positions = slot_count(layout), layout.reach, np.arange(layout.seq_len)
    holders = np.empty_like(positions)
    for member in range(layout.cp):
        holders[layout.positions(member * layout.tp, documents)] = member
    mine = np.flatnonzero(holders == me)
    begins, moves = (np.diff(x, prepend=-1) != 0 for x in (documents, holders))
    starts = np.maximum.accumulate(np.where(begins | moves, positions, 0))[mine]
    depth = (mine - starts).astype(np.int32)

    cuts = np.flatnonzero(moves & ~begins & (positions < (np.inf if stop is None else stop)))
    takes = np.full(slots + 1, -1, np.int32)
    entered = np.flatnonzero(holders[cuts] == me)
    takes[: len(entered)] = entered
    if stop:
        takes[-1], cuts = len(cuts), np.append(cuts, stop)
    senders = holders[cuts - 1]
    chain = senders * slots + np.tril(senders[:, None] == senders, -1).sum(axis=1)
    continues = np.diff(documents[cuts - 1], prepend=-1) == 0

    entering, leaving = np.zeros((2, len(mine), slots), bool)
    entering[:, : len(entered)] = starts[:, None] == cuts[entered]
    leaving[:, : np.sum(senders == me)] = mine[:, None] == cuts[senders == me] - 1
    near_start = (entering[..., None] & (depth[:, None, None] == np.arange(reach))).reshape(len(mine), -1)

    # A span may be shorter than the reach, so each token of a halo comes from the span that holds it.
    halo = np.full((slots + 1, reach), -1, np.int32)
    for slot in np.flatnonzero(takes >= 0):
        cut = cuts[takes[slot]]
        before = np.arange(max(0, cut - reach), cut)
        before = before[documents[before] == documents[cut - 1]]
        holding = np.searchsorted(cuts, before, "right")
        halo[slot, reach - len(before) :] = (chain[holding] + 1) * reach - (cuts[holding] - before)

    unused = (0, layout.cp * slots - len(cuts))
    chain, continues = np.pad(chain, unused).astype(np.int32), np.pad(continues, unused)
    return [depth, entering, leaving, near_start, halo, chain, continues, takes]

"""Whole packing: fills windows with whole documents, and pads what is left.

The documents are taken a group at a time, each of about `_GROUP_WINDOWS` windows. Within a group, a window takes the
longest document that still fits, again and again (best fit, decreasing; Ding et al. 2024). Its last window is the
emptiest, so its documents join the next group. The time is linear in the documents, and the result depends on their
lengths alone. Every epoch has the same windows, in another order.
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from common.config.schema import DataConfig
from common.data.order import permute
from common.data.stream import TokenStream, blocks
from common.errors import InputError
from common.files import in_blocks
from common.mesh.ring_plan import PROMPT
from common.wording import count_of

MAX_DOCUMENTS = 2**27
_GROUP_WINDOWS = 128
_BLOCK_TOKENS = 2**22


@dataclass(frozen=True)
class Packing:
    """Window `w` holds pieces `edges[w]` to `edges[w + 1]`. A piece is a document, or part of a too long one."""

    seq_len: int
    starts: np.ndarray  # of the pieces, in the stream
    lengths: np.ndarray
    edges: np.ndarray
    too_long: int  # documents
    records: np.ndarray | None = None  # of pairs: each piece's place among the stream's
    repeated: int = 0  # the tokens of the prompts that stand twice

    @property
    def windows(self) -> int:
        return len(self.edges) - 1

    @property
    def fill(self) -> float:
        return float(self.lengths.sum() + self.repeated) / (self.windows * (self.seq_len + 1))

    def pieces(self, window: int) -> list[tuple[int, int]]:
        """The start and the length of each."""
        held = slice(self.edges[window], self.edges[window + 1])
        return list(zip(self.starts[held].tolist(), self.lengths[held].tolist(), strict=True))

    def records_in(self, window: int) -> list[int]:
        assert self.records is not None
        return self.records[self.edges[window] : self.edges[window + 1]].tolist()


def packs_whole(data: DataConfig, has_mask: bool) -> bool:
    return data.packing == "whole" or (data.packing == "auto" and has_mask)


def pack_source(name: str, stream: TokenStream, data: DataConfig, eod_id: int | None, shuffle: bool) -> Packing:
    edges = document_edges(name, stream, data, eod_id)
    if stream.has_pairs:
        return _pack_pairs(name, stream, edges, data, shuffle)
    starts = edges[:-1]
    lengths = np.diff(edges)
    room = data.seq_len + 1
    is_long = lengths > room
    if data.too_long == "drop":
        starts, lengths = starts[~is_long], lengths[~is_long]
    elif data.too_long == "truncate":
        lengths = lengths.clip(max=room)
    elif stream.has_mask and is_long.any():
        raise InputError(
            f"{is_long.sum():,} of the {count_of(len(lengths), 'conversation', ',')} in {name} cannot fit "
            f"data.seq_len={data.seq_len}; the longest needs {lengths.max() - 1:,}. Raise that, or give "
            "--data.too_long=drop or --data.too_long=truncate"
        )
    else:
        starts, lengths = _in_pieces(starts, lengths, data.seq_len)
    has_target = lengths > 1
    starts, lengths = starts[has_target], lengths[has_target]
    if not len(lengths):
        raise InputError(f"{name} has no whole document for data.seq_len={data.seq_len}; give more data, or raise that")
    order, window_edges = pack(lengths, room, shuffle)
    return Packing(data.seq_len, starts[order], lengths[order], window_edges, int(is_long.sum()))


def _pack_pairs(name: str, stream: TokenStream, edges: np.ndarray, data: DataConfig, shuffle: bool) -> Packing:
    """A pair is one piece, which needs room for its prompt twice unless the answers share it."""
    lengths = np.diff(edges)
    repeated = np.zeros_like(lengths) if data.share_prompts else _prompt_lengths(stream, edges)
    needed, room = lengths + repeated, data.seq_len + 1
    is_long = needed > room
    if is_long.all() or (is_long.any() and data.too_long != "drop"):
        twice = "" if data.share_prompts else " with their prompts twice (data.share_prompts=false)"
        raise InputError(
            f"{is_long.sum():,} of the {count_of(len(lengths), 'pair', ',')} in {name} cannot fit "
            f"data.seq_len={data.seq_len}{twice}; the first is pair {is_long.argmax():,}, counted from 0. "
            f"Give --data.seq_len={needed.max() - 1} or more" + ("" if is_long.all() else ", or --data.too_long=drop")
        )
    records = np.flatnonzero(~is_long)
    order, window_edges = pack(needed[records], room, shuffle)
    records = records[order]
    too_long, again = int(is_long.sum()), int(repeated[records].sum())
    return Packing(data.seq_len, edges[records], lengths[records], window_edges, too_long, records, again)


def _prompt_lengths(stream: TokenStream, edges: np.ndarray) -> np.ndarray:
    """Of each pair, without the token that both answers begin with. Reads the whole mask."""
    before = np.zeros(len(edges), np.int64)  # how many tokens of prompts come before each edge
    total = 0
    for start, stop in in_blocks(len(stream), _BLOCK_TOKENS):
        so_far = total + np.cumsum(stream.parts(start, stop) == PROMPT)
        inside = slice(*np.searchsorted(edges, [start, stop], "right"))
        before[inside], total = so_far[edges[inside] - start - 1], int(so_far[-1])
    return np.diff(before)


def pack(lengths: np.ndarray, room: int, shuffle: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The documents' numbers, window after window, and where each window starts among them."""
    documents = np.arange(len(lengths))
    if shuffle:
        documents = permute(documents, [len(lengths)], [(0,)])
    ends = np.cumsum(lengths[documents])
    cuts = np.searchsorted(ends, np.arange(0, ends[-1], _GROUP_WINDOWS * room)[1:])
    placed: list[np.ndarray] = []
    sizes: list[int] = []
    left_over: list[int] = []
    for group in np.split(documents, cuts):
        *windows, left_over = _best_fit(np.r_[np.array(left_over, np.int64), group], lengths, room)
        placed.append(np.array([document for window in windows for document in window], np.int64))
        sizes += map(len, windows)
    return np.concatenate([*placed, np.array(left_over)]), np.cumsum([0, *sizes, len(left_over)])


def _best_fit(documents: np.ndarray, lengths: np.ndarray, room: int) -> list[list[int]]:
    by_length: dict[int, list[int]] = {}
    for document, length in zip(documents[::-1].tolist(), lengths[documents[::-1]].tolist(), strict=True):
        by_length.setdefault(length, []).append(document)
    waiting = sorted(by_length)
    windows = []
    while waiting:
        window = []
        free = room
        while fitting := bisect_right(waiting, free):
            length = waiting[fitting - 1]
            window.append(by_length[length].pop())
            free -= length
            if not by_length[length]:
                del waiting[fitting - 1]
        windows.append(window)
    return windows


def _in_pieces(starts: np.ndarray, lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours share a token, as the windows of a stream do, so that no target is lost."""
    counts = (-(-(lengths - 1) // seq_len)).clip(min=1)
    into = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * seq_len
    return starts.repeat(counts) + into, (lengths.repeat(counts) - into).clip(max=seq_len + 1)


def document_edges(name: str, stream: TokenStream, data: DataConfig, eod_id: int | None) -> np.ndarray:
    """Of the documents that lie wholly in this stream, which may be a part of a longer one."""
    edges, span = _edges_of_whole(name, stream.whole, data, eod_id), stream.span
    return edges[(span.start <= edges) & (edges <= span.stop)] - span.start


def _edges_of_whole(name: str, stream: TokenStream, data: DataConfig, eod_id: int | None) -> np.ndarray:
    indexes = [shard.index for shard in stream.shards if shard.index and shard.has_documents]
    if indexes and len(indexes) == len(stream.shards) and data.boundaries != "token":
        _require_few(name, sum(index.documents for index in indexes))
        lengths = [block for index in indexes for block in index.document_lengths()]
        return np.concatenate([np.zeros(1, np.int64), *lengths]).cumsum()
    if eod_id is None:
        raise InputError(f"data.packing=whole must know where the documents of {name} end; give data.eod_id")
    edges, found = [np.array([0, len(stream)])], 0
    for start, block in blocks(stream, len(stream)):
        edges.append(start + 1 + np.flatnonzero(block == eod_id))
        found += len(edges[-1])
        _require_few(name, found)
    return np.unique(np.concatenate(edges))


def _require_few(name: str, documents: int) -> None:
    if documents > MAX_DOCUMENTS:
        raise InputError(
            f"{name} has over {MAX_DOCUMENTS:,} documents, the limit of whole packing; use data.packing=stream"
        )

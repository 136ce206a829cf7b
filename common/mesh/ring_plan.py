"""The ring's plan: which of a rank's queries meet which keys of each source. Ranges are local to each holder.

A preference pair is one document to the balance. To attention it is two, the prompt with the chosen answer and then the
rejected answer, and one more rectangle:

                   keys of   prompt   chosen   rejected
    queries of    prompt       ◣
                  chosen       ■        ◣
                  rejected     □                  ◣          □ `to_prompt`
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common.mesh.layout import Layout

PROMPT, CHOSEN, REJECTED = range(3)  # the parts of a pair


@dataclass(frozen=True)
class Block:
    """A rectangle that is wholly visible, or a causal square. No query in it is without keys."""

    queries: range
    keys: range
    causal: bool = False
    row: int | None = None  # of the micro-batch; None is all rows
    bounds: tuple[int, ...] | None = None  # in a causal square of several documents: their edges, from 0
    mirrored: bool = False  # a causal square with both axes reversed: a query sees the keys from its own place on
    to_prompt: bool = False  # a rejected answer's queries and its prompt's keys, which other blocks of the hop hold too


@dataclass(frozen=True)
class RingPlan:
    """One rank's blocks for one micro-batch."""

    hops: list[list[Block]]  # at hop `h` the keys are those of rank `rank - h`; no two share a token, but `to_prompt`
    # Hop 0 again, in two parts. The backward pass hides its first transfer behind one and its last behind the other.
    own_early: list[Block]
    own_late: list[Block]


def source_at(layout: Layout, rank: Any, hop: Any) -> Any:
    """Whose keys a rank holds after that many hops. Either may be a traced number in JAX."""
    return (rank - hop) % layout.ring_size


def block_between(layout: Layout, rank: int, source: int) -> Block | None:
    """Under head-tail balance, an earlier rank's head precedes all of this rank's tokens, and its tail follows them
    all. A later rank's tokens lie between this rank's head and tail. Either way half of the square is visible."""
    whole = range(layout.ring_length)
    head, tail = _halves(layout)
    if source == rank:
        return Block(whole, whole, causal=True)
    if layout.headtail:
        return Block(whole, head) if source < rank else Block(tail, whole)
    return Block(whole, whole) if source < rank else None


def own_block_in_parts(layout: Layout) -> tuple[list[Block], list[Block]]:
    """The two causal squares on the diagonal, and the plain square under them."""
    head, tail = _halves(layout)
    return [Block(half, half, causal=True) for half in (head, tail) if half], [Block(tail, head)] if head else []


def ring_plan(
    layout: Layout, rank: int, documents: np.ndarray | None = None, parts: np.ndarray | None = None
) -> RingPlan:
    """`documents` numbers the document of every position, [rows, seq_len], and `parts` its part of a pair."""
    sources = [source_at(layout, rank, hop) for hop in range(layout.ring_size)]
    hops = [[block] if (block := block_between(layout, rank, source)) else [] for source in sources]
    early, late = own_block_in_parts(layout) if layout.ring_size > 1 else ([], [])
    if documents is None:
        return RingPlan(hops, early, late)

    rows, pairs = _chunks_by_row(layout, documents, parts)
    held = [np.arange(len(chunks)).repeat(chunks[:, rank] + chunks[:, -1 - rank]) for chunks in rows]

    def own(blocks: list[Block]) -> list[Block]:
        cut = (_cut(block, row, mine) for block in blocks for row, mine in enumerate(held))
        return [block for block in cut if block]

    def to_prompts(source: int) -> list[Block]:
        return [block for row, chunks in enumerate(pairs) for block in _to_prompts(chunks, row, rank, source)]

    def visit(source: int) -> list[Block]:
        blocks = [block for row, chunks in enumerate(rows) for block in _by_document(chunks, row, rank, source)]
        return blocks + to_prompts(source)

    at_home = to_prompts(rank)
    return RingPlan([own(hops[0]) + at_home, *map(visit, sources[1:])], own(early), own(late) + at_home)


def visit_table(layout: Layout) -> tuple[list[tuple[Block, ...]], np.ndarray]:
    """All ranks' plans, for one program that all of them run: the different visits, and each [rank, hop]'s number."""
    numbers: dict[tuple[Block, ...], int] = {}
    chosen = np.zeros((layout.ring_size, layout.ring_size), np.int32)
    for rank in range(layout.ring_size):
        for hop, blocks in enumerate(ring_plan(layout, rank).hops[1:], start=1):
            chosen[rank, hop] = numbers.setdefault(tuple(blocks), len(numbers))
    return list(numbers), chosen


def ring_documents(layout: Layout, documents: np.ndarray, parts: np.ndarray | None = None) -> np.ndarray:
    """The plan as an array, for a program that cannot follow a list: [ring_size, rows, ring_length].

    It holds each token's document. Where the balance follows the documents it holds four times that, plus two in a
    tail, plus one if the document began in an earlier chunk.
    """
    if not layout.moves_with_documents:
        apart = documents if parts is None else 2 * documents + (parts == REJECTED)
        return np.stack([apart[:, layout.ring_positions(rank)] for rank in range(layout.ring_size)])

    def by_rank(chunks: np.ndarray) -> list[np.ndarray]:
        is_tail = np.arange(2 * layout.ring_size) >= layout.ring_size
        codes = 4 * np.arange(len(chunks))[:, None] + 2 * is_tail + (chunks.cumsum(axis=1) > chunks)
        held = ([rank, -1 - rank] for rank in range(layout.ring_size))
        return [codes[:, mine].ravel().repeat(chunks[:, mine].ravel()) for mine in held]

    rows, _ = _chunks_by_row(layout, documents, parts)
    return np.stack([*map(by_rank, rows)], axis=1).astype(documents.dtype)


def ring_parts(layout: Layout, documents: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """The blocks `to_prompt` as such an array: three times each token's document, plus its part."""
    codes, rows = 3 * documents + parts, np.arange(len(documents))[:, None]
    return np.stack([codes[rows, layout.ring_positions(rank, documents)] for rank in range(layout.ring_size)])


def _chunks_by_row(layout: Layout, documents: np.ndarray, parts: np.ndarray | None) -> tuple[list, list]:
    """`Layout.chunks`, with each rejected answer as a document of its own. With pairs, also `_chunks_by_part`."""
    if parts is None:
        return [layout.chunks(row) for row in documents], []
    pairs = [_chunks_by_part(layout, *row) for row in zip(documents, parts, strict=True)]
    apart = (np.stack([row[:, PROMPT] + row[:, CHOSEN], row[:, REJECTED]], axis=1) for row in pairs)
    return [row.reshape(-1, 2 * layout.ring_size) for row in apart], pairs


def _chunks_by_part(layout: Layout, documents: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """`Layout.chunks`, as [documents, 3 parts, chunks]."""
    chunks = layout.chunks(documents)
    lengths = np.bincount(3 * documents + parts, minlength=3 * len(chunks)).reshape(-1, 3, 1)
    ends = lengths.cumsum(axis=1)
    edges = np.pad(chunks.cumsum(axis=1), [(0, 0), (1, 0)])[:, None]
    return np.diff(edges.clip(ends - lengths, ends))


def _to_prompts(by_part: np.ndarray, row: int, rank: int, source: int) -> list[Block]:
    """A rejected answer sees all of its prompt, wherever that lies."""

    def spans(holder: int, part: int) -> list[range]:
        held = by_part[..., holder] + by_part[..., -1 - holder]
        ends = held.cumsum().reshape(held.shape)
        return [*map(range, (ends - held)[:, part].tolist(), ends[:, part].tolist())]

    meeting = zip(spans(rank, REJECTED), spans(source, PROMPT), strict=True)
    return [Block(queries, keys, row=row, to_prompt=True) for queries, keys in meeting if queries and keys]


def _cut(block: Block, row: int, documents: np.ndarray) -> Block | None:
    """What the document mask leaves, in one row, of a block between a rank's own queries and keys."""
    of_queries = documents[block.queries.start : block.queries.stop]
    of_keys = documents[block.keys.start : block.keys.stop]
    if block.causal:
        edges = (np.flatnonzero(np.diff(of_queries)) + 1).tolist()
        return replace(block, row=row, bounds=(0, *edges, len(of_queries)) if edges else None)
    # Every key precedes every query, so only the keys' last document can reach the queries' first.
    shared = of_keys[-1]
    if of_queries[0] != shared:
        return None
    queries = block.queries[: np.searchsorted(of_queries, shared, "right")]
    return Block(queries, block.keys[np.searchsorted(of_keys, shared) :], row=row)


def _by_document(chunks: np.ndarray, row: int, rank: int, source: int) -> list[Block]:
    """`block_between` for each document that both ranks hold a part of."""

    def edges(holder: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Among the holder's tokens, where each document's head starts, where its tail starts, and where that ends."""
        heads, tails = chunks[:, holder], chunks[:, -1 - holder]
        ends = (heads + tails).cumsum()
        return ends - tails - heads, ends - tails, ends

    q_head, q_tail, q_end = edges(rank)
    k_head, k_tail, k_end = edges(source)
    q_start, k_stop = (q_head, k_tail) if source < rank else (q_tail, k_end)
    meeting = np.flatnonzero((q_start < q_end) & (k_head < k_stop))
    return [Block(range(q_start[i], q_end[i]), range(k_head[i], k_stop[i]), row=row) for i in meeting]


def _halves(layout: Layout) -> tuple[range, range]:
    return range(layout.ring_length // 2), range(layout.ring_length // 2, layout.ring_length)

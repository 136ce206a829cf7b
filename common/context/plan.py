"""The ring's plan: which of a rank's queries meet which keys of each source. Ranges are local to each holder."""

from dataclasses import dataclass, replace

import numpy as np

from common.context.layout import Layout


@dataclass(frozen=True)
class Block:
    """A rectangle that is wholly visible, or a causal square. No query in it is without keys."""

    queries: range
    keys: range
    causal: bool = False
    row: int | None = None  # of the micro-batch; None is all rows
    bounds: tuple[int, ...] | None = None  # in a causal square of several documents: their edges, from 0


@dataclass(frozen=True)
class RingPlan:
    """One rank's blocks for one micro-batch."""

    hops: list[list[Block]]  # at hop `h` the keys are those of rank `rank - h`
    # Hop 0 again, in two parts. The backward pass hides its first transfer behind one and its last behind the other.
    own_early: list[Block]
    own_late: list[Block]


def block_between(layout: Layout, rank: int, source: int) -> Block | None:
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


def ring_plan(layout: Layout, rank: int, documents: np.ndarray | None = None) -> RingPlan:
    """`documents` numbers the document of every position of the whole sequences, [rows, seq_len]."""

    def visible(blocks: list[Block], source: int) -> list[Block]:
        if documents is None:
            return blocks
        of_queries, of_keys = (documents[:, layout.ring_positions(holder)] for holder in (rank, source))
        parts = (_cut(block, row, of_queries[row], of_keys[row]) for block in blocks for row in range(len(documents)))
        return [part for part in parts if part]

    hops = []
    for hop in range(layout.ring_size):
        source = (rank - hop) % layout.ring_size
        block = block_between(layout, rank, source)
        hops.append(visible([block] if block else [], source))
    early, late = own_block_in_parts(layout) if layout.ring_size > 1 else ([], [])
    return RingPlan(hops, visible(early, rank), visible(late, rank))


def _cut(block: Block, row: int, of_queries: np.ndarray, of_keys: np.ndarray) -> Block | None:
    """What the document mask leaves of a block in one row."""
    of_queries = of_queries[block.queries.start : block.queries.stop]
    of_keys = of_keys[block.keys.start : block.keys.stop]
    if block.causal:
        edges = (np.flatnonzero(np.diff(of_queries)) + 1).tolist()
        return replace(block, row=row, bounds=(0, *edges, len(of_queries)) if edges else None)
    # Every key precedes every query, so only the keys' last document can reach the queries' first.
    shared = of_keys[-1]
    if of_queries[0] != shared:
        return None
    queries = block.queries[: np.searchsorted(of_queries, shared, "right")]
    return Block(queries, block.keys[np.searchsorted(of_keys, shared) :], row=row)


def _halves(layout: Layout) -> tuple[range, range]:
    return range(layout.ring_length // 2), range(layout.ring_length // 2, layout.ring_length)

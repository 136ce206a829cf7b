"""The plan of a layer with a sliding window: what each rank computes, and the few keys that travel.

A query sees its own key and the `reach = window - 1` before it. Cut the tokens into stretches of `reach`. Then the
visible band is made of two kinds of square, and a kernel that knows only causal attention computes both:

            keys  0 1 2 3 4 5 6 7 8         window 4, reach 3
    queries   0   c
              1   c c                       c: a causal square, within a stretch
              2   c c c
              3   m m m c                   m: a mirrored square, with the stretch before. With both axes
              4     m m c c                    reversed, it is causal too
              5       m c c c
              6         m m m c
              7           m m c c
              8             m c c c

Between ranks there is no ring. The chunks form a chain, and at most one document crosses from each to the next, also
where the balance follows the documents (see spine.py). A chunk needs only the `reach` keys of that document that come
before it: its edge. There are two ways to bring them.

- `window_plan` lists them for one row's documents, and each rank sends its keys straight to those that see them.
- One program for all ranks and documents has fixed peers and sizes. So there each chunk passes the edge on to the
  next, a `stride` of keys at each hop, the nearest first. What it does not hold itself has come at an earlier hop.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from common.mesh.layout import Layout
from common.mesh.ring_plan import Block, own_block_in_parts


@dataclass(frozen=True)
class Chain:
    layout: Layout
    window: int

    def for_rows(self, documents: Any) -> "Chain":
        """Rows that come without documents, as passkeys may, lie head-tail whatever the balance."""
        return self if documents is not None else replace(self, layout=replace(self.layout, by_documents=False))

    @property
    def reach(self) -> int:
        return self.window - 1

    @property
    def slots(self) -> int:
        """The chunks of one rank."""
        return 2 if self.layout.headtail and self.layout.ring_size > 1 else 1

    @property
    def chunk_count(self) -> int:
        return self.slots * self.layout.ring_size

    @property
    def chunk_length(self) -> int:
        """Unless the balance follows the documents."""
        return self.layout.ring_length // self.slots

    @property
    def stride(self) -> int:
        """A document has at least so many tokens in each chunk that it passes through."""
        return self.layout.shortest_chunk if self.layout.moves_with_documents else self.chunk_length

    @property
    def longest_chunk(self) -> int:
        return self.layout.ring_length if self.layout.moves_with_documents else self.chunk_length

    @property
    def hops(self) -> range:
        return range(1, -(-min(self.reach, self.layout.seq_len - self.stride) // self.stride) + 1)

    @property
    def edge_length(self) -> int:
        """The keys that all hops bring to a chunk."""
        return sum(len(self.edge_at(hop)) for hop in self.hops)

    def edge_at(self, hop: int) -> range:
        """The keys that this hop brings, counted from the first query after them."""
        return range(-min(self.reach, hop * self.stride), (1 - hop) * self.stride)

    def with_edge(self, hop: int) -> list[Block]:
        """What a chunk sees of those keys."""
        keys = self.edge_at(hop)
        blocks = _between(range(self.longest_chunk), keys, self.reach)
        return [replace(block, keys=_moved(block.keys, -keys.start)) for block in blocks]

    def holder(self, chunk: int) -> int:
        return chunk if chunk < self.layout.ring_size else self.chunk_count - 1 - chunk

    def chunk_at(self, rank: Any, parity: int) -> Any:
        """Of a rank's two chunks, one is even and one is odd. The rank may be a traced number in JAX."""
        return rank + (rank + parity) % self.slots * (self.chunk_count - 1 - 2 * rank)

    def links(self, parity: int) -> list[tuple[int, int]]:
        """The ranks that send and receive the edges of these chunks, each once. The last may be its own peer."""
        chunks = range(parity or self.slots, self.chunk_count, self.slots)
        return [(self.holder(chunk - 1), self.holder(chunk)) for chunk in chunks]

    def stretches(self, tokens: range) -> list[int]:
        """Where each ends. Only the first may be short."""
        return list(range(tokens.stop, tokens.start, -max(1, self.reach)))[::-1]

    def below_diagonal(self, tokens: range) -> list[Block]:
        """What each stretch of these tokens sees of the one before it. No query is in two of the blocks."""
        reach = self.reach
        short = len(tokens) % reach if reach else 0
        if not reach or len(tokens) <= reach:
            return []
        blocks = _between(tokens[short : short + reach], tokens[:short], reach)
        whole = tokens[short:]
        if len(whole) > reach:
            bounds = tuple(range(0, len(whole), reach)) if len(whole) > 2 * reach else None
            blocks.append(Block(whole[reach:], whole[:-reach], causal=True, bounds=bounds, mirrored=True))
        return blocks


class Parcel(NamedTuple):
    """Some keys of one row, in a message."""

    row: int
    tokens: range  # among the sender's
    stop: int  # where they end in the message


@dataclass(frozen=True)
class WindowPlan:
    """One rank's blocks and messages for one micro-batch. It may be its own peer."""

    rank: int
    diagonal: list[Block] = field(default_factory=list)  # one for each row, of all the rank's tokens
    # The diagonal again, in two parts. The backward pass hides the keys behind one, their gradients behind the other.
    early: list[Block] = field(default_factory=list)
    late: list[Block] = field(default_factory=list)
    below: list[Block] = field(default_factory=list)  # the rest within each chunk
    sent: dict[int, list[Parcel]] = field(default_factory=dict)  # by receiver
    expected: dict[int, int] = field(default_factory=dict)  # by sender, the length of its message
    visits: dict[tuple[int, int], list[Block]] = field(default_factory=dict)  # by sender and its chunk


def window_plan(chain: Chain, rank: int, rows: int, documents: np.ndarray | None = None) -> WindowPlan:
    """`documents` is [rows, seq_len]. Each piece of one is cut into stretches by itself, so a short one is a square."""
    chain, plan = chain.for_rows(documents), WindowPlan(rank)
    layout = chain.layout
    if documents is None:
        documents = np.zeros((rows, layout.seq_len), np.int8)
    mine = [chunk for chunk in range(chain.chunk_count) if chain.holder(chunk) == rank]
    for row, numbers in enumerate(documents):
        sizes = layout.chunks(numbers) if layout.ring_size > 1 else np.bincount(numbers)[:, None]
        pieces = [(document, mine[slot]) for document, slot in np.argwhere(sizes[:, mine]).tolist()]
        edges = np.cumsum([0, *(sizes[piece] for piece in pieces)]).tolist()
        held = {piece: range(*ends) for piece, ends in zip(pieces, pairwise(edges), strict=True)}
        _add_own_blocks(plan, chain, row, list(held.values()))
        _add_edges(plan, chain, row, sizes, held)
    return plan


def _add_own_blocks(plan: WindowPlan, chain: Chain, row: int, pieces: list[range]) -> None:
    def squares(bounds: list[int]) -> Block:
        tokens = range(bounds[0], bounds[-1])
        return Block(tokens, tokens, True, row, tuple(at - bounds[0] for at in bounds) if len(bounds) > 2 else None)

    bounds = [0, *(end for piece in pieces for end in chain.stretches(piece))]
    plan.diagonal.append(squares(bounds))
    plan.below.extend(replace(block, row=row) for piece in pieces for block in chain.below_diagonal(piece))
    if chain.layout.ring_size == 1:
        plan.late.append(squares(bounds))
    elif len(bounds) > 2:
        middle = min(range(1, len(bounds) - 1), key=lambda index: abs(2 * bounds[index] - bounds[-1]))
        plan.early.append(squares(bounds[: middle + 1]))
        plan.late.append(squares(bounds[middle:]))
    else:
        halves, under_them = own_block_in_parts(chain.layout)
        plan.early.extend(replace(block, row=row) for block in under_them)
        plan.late.extend(replace(block, row=row) for block in halves)


def _add_edges(plan: WindowPlan, chain: Chain, row: int, sizes: np.ndarray, held: dict[tuple[int, int], range]) -> None:
    """`sizes` is [documents, chunks]. `held` gives this rank's tokens of each such piece."""
    filled: Counter[tuple[int, int]] = Counter()  # by sender and receiver
    goes_on = (sizes > 0) & (sizes.cumsum(axis=1) < sizes.sum(axis=1, keepdims=True))
    for document, source in np.argwhere(goes_on).tolist():
        sender, served, gap = chain.holder(source), set(), 0
        for chunk in range(source + 1, chain.chunk_count):
            count = min(int(sizes[document, source]), chain.reach - gap)
            if count <= 0 or not sizes[document, chunk]:
                break
            receiver = chain.holder(chunk)
            if receiver not in served:  # or else its nearer chunk has asked for these keys and more
                served.add(receiver)
                filled[sender, receiver] += count
                if sender == plan.rank:
                    parcel = Parcel(row, held[document, source][-count:], filled[sender, receiver])
                    plan.sent.setdefault(receiver, []).append(parcel)
            if receiver == plan.rank:
                stop, queries = filled[sender, receiver], held[document, chunk]
                keys = range(queries.start - gap - count, queries.start - gap)
                plan.expected[sender] = max(plan.expected.get(sender, 0), stop)
                plan.visits.setdefault((sender, source), []).extend(
                    replace(block, keys=_moved(block.keys, stop - keys.stop), row=row)
                    for block in _between(queries, keys, chain.reach)
                )
            gap += int(sizes[document, chunk])


def _between(queries: range, keys: range, reach: int) -> list[Block]:
    """For keys that all precede the queries. The first queries see every key, and the later ones fewer and fewer."""
    if not keys:
        return []
    first = min(max(queries.start, keys.start + reach), queries.stop)
    fading = range(first, max(first, min(queries.stop, keys.stop + reach)))
    blocks = [
        Block(range(queries.start, first), keys),
        Block(fading, _moved(fading, -reach), causal=True, mirrored=True),
        Block(fading, range(fading.stop - reach, keys.stop)),
    ]
    return [block for block in blocks if block.queries and block.keys]


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)

"""Which rank holds which rows and positions, and which ranks talk to each other.

Ranks form a grid, `Layout.axes`. Every cp mode is a case of this one layout:
a ring has all-to-all groups of one, and Ulysses has a ring of one.

`documents` numbers the document of every position, [..., seq_len], from 0 in each row. Where the balance follows the
documents, positions differ from row to row and gain the same leading axes.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from common.config.schema import Config, TrainConfig
from common.context.balance import balanced_chunks, cut_at
from common.model.layers import narrow_windows

Rank = TypeVar("Rank", bound=Any)  # a number, or a traced one in JAX
Places = tuple[np.ndarray, np.ndarray]  # rows and positions


@dataclass(frozen=True)
class Layout:
    seq_len: int
    dp: int = 1
    cp: int = 1
    headtail: bool = True
    all_to_all_size: int = 1
    shard_size: int = 1  # ranks that split the optimizer state between them
    by_documents: bool = False  # packed documents are balanced within a ring, and dealt to the rings by cost
    windows: tuple[int, ...] = ()  # those of the layers that do not see the whole sequence

    @classmethod
    def of(cls, config: Config, ranks_per_node: int | None = None) -> "Layout":
        parallel = config.parallel
        all_to_all_size = 1
        if parallel.cp_mode == "ulysses":
            all_to_all_size = parallel.cp
        if parallel.cp_mode == "hybrid":
            largest = math.gcd(parallel.cp, config.model.n_kv_heads, ranks_per_node or parallel.cp)
            all_to_all_size = parallel.all_to_all_size or largest
        return cls(
            config.data.seq_len,
            parallel.dp or 1,
            parallel.cp,
            headtail=parallel.load_balance != "none",
            all_to_all_size=all_to_all_size,
            shard_size=1 if parallel.sharding == "none" else parallel.shard_size or parallel.ranks,
            by_documents=parallel.load_balance == "documents" and config.data.document_mask,
            windows=tuple(narrow_windows(config.model, config.data.seq_len)),
        )

    @property
    def axes(self) -> dict[str, int]:
        """The grid of ranks. Neighbours differ along the last axis, which therefore gets the fastest links."""
        return {"dp": self.dp, "ring": self.ring_size, "all_to_all": self.all_to_all_size}

    @property
    def world(self) -> int:
        return math.prod(self.axes.values())

    def index_along(self, axis: str, rank: Rank) -> Rank:
        sizes = list(self.axes.values())
        place = list(self.axes).index(axis)
        return rank // math.prod(sizes[place + 1 :]) % sizes[place]

    def groups_along(self, axis: str) -> list[list[int]]:
        """The sets of ranks that differ along this axis alone."""
        grid = np.arange(self.world).reshape(*self.axes.values())
        return np.moveaxis(grid, list(self.axes).index(axis), -1).reshape(-1, self.axes[axis]).tolist()

    @property
    def ring_size(self) -> int:
        return self.cp // self.all_to_all_size

    @property
    def local_length(self) -> int:
        return self.seq_len // self.cp

    @property
    def ring_length(self) -> int:
        """Tokens that a rank attends for, after any all-to-all."""
        return self.seq_len // self.ring_size

    @property
    def moves_with_documents(self) -> bool:
        """Whether a rank's positions depend on the row. Windows need unbroken chunks, so under them they do not."""
        return self.by_documents and self.ring_size > 1 and not self.windows

    @property
    def sums_over_hops(self) -> bool:
        """Such sums are kept in fp32. A ring of two has one visit, whose results can stay as the kernel gives them."""
        return self.ring_size > 2

    def micro_batches(self, train: TrainConfig) -> int:
        """In a step, on each rank."""
        return train.global_batch_tokens // (self.seq_len * train.micro_batch_size * self.dp)

    def ring_rank(self, rank: int) -> int:
        return self.index_along("ring", rank)

    def chunks(self, documents: np.ndarray) -> np.ndarray:
        """For one row, [documents, 2n] sizes. Of each document, ring rank `r` holds chunks `r` and `2n - 1 - r`."""
        lengths = np.bincount(documents)
        if self.moves_with_documents:
            return balanced_chunks(tuple(lengths.tolist()), self.ring_size)
        counts = np.arange(2 * self.ring_size + 1)
        return cut_at(lengths, counts * self.ring_length // 2 if self.headtail else counts * self.ring_length)

    def ring_positions(self, ring_rank: int, documents: np.ndarray | None = None) -> np.ndarray:
        """Always rising. With head-tail balance, chunks `r` and `2n - 1 - r` of `2n`.

        A late query sees more keys than an early one. Pairing an early chunk with a late one gives every rank the
        same work, at every hop (the zigzag of Llama 3, section 3.3.2).
        """
        if self.moves_with_documents and documents is not None:
            return np.apply_along_axis(lambda row: _positions_in(self.chunks(row), ring_rank), -1, documents)
        everything = np.arange(self.seq_len)
        if self.headtail and self.ring_size > 1:
            return everything.reshape(2 * self.ring_size, -1)[[ring_rank, -1 - ring_rank]].ravel()
        return everything.reshape(self.ring_size, -1)[ring_rank]

    def positions(self, rank: int, documents: np.ndarray | None = None) -> np.ndarray:
        in_ring = self.ring_positions(self.ring_rank(rank), documents)
        return np.split(in_ring, self.all_to_all_size, axis=-1)[self.index_along("all_to_all", rank)]

    def reachable_positions(self, rank: int) -> np.ndarray:
        """All that this rank may ever hold: the rows of its RoPE tables."""
        return np.arange(self.seq_len) if self.moves_with_documents else self.positions(rank)

    def rows(self, rank: int, total: int, micro_batch_size: int) -> np.ndarray:
        """This rank's rows of a batch, [micro-batches, micro_batch_size]."""
        return np.arange(total).reshape(-1, self.dp, micro_batch_size)[:, self.index_along("dp", rank)]

    def places(self, rank: int, total: int, micro_batch_size: int, documents: np.ndarray | None = None) -> Places:
        """Indexes this rank's tokens in a batch of `total` rows, as [micro-batches, micro_batch_size, local_length]."""
        rows = self.rows(rank, total, micro_batch_size)
        positions = self.positions(rank, None if documents is None else documents[rows])
        return rows[..., None], np.broadcast_to(positions, (*rows.shape, self.local_length))

    def share(
        self, rank: int, tokens: np.ndarray, micro_batch_size: int, documents: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, [micro-batches, micro_batch_size, local_length]. The shift comes before the split."""
        rows, positions = self.places(rank, len(tokens), micro_batch_size, documents)
        return tokens[rows, positions], tokens[rows, positions + 1]

    def join(self, by_rank: np.ndarray, documents: np.ndarray | None = None) -> np.ndarray:
        """One micro-batch of values by token, from [world, rows, local_length] to [dp x rows, seq_len]."""
        rows = by_rank.shape[1]
        whole = np.empty((self.dp * rows, self.seq_len), by_rank.dtype)
        for rank, values in enumerate(by_rank):
            whole[self.places(rank, len(whole), rows, documents)] = values
        return whole

    def kv_repeats(self, n_kv_heads: int) -> int:
        """Copies of each KV head that let the all-to-all give every rank whole heads."""
        return self.all_to_all_size // math.gcd(n_kv_heads, self.all_to_all_size)

    def attention_shapes(self, config: Config) -> list[tuple[int, int, int, int]]:
        """Of the queries and of the keys that a rank's ring starts from."""
        model, rows = config.model, config.train.micro_batch_size
        heads = (model.n_heads, model.n_kv_heads * self.kv_repeats(model.n_kv_heads))
        return [(rows, self.ring_length, count // self.all_to_all_size, model.head_dim) for count in heads]

    def ring_groups(self) -> list[list[int]]:
        return self.groups_along("ring")

    def all_to_all_groups(self) -> list[list[int]]:
        return self.groups_along("all_to_all")

    def shard_groups(self) -> list[list[int]]:
        return np.arange(self.world).reshape(-1, self.shard_size).tolist()

    def replica_groups(self) -> list[list[int]]:
        return np.arange(self.world).reshape(-1, self.shard_size).T.tolist()


def _positions_in(chunks: np.ndarray, ring_rank: int) -> np.ndarray:
    mine = [ring_rank, -1 - ring_rank]
    sizes = chunks[:, mine].ravel()
    ends = chunks.cumsum().reshape(chunks.shape)[:, mine].ravel()
    skipped = ends - sizes.cumsum()  # the other ranks' tokens before each chunk
    return np.arange(sizes.sum()) + skipped.repeat(sizes)

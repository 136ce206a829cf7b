"""Which rank holds which rows and positions, and which ranks talk to each other.

Ranks form a grid, `Layout.axes`. Every cp mode is a case of this one layout:
a ring has all-to-all groups of one, and Ulysses has a ring of one. The ranks of tp all get the same tokens.

`documents` numbers the document of every position, [..., seq_len], from 0 in each row. Where the balance follows the
documents, positions differ from row to row and gain the same leading axes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from common.config.models import teacher_of
from common.config.schema import Config, TrainConfig
from common.mesh.balance import ONE_FULL_LAYER, LayersByWindow, balanced_chunks, cut_at
from common.mesh.spine import spine_chunks
from common.model.flops import attention_flops_per_token, flops_per_token
from common.model.layers import layers_by_window, narrow_windows
from common.model.parameters import Parameter
from common.model.slices import Split, slice_of
from common.plugins import loaded_plugins

Rank = TypeVar("Rank", bound=Any)  # a number, or a traced one in JAX
Places = tuple[np.ndarray, np.ndarray]  # rows and positions

_WORTH_BALANCING = 0.03  # attention's share of a token's FLOPs


class Holders(NamedTuple):
    """What each of the `STATE_AXES` means for a parameter."""

    slices: tuple[str, ...]  # ranks along these compute with different slices of it
    shard: tuple[str, ...]  # these compute with the same, and split its optimizer state
    replica: tuple[str, ...]  # these hold the very same


STATE_AXES = ("replica", "ep_across", "shard", "ep_within", "tp")
EP_AXES = ("ep_across", "ep_within")
USUAL = Holders(("tp",), ("shard", "ep_within"), ("replica", "ep_across"))
UNCUT = Holders((), USUAL.shard, (*USUAL.replica, "tp"))  # such as a norm's gain, whose gradient tp must sum too
OF_EXPERTS = Holders((*EP_AXES, "tp"), ("shard",), ("replica",))


@dataclass(frozen=True)
class Layout:
    seq_len: int
    dp: int = 1
    cp: int = 1
    headtail: bool = True
    all_to_all_size: int = 1
    shard_size: int = 1  # of the dp x cp ranks, those that split the optimizer state between them
    by_documents: bool = False  # packed documents are balanced within a ring, and dealt to the rings by cost
    windows: tuple[int, ...] = ()  # those of the layers that do not see the whole sequence, a teacher's too
    tp: int = 1
    ep: int = 1
    layers: LayersByWindow = ONE_FULL_LAYER  # what the balance evens out
    shares_prompts: bool = False  # a document may be a pair, whose answers do not see each other
    reach: int = 0  # of the convolution in any recurrent layers, a teacher's too
    pp: int = 1

    @classmethod
    def of(cls, config: Config, ranks_per_node: int | None = None) -> "Layout":
        parallel = config.parallel
        models = [one.model for one in (config, teacher_of(config)) if one]
        all_to_all_size = 1
        if parallel.cp_mode == "ulysses":
            all_to_all_size = parallel.cp
        if parallel.cp_mode == "hybrid":
            on_a_node = max(1, ranks_per_node // parallel.tp) if ranks_per_node else parallel.cp
            kv_heads = [kv_heads_of_rank(model.n_kv_heads, parallel.tp) for model in models]
            largest = math.gcd(parallel.cp, *kv_heads, on_a_node)
            all_to_all_size = parallel.all_to_all_size or largest
        return cls(
            config.data.seq_len,
            parallel.dp or 1,
            parallel.cp,
            headtail=parallel.load_balance != "none",
            all_to_all_size=all_to_all_size,
            shard_size=1 if parallel.sharding == "none" else parallel.shard_size or (parallel.dp or 1) * parallel.cp,
            by_documents=_balances_documents(config),
            windows=tuple(sorted({size for model in models for size in narrow_windows(model, config.data.seq_len)})),
            tp=parallel.tp,
            ep=parallel.ep,
            pp=parallel.pp,
            layers=tuple(sorted(layers_by_window(config.model, config.data.seq_len).items())) or ONE_FULL_LAYER,
            reach=max((model.delta_conv - 1 for model in models if model.is_recurrent), default=0),
            shares_prompts=config.data.pairs and config.data.share_prompts,
        )

    @property
    def axes(self) -> dict[str, int]:
        """The grid of ranks. Neighbours differ along the last axis, which therefore gets the fastest links."""
        return {"pp": self.pp, "dp": self.dp, "ring": self.ring_size, "all_to_all": self.all_to_all_size, "tp": self.tp}

    @property
    def world(self) -> int:
        return math.prod(self.axes.values())

    @property
    def stage_size(self) -> int:
        return self.world // self.pp

    def stage_groups(self) -> list[list[int]]:
        return _groups(self.axes, list(self.axes)[1:])

    def pairs_between(self, stages: Iterable[tuple[int, int]]) -> list[list[int]]:
        """Each rank of these stages with its like in the other one. All other ranks stand alone."""
        by_stage = self.stage_groups()
        pairs = [list(pair) for one, other in stages for pair in zip(by_stage[one], by_stage[other], strict=True)]
        paired = {rank for pair in pairs for rank in pair}
        return pairs + [[rank] for rank in range(self.world) if rank not in paired]

    def __str__(self) -> str:
        text = f"dp={self.dp} x cp={self.cp}" + (f" x tp={self.tp}" if self.tp > 1 else "")
        text += f" x pp={self.pp}" if self.pp > 1 else ""
        return text + (f", ep={self.ep}" if self.ep > 1 else "")

    def index_along(self, axis: str, rank: Rank) -> Rank:
        sizes = list(self.axes.values())
        place = list(self.axes).index(axis)
        return rank // math.prod(sizes[place + 1 :]) % sizes[place]

    def groups_along(self, axis: str) -> list[list[int]]:
        """The sets of ranks that differ along this axis alone."""
        return _groups(self.axes, [axis])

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
        """Whether a rank's positions depend on the row."""
        return self.by_documents and self.ring_size > 1

    @property
    def has_moving_positions(self) -> bool:
        """Whether the positions that RoPE gives a rank's tokens depend on the row."""
        return self.moves_with_documents or self.shares_prompts

    @property
    def shortest_chunk(self) -> int:
        """Of a spine. Shorter ones would balance better, but a window would span more of them, and each costs a hop."""
        reach, quarter = max(1, max(self.windows, default=0) - 1), max(1, self.ring_length // 4)
        hops = min(-(-reach // quarter), 4)
        return min(-(-reach // hops), self.ring_length // 2)

    @property
    def sums_over_hops(self) -> bool:
        """Such sums are kept in fp32. A ring of two has one visit, whose results can stay as the kernel gives them."""
        return self.ring_size > 2

    def padded(self, length: int) -> int:
        """The next length that the ranks can split."""
        return length + -length % (2 * self.cp * self.tp)

    def micro_batches(self, train: TrainConfig) -> int:
        """In a step, on each rank."""
        return train.global_batch_tokens // (self.seq_len * train.micro_batch_size * self.dp)

    def ring_rank(self, rank: int) -> int:
        return self.index_along("ring", rank)

    def chunks(self, documents: np.ndarray) -> np.ndarray:
        """For one row, [documents, 2n] sizes. Of each document, ring rank `r` holds chunks `r` and `2n - 1 - r`."""
        lengths = np.bincount(documents)
        if self.moves_with_documents and (self.windows or self.reach):
            return spine_chunks(tuple(lengths.tolist()), self.ring_size, self.layers, self.shortest_chunk)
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
        return np.arange(self.seq_len) if self.has_moving_positions else self.positions(rank)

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
        kv_heads = kv_heads_of_rank(model.n_kv_heads, self.tp)
        heads = (model.n_heads // self.tp, kv_heads * self.kv_repeats(kv_heads))
        return [(rows, self.ring_length, count // self.all_to_all_size, model.head_dim) for count in heads]

    def ring_groups(self) -> list[list[int]]:
        return self.groups_along("ring")

    def all_to_all_groups(self) -> list[list[int]]:
        return self.groups_along("all_to_all")

    def sequence_groups(self) -> list[list[int]]:
        """The ranks that hold the different tokens of one sequence."""
        return _groups(self.axes, ["ring", "all_to_all"])

    def shard_groups(self) -> list[list[int]]:
        return self.groups_over(USUAL.shard)

    def replica_groups(self) -> list[list[int]]:
        return self.groups_over(USUAL.replica)

    @property
    def state_axes(self) -> dict[str, int]:
        """A stage's ranks as another grid, for the weights. Those of ep lie within a shard group, if they fit."""
        within = math.gcd(self.ep, self.shard_size)
        across = self.ep // within
        sizes = (self.dp * self.cp // self.shard_size // across, across, self.shard_size // within, within, self.tp)
        return dict(zip(STATE_AXES, sizes, strict=True))

    def groups_over(self, axes: Sequence[str]) -> list[list[int]]:
        """The sets of ranks that differ along these of the `state_axes` alone."""
        return _groups({"pp": self.pp} | self.state_axes, axes)

    def size_of(self, axes: Sequence[str]) -> int:
        return math.prod(self.state_axes[axis] for axis in axes)

    @property
    def split(self) -> Split:
        return Split(self.ep, self.tp)

    def holders(self, entry: Parameter) -> Holders:
        if entry.experts and self.ep > 1:
            return OF_EXPERTS
        return UNCUT if entry.tp_axis is None and self.tp > 1 else USUAL

    def slices_at(self, rank: int, table: Iterable[Parameter]) -> list[Parameter]:
        return [slice_of(entry, self.split, rank // self.tp % self.ep, rank % self.tp) for entry in table]


def kv_heads_of_rank(n_kv_heads: int, tp: int) -> int:
    """Where tp does not divide them, each is copied until it does."""
    return n_kv_heads // math.gcd(n_kv_heads, tp)


def _balances_documents(config: Config) -> bool:
    """`auto` does, unless attention is too little of the work to gain from it, even in a row of one document.

    Nor does it under a plugin that changes the model, whose block may count on the same positions in every row.
    """
    balance, model, length = config.parallel.load_balance, config.model, config.data.seq_len
    if not config.data.document_mask or balance not in ("auto", "documents"):
        return False
    if balance == "auto" and not all(plugin.only_loss for plugin in loaded_plugins()):
        return False
    least = _WORTH_BALANCING * flops_per_token(model, length) if balance == "auto" else 0
    return attention_flops_per_token(model, length) >= least


def _groups(grid: dict[str, int], axes: Sequence[str]) -> list[list[int]]:
    ranks = np.arange(math.prod(grid.values())).reshape(*grid.values())
    last = np.moveaxis(ranks, [list(grid).index(axis) for axis in axes], range(-len(axes), 0))
    return last.reshape(-1, math.prod(grid[axis] for axis in axes)).tolist()


def _positions_in(chunks: np.ndarray, ring_rank: int) -> np.ndarray:
    mine = [ring_rank, -1 - ring_rank]
    sizes = chunks[:, mine].ravel()
    ends = chunks.cumsum().reshape(chunks.shape)[:, mine].ravel()
    skipped = ends - sizes.cumsum()  # the other ranks' tokens before each chunk
    return np.arange(sizes.sum()) + skipped.repeat(sizes)

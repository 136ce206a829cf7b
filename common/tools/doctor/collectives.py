"""The exchanges that a config will use, what each rank sends in a test of one, and what it must get back."""

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from common.config.schema import Config
from common.mesh.layout import EP_AXES, Layout
from common.model.precision import BYTES, Precision
from common.model.table import parameters

Operation = Literal["shift", "all-gather", "reduce-scatter", "all-reduce", "all-to-all"]
LINK = "link"
MAX_BYTES = {"cpu": 4 * 2**20, "cuda": 64 * 2**20}  # enough to reach a link's full rate
_PATTERN = 64  # random bits, which tell ranks apart and add up exactly even in bf16


@dataclass(frozen=True)
class Collective:
    """Every group does the exchange at once. A payload is [one part for each member, repeats, the pattern]."""

    kind: Operation
    cargo: str
    lane: str  # the mesh's name for these groups, or `LINK` for pairs of ranks
    groups: list[list[int]]
    dtype: str
    size_bytes: int

    @property
    def name(self) -> str:
        return f"{self.kind} of {self.cargo}"

    def group_of(self, rank: int) -> list[int]:
        """A rank that takes no part is alone."""
        return next((group for group in self.groups if rank in group), [rank])

    @property
    def wire_bytes(self) -> float:
        """What each rank sends."""
        share = 1 if self.kind == "shift" else (self._members - 1) / self._members
        return self._members * self._repeats * _PATTERN * BYTES[self.dtype] * share * (1 + (self.kind == "all-reduce"))

    def payload(self, rank: int) -> np.ndarray:
        parts = self._pattern(rank)[:1] if self.kind == "all-gather" else self._pattern(rank)
        narrow = parts.astype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)
        return narrow[:, None].repeat(self._repeats, axis=1)

    def arrived_intact(self, rank: int, received: np.ndarray) -> bool:
        group = self.group_of(rank)
        if len(group) == 1:
            return True
        sent, index = np.stack([self._pattern(member) for member in group]), group.index(rank)
        expected = {
            "shift": sent[index - 1],
            "all-gather": sent[:, 0],
            "reduce-scatter": sent[:, index].sum(axis=0, keepdims=True),
            "all-reduce": sent.sum(axis=0),
            "all-to-all": sent[:, index],
        }[self.kind]
        return bool((received.reshape(len(expected), self._repeats, _PATTERN) == expected[:, None]).all())

    @property
    def _members(self) -> int:
        return len(self.groups[0])

    @property
    def _repeats(self) -> int:
        return max(1, self.size_bytes // (self._members * _PATTERN * BYTES[self.dtype]))

    def _pattern(self, rank: int) -> np.ndarray:
        return np.random.default_rng(rank).integers(0, 2, (self._members, _PATTERN)).astype(np.float32)


def _groups_by_lane(layout: Layout) -> dict[str, list[list[int]]]:
    return {
        "ring": layout.ring_groups(),
        "all-to-all": layout.all_to_all_groups(),
        "shard": layout.shard_groups(),
        "replica": layout.replica_groups(),
        "tp": layout.groups_along("tp"),
        "ep": layout.groups_over(EP_AXES),
        "pp": layout.groups_along("pp"),
    }


def training_collectives(config: Config, layout: Layout, device: str) -> list[Collective]:
    """In training's groups and types, and at its sizes up to `MAX_BYTES`."""
    precision = Precision.of(config.precision, device)
    queries, keys = map(math.prod, layout.attention_shapes(config))
    weights, weight_type = sum(parameter.size for parameter in parameters(config.model)), precision.dtype("mlp")
    bucket = min(weights, int(config.parallel.bucket_mb * 2**20) // BYTES[weight_type])
    groups = _groups_by_lane(layout) | {"world": [list(range(layout.world))]}
    gathers = config.parallel.cp_mode == "allgather"
    keys_and_values = 2 * keys * (layout.ring_size if gathers else 1)
    stream = config.train.micro_batch_size * layout.local_length * config.model.d_model
    sums_type = precision.wide if layout.sums_over_hops else precision.attention
    wanted: list[tuple[Operation, str, str, str, int]] = [
        ("all-gather" if gathers else "shift", "keys", "ring", precision.attention, keys_and_values),
        ("reduce-scatter" if gathers else "shift", "key gradients", "ring", sums_type, keys_and_values),
        ("all-to-all", "heads", "all-to-all", precision.attention, queries),
        ("all-gather", "tokens", "tp", weight_type, stream),
        ("reduce-scatter", "tokens", "tp", weight_type, stream),
        ("all-to-all", "the experts' tokens", "ep", weight_type, stream * config.model.experts_per_token),
        ("reduce-scatter", "gradients", "shard", precision.reduce, bucket),
        ("all-reduce", "gradients", "replica", precision.reduce, bucket // layout.shard_size),
        ("all-gather", "weights", "shard", weight_type, bucket),
        ("all-reduce", "the loss", "world", precision.wide, 1),
    ]
    collectives = [
        Collective(kind, cargo, lane, groups[lane], dtype, min(elements * BYTES[dtype], MAX_BYTES[device]))
        for kind, cargo, lane, dtype, elements in wanted
        if len(groups[lane][0]) > 1
    ]
    size_bytes = min(stream // layout.tp * BYTES[precision.wide], MAX_BYTES[device])
    for stage in range(1, layout.pp):
        pairs = [group[stage - 1 : stage + 1] for group in groups["pp"]]
        collectives.append(
            Collective("shift", f"activations to stage {stage}", LINK, pairs, precision.wide, size_bytes)
        )
    return collectives


def link_collectives(layout: Layout, device: str, one_at_a_time: bool) -> list[Collective]:
    """Neighbours in each of the mesh's groups, in rounds in which no rank has two partners."""
    groups = [group for groups in _groups_by_lane(layout).values() for group in groups]
    links = {tuple(sorted((group[i - 1], group[i]))) for group in groups if len(group) > 1 for i in range(len(group))}
    rounds: list[list[list[int]]] = []
    for link in sorted(links):
        free = (pairs for pairs in rounds if not any(set(link) & set(pair) for pair in pairs))
        if not one_at_a_time and (pairs := next(free, None)):
            pairs.append(list(link))
        else:
            rounds.append([list(link)])
    return [Collective("shift", "a test pattern", LINK, pairs, "float32", MAX_BYTES[device]) for pairs in rounds]

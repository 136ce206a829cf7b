"""The layouts that the planner considers. All of them compute the same run. Each list has its plainest entry first."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from common.config.checks import check_config, divisors
from common.config.schema import Config
from common.errors import InputError

MESH_KEYS = tuple(f"parallel.{name}" for name in ("dp", "cp", "tp", "ep", "pp", "all_to_all_size", "shard_size"))
LAYOUT_KEYS = (
    *MESH_KEYS,
    "parallel.cp_mode",
    "parallel.sharding",
    "speed.recompute",
    "speed.mlp_chunk_tokens",
    "speed.offload",
    "speed.offload_optimizer",
)
MICRO_BATCH = "train.micro_batch_size"
_MLP_CHUNK = 4096
_MOST_STAGES = 16


class Mesh(NamedTuple):
    dp: int
    cp: int
    tp: int
    pp: int


class Exchange(NamedTuple):
    """How the ranks of cp share a sequence."""

    cp_mode: Any
    all_to_all_size: int | None


class Holding(NamedTuple):
    """Who holds the weights, and how many sequences each gathering of them serves."""

    micro_batch_size: int
    ep: int
    sharding: Any
    shard_size: int | None


class Saving(NamedTuple):
    recompute: Any
    mlp_chunk_tokens: int


class Offloads(NamedTuple):
    offload_optimizer: bool
    offload: bool


class Point(NamedTuple):
    mesh: Mesh
    exchange: Exchange
    holding: Holding
    saving: Saving
    offloads: Offloads


@dataclass(frozen=True)
class Space:
    config: Config
    count: int  # of ranks
    per_node: int
    free: Collection[str]  # every other key keeps the config's value

    def meshes(self) -> list[Mesh]:
        parallel, count = self.config.parallel, self.count
        tps = self._values("parallel.tp", divisors(math.gcd(count, self.per_node)), parallel.tp)
        cps = self._values("parallel.cp", divisors(count), parallel.cp)
        pps = self._values("parallel.pp", [pp for pp in divisors(count) if pp <= _MOST_STAGES], parallel.pp)
        meshes = (Mesh(count // (cp * tp * pp), cp, tp, pp) for pp, tp, cp in product(pps, tps, cps))
        return [mesh for mesh in meshes if math.prod(mesh) == count and self._is_worth_trying(mesh)]

    def _is_worth_trying(self, mesh: Mesh) -> bool:
        """With fewer sequences than stages, a pipeline is never full."""
        config = self.config
        sequences = config.train.global_batch_tokens // (config.data.seq_len * mesh.dp)
        has_its_dp = "parallel.dp" in self.free or mesh.dp == config.parallel.dp
        return has_its_dp and (mesh.pp in (1, config.parallel.pp) or mesh.pp <= min(sequences, config.model.n_layers))

    def exchanges(self, mesh: Mesh) -> list[Exchange]:
        parallel = self.config.parallel
        modes = self._values("parallel.cp_mode", ("ring", "ulysses", "hybrid", "allgather"), parallel.cp_mode)
        if mesh.cp == 1:
            modes = modes[:1]
        if "parallel.all_to_all_size" not in self.free:
            return [Exchange(mode, parallel.all_to_all_size) for mode in modes]
        between = divisors(mesh.cp)[1:-1]  # the two ends are a ring and Ulysses
        return [Exchange(mode, size) for mode in modes for size in (between if mode == "hybrid" else [None])]

    def holdings(self, mesh: Mesh) -> list[Holding]:
        """No sharding at all would look faster than it is, since the update's own time is not counted."""
        parallel, rows = self.config.parallel, self.config.train.micro_batch_size
        ranks, on_a_node = mesh.dp * mesh.cp, self.per_node // mesh.tp
        within_node = [on_a_node] if 1 < on_a_node < ranks else []
        choices = product(
            self._values(MICRO_BATCH, divisors(rows)[::-1], rows),
            self._values("parallel.ep", divisors(math.gcd(self.config.model.n_experts or 1, ranks)), parallel.ep),
            self._values("parallel.sharding", ["zero1", "fsdp"] if ranks > 1 else ["zero1"], parallel.sharding),
            self._values("parallel.shard_size", [None, *within_node], parallel.shard_size),
        )
        return [Holding(*choice) for choice in choices]

    def savings(self) -> list[Saving]:
        """The last saves the most."""
        speed = self.config.speed
        recomputes = self._values("speed.recompute", ("none", "selective", "full"), speed.recompute)
        chunks = self._values("speed.mlp_chunk_tokens", (0, _MLP_CHUNK), speed.mlp_chunk_tokens)
        chunks.sort(key=lambda tokens: -(tokens or math.inf))
        return [Saving(*choice) for choice in product(recomputes, chunks)]

    def offloads(self, mesh: Mesh) -> list[Offloads]:
        speed = self.config.speed
        of_optimizer = self._values("speed.offload_optimizer", (False, True), speed.offload_optimizer)
        of_activations = self._values("speed.offload", (False, True), speed.offload)
        if mesh.pp > 1:
            of_activations = of_activations[:1]  # the checks refuse stages with it
        return [Offloads(*choice) for choice in product(of_optimizer, of_activations)]

    def config_at(self, point: Point) -> Config:
        config, holding = self.config, point.holding._asdict()
        train = replace(config.train, micro_batch_size=holding.pop("micro_batch_size"))
        parallel = replace(config.parallel, **point.mesh._asdict(), **point.exchange._asdict(), **holding)
        speed = replace(config.speed, **point.saving._asdict(), **point.offloads._asdict())
        return replace(config, train=train, parallel=parallel, speed=speed)

    def is_valid(self, point: Point) -> bool:
        return passes_checks(self.config_at(point))

    def _values(self, name: str, usual: Iterable[Any], own: Any) -> list[Any]:
        return list(dict.fromkeys([*usual, own])) if name in self.free else [own]


def passes_checks(config: Config) -> bool:
    try:
        check_config(config)
    except InputError:
        return False
    return True

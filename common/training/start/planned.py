"""On GPUs, the planner chooses the keys of the layout that nobody has set. It never changes the ranks or the batch."""

import json
import os
from dataclasses import asdict, replace
from typing import NamedTuple

from common.backend.devices import granted_memory
from common.cluster.peers import Peers
from common.config.checks import check_model
from common.config.keys import settings_of
from common.planning.choice import account_of, choose, open_keys
from common.planning.machine import weakest_card
from common.plugins import load_plugins
from common.step.backend import Engine, Gpu
from common.training.start.origin import Origin, Planned

_HANDED_DOWN = "TWINRING_PLANNED"


class _Host(NamedTuple):
    gpus: list[Gpu]
    bytes_a_rank: float  # of its memory


def plan_here(origin: Origin, engine: Engine) -> Planned | None:
    """For a plain start, before it has any ranks. None if the planner has nothing to say."""
    config = origin.config()
    if config.run.device == "cpu" or (origin.keeps_layout and config.parallel.ranks == 1):
        return None
    if origin.keeps_layout and not 0 < engine.count_gpus() < config.parallel.ranks:
        return None
    origin, gpus = origin.without_stored_layout(), engine.find_gpus()
    parallel = origin.config().parallel
    count = parallel.ranks if parallel.dp else len(gpus) // parallel.ranks * parallel.ranks
    if not 0 < count <= len(gpus):
        return None
    load_plugins(config.run.plugins, engine.name)
    return _plan(origin, engine.name, [_Host(gpus[:count], granted_memory() / count)], count, count)


def plan_in_job(origin: Origin, engine: Engine, peers: Peers) -> Planned | None:
    """The first rank of each host looks at its GPUs, and rank 0 decides for all."""
    if origin.keeps_layout or origin.config().run.device == "cpu":
        return None

    def look() -> _Host | None:
        is_first = peers.hosts.index(peers.host) == peers.rank
        return _Host(engine.find_gpus(), granted_memory() / peers.ranks_on_host) if is_first else None

    seen = filter(None, peers.gather("the GPUs", peers.agree("the GPUs", look)))
    hosts = [_Host([Gpu(*gpu) for gpu in gpus], memory) for gpus, memory in seen]
    if not all(host.gpus for host in hosts):
        return None

    def decide() -> dict[str, object] | None:
        planned = _plan(origin, engine.name, hosts, peers.world, peers.ranks_per_node or 1)
        return asdict(planned) if planned else None

    decided: dict | None = peers.from_first("the layout", decide)
    return Planned(**decided) if decided else None


def _plan(origin: Origin, backend: str, hosts: list[_Host], count: int, per_node: int) -> Planned | None:
    asked = origin.config()
    check_model(asked.model, asked.rope)
    card = weakest_card([gpu for host in hosts for gpu in host.gpus], asked.run.peak_tflops)
    if not card.memory_gb:
        return None
    card = replace(card, per_node=per_node, host_gb=per_node * min(host.bytes_a_rank for host in hosts) / 1e9)
    replicas = asked.parallel.dp or max(1, count // asked.parallel.ranks_per_replica)
    config = replace(origin.leeway, replicas=replicas).apply(asked)
    free = open_keys(origin.settings, backend)
    if not (found := choose(config, backend, card, count, free)):
        return None
    chosen = settings_of(found.config)
    return Planned({name: chosen[name] for name in free}, replicas, account_of(found, config, backend, card, free))


def handing_down(planned: Planned | None) -> dict[str, str]:
    """The environment of a plain start's ranks. As flags, the planner's choice would pass for the user's."""
    return {_HANDED_DOWN: json.dumps(asdict(planned))} if planned else {}


def handed_down() -> Planned | None:
    return Planned(**json.loads(os.environ.pop(_HANDED_DOWN))) if _HANDED_DOWN in os.environ else None

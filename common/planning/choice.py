"""The layout that a start on GPUs takes, where its settings leave that open."""

import math
from collections.abc import Collection
from dataclasses import replace

from common.config.keys import KEYS, Settings, settings_of
from common.config.schema import Config
from common.errors import InputError
from common.mesh.cards import PINNABLE_SHARE, Card
from common.planning.description import describe_nearest, shortfalls
from common.planning.estimate import Estimate, as_flags, estimate
from common.planning.search import Search
from common.planning.space import LAYOUT_KEYS, passes_checks
from common.planning.timing import DEFAULT_MFU
from common.plugins import loaded_plugins

# The estimate counts no launches, and nothing for a transfer that is hidden. It cannot tell times this close apart.
_A_TIE = 1.01
_A_TIE_S = 0.005
_BEYOND_DOUBT = 1.33  # times what counts as usable: 96 GB on a card of 80, which has 85; the estimate errs by 6%
_FOLLOWS = {"parallel.shard_size": "parallel.sharding", "parallel.all_to_all_size": "parallel.cp_mode"}

# With these settings, a start has the same layout on GPUs as on a CPU.
USUAL_LAYOUT: Settings = {name: KEYS[name].default for name in LAYOUT_KEYS if KEYS[name].default is not None}


def open_keys(settings: Settings, backend: str) -> list[str]:
    """Those that the planner may choose. The plugins must be loaded."""
    closed = {name for name in LAYOUT_KEYS if settings.get(name) is not None}
    closed |= {name for name, leader in _FOLLOWS.items() if leader in closed}
    if not settings.get("model.n_experts"):
        closed.add("parallel.ep")
    if not all(plugin.only_loss for plugin in loaded_plugins()):
        closed |= {"parallel.cp", "parallel.tp"}  # its block may mix tokens, which only its author knows
    if backend == "jax" and settings.get("speed.unroll") is False:
        closed.add("speed.offload")  # which would unroll the blocks
    return [name for name in LAYOUT_KEYS if name not in closed]


def choose(
    config: Config, backend: str, card: Card, count: int, free: Collection[str], mfu: float = DEFAULT_MFU
) -> Estimate | None:
    """The plainest layout that ties with the fastest. If none fits, the nearest, unless that is beyond doubt.

    None if the config's checks refuse every layout; they will say why.
    """
    search = Search(config, backend, card, count, mfu, free)
    if fastest := search.fastest():
        return search.plainest_within(fastest.time.total_s * _A_TIE + _A_TIE_S) or fastest
    if not (nearest := search.nearest()):
        return None
    was_asked_to_pin = config.speed.offload or config.speed.offload_optimizer
    host_gb = math.inf if was_asked_to_pin else card.host_gb / PINNABLE_SHARE  # limits.py refuses what was asked
    utmost = replace(card, memory_gb=_BEYOND_DOUBT * card.memory_gb, host_gb=host_gb)
    if nearest.fits(utmost):
        return nearest
    if (other := Search(config, backend, utmost, count, mfu, free).nearest()) and other.fits(utmost):
        return other
    raise InputError(_nothing_fits(nearest, config, backend, card, count))


def _nothing_fits(nearest: Estimate, config: Config, backend: str, card: Card, count: int) -> str:
    if other := Search(config, backend, card, count).fastest():
        remedy = f"It would fit with other values than those that are set; try {other.flags(config)}"
    else:
        remedy = "Lower data.seq_len, or use more GPUs; `twinring plan` says how many"
    return f"no layout fits {count} x {card.name}. {' '.join(describe_nearest(nearest, config, card))} {remedy}"


def short_names(keys: Collection[str]) -> str:
    return ", ".join(name.partition(".")[2] for name in keys if name not in _FOLLOWS)


def account_of(found: Estimate, config: Config, backend: str, card: Card, free: Collection[str]) -> list[str]:
    """What was chosen, and why. `config` has the defaults in its place."""
    unusual = {name: value for name in free if (value := settings_of(found.config)[name]) != KEYS[name].default}
    usual = short_names([name for name in free if name not in unusual])
    chosen = [as_flags(unusual)] if unusual else []
    chosen += [f"the defaults of {usual}"] if usual else []
    need = f"an estimated {found.memory.total / 1e9:.1f} of {card.usable_bytes / 1e9:.0f} GB usable"
    if found.host_bytes:
        need += f", and {found.host_bytes / 1e9:,.0f} GB of a node's host"
    why = "IT MAY NOT FIT, and no other comes nearer"
    if found.fits(card):
        why = _against_the_defaults(found, config, backend, card)
    what = f"chose {', and '.join(chosen)}" if chosen else "every key of the layout is set"
    return [what, f"on {found.layout.world} x {card.name} that takes {need}; {why}", *shortfalls(found, card)]


def _against_the_defaults(found: Estimate, config: Config, backend: str, card: Card) -> str:
    count, per_replica = found.layout.world, config.parallel.ranks_per_replica
    config = replace(config, parallel=replace(config.parallel, dp=config.parallel.dp or max(1, count // per_replica)))
    if config == found.config:
        return "nothing left open is projected to be faster"
    if config.parallel.ranks != count or not passes_checks(config):
        return "the defaults alone would be refused"
    usual = estimate(config, backend, card)
    if not usual.fits(card):
        return f"the defaults alone would take {usual.memory.total / 1e9:.1f}"
    return f"it is projected to be {found.tokens_per_s / usual.tokens_per_s - 1:.0%} faster than the defaults alone"

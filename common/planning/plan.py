"""What `twinring plan` finds for a config on a number of cards."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from common.config.checks import MAX_RANKS, check_config, check_model, mesh_keys
from common.config.schema import Config
from common.config.sources import Request
from common.errors import InputError
from common.mesh.cards import Card
from common.model.fp8 import require_fp8
from common.planning.choice import choose
from common.planning.estimate import Estimate, estimate
from common.planning.search import Search, fewest_cards


@dataclass(frozen=True)
class Plan:
    count: int  # of cards
    configured: Estimate | None
    obstacle: str | None  # why the config's own layout cannot run on that many
    ranked: list[Estimate]  # those that fit, the fastest first
    at_a_start: Estimate | None  # what the trainer would take, keeping the keys that are set
    # If none fits:
    nearest: Estimate | None
    on_more_cards: Estimate | None


def with_teacher_by_shape(request: Request) -> Request:
    """To count a teacher takes no weights, so `distill.model` alone asks for one."""
    if request.settings.get("distill.model") and not request.settings.get("distill.teacher"):
        return replace(request, settings=request.settings | {"distill.teacher": "(distill.model)"})
    return request


def make_plan(
    base: Config, backend: str, card: Card, count: int | None, mfu: float, free: Collection[str] | None = None
) -> Plan:
    """`free` are the keys that a start would leave to the planner."""
    check_model(base.model, base.rope)
    require_fp8(base, card.name, card.capability)
    count = count or base.parallel.ranks
    if count > MAX_RANKS:
        raise InputError(f"{mesh_keys(base.parallel)} is {count}; lower it to at most {MAX_RANKS}")
    per_replica = base.parallel.ranks_per_replica
    config = replace(base, parallel=replace(base.parallel, dp=max(1, count // per_replica)))
    search = Search(config, backend, card, count, mfu)
    ranked = search.ranked()
    nearest = None if ranked else search.nearest()
    configured = obstacle = None
    try:
        check_config(config)
        if count % per_replica:
            keys = "parallel.cp x parallel.tp" + " x parallel.pp" * (base.parallel.pp > 1)
            raise InputError(f"{keys} = {per_replica} must divide --gpus={count}; change one")
        configured = estimate(config, backend, card, mfu)
    except InputError as error:
        if not (ranked or nearest):
            check_config(base)
        obstacle = str(error)
    at_a_start = None
    if free is not None and ranked:
        with suppress(InputError):
            at_a_start = choose(base, backend, card, count, free, mfu)
    larger = None if ranked else fewest_cards(config, backend, card, count, mfu)
    return Plan(count, configured, obstacle, ranked, at_a_start, nearest, larger)

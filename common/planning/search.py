"""The fastest layout that fits, by branch and bound.

There are tens of thousands of layouts, and an estimate takes milliseconds. So each first gets two lower bounds, put
together from estimates that it shares with many others:

    memory   the state, which depends on who holds the weights, and the activations, which do not
    time     that of its mesh, plus what its exchange, its holding and its recomputation each add alone

Layouts are then estimated in the order of that time, until the next cannot beat the best. A tie goes to the plainer.
Meshes with pipeline stages come last, and most are ruled out whole, by their bubble.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, groupby, product
from typing import Any, NamedTuple

from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import Layout
from common.planning.estimate import Estimate, Need, estimate, need_of, time_of
from common.planning.space import LAYOUT_KEYS, MICRO_BATCH, Mesh, Point, Saving, Space
from common.planning.timing import DEFAULT_MFU, StepTime, Waiting

_MOST_CARDS = 1024
_LONGEST_RECOMPUTE = 1.5  # no compute grows by more, and so no cover does
_DIGITS = 7  # of seconds, so that the order of a sum breaks no tie


class _Bounded(NamedTuple):
    """They sort by time, and then by plainness."""

    seconds: float
    plainness: tuple[int, ...]
    point: Point


class Search:
    def __init__(
        self,
        config: Config,
        backend: str,
        card: Card,
        count: int,
        mfu: float = DEFAULT_MFU,
        free: Collection[str] = (*LAYOUT_KEYS, MICRO_BATCH),
    ) -> None:
        self._space = space = Space(config, count, card.per_node, free)
        self._backend, self._card, self._mfu = backend, card, mfu
        self._savings, self._meshes = space.savings(), space.meshes()
        self._need: Callable[[Point], Need] = cache(lambda at: need_of(space.config_at(at), backend, card))
        self._time: Callable[[Point], StepTime] = cache(lambda at: time_of(space.config_at(at), backend, card, mfu))
        self._is_valid: Callable[[Point], bool] = cache(space.is_valid)
        self._shared: dict[Hashable, Any] = {}

    def ranked(self) -> list[Estimate]:
        """The fastest way of each cp to fit, the fastest first."""
        cps = {mesh.cp for mesh in self._meshes}
        best = (self._fastest_on([mesh for mesh in self._meshes if mesh.cp == cp]) for cp in cps)
        return [self._estimate(one.point) for one in sorted(filter(None, best))]

    def fastest(self) -> Estimate | None:
        best = self._fastest_on(self._meshes)
        return self._estimate(best.point) if best else None

    def plainest_within(self, seconds: float) -> Estimate | None:
        """Of those that fit, and whose step takes no longer."""
        for meshes in _by_stages(self._meshes):
            in_reach = (one for one in self._candidates(meshes, seconds) if one.seconds <= seconds)
            for one in sorted(in_reach, key=lambda one: one.plainness):
                if self._meets(one.point, seconds):
                    return self._estimate(one.point)
        return None

    def nearest(self) -> Estimate | None:
        """The layout that comes nearest to fitting. None if the config's checks refuse them all."""
        best, least = None, math.inf
        for meshes in _by_stages(self._meshes):
            if not least:
                break
            bare_points = chain.from_iterable(map(self._bare_points, meshes))
            leanest = [bare._replace(saving=self._savings[-1]) for bare in bare_points]
            points = [point._replace(offloads=one) for one in self._space.offloads(meshes[0]) for point in leanest]
            for point in sorted(points, key=self._excess_of_state):
                if self._excess_of_state(point) >= least:
                    break
                may_be_nearer = self._least_excess(point) < least and self._is_valid(point)
                if may_be_nearer and (excess := self._need(point).excess(self._card)) < least:
                    best, least = point, excess
        return self._estimate(best) if best else None

    def _fastest_on(self, meshes: list[Mesh]) -> _Bounded | None:
        best = self._fastest_of(self._candidates([mesh for mesh in meshes if mesh.pp == 1], math.inf), None)
        for mesh in (mesh for mesh in meshes if mesh.pp > 1):
            best = self._fastest_of(self._candidates([mesh], best.seconds if best else math.inf), best)
        return best

    def _fastest_of(self, candidates: list[_Bounded], best: _Bounded | None) -> _Bounded | None:
        for one in candidates:
            if best and one > best:
                break
            if self._meets(one.point, best.seconds if best else math.inf):
                found = one._replace(seconds=self._seconds(one.point))
                best = min(best or found, found)
        return best

    def _meets(self, point: Point, seconds: float) -> bool:
        """Whether it fits, and is as fast. The cheaper tests come first, and an offload never saves time."""
        return (
            not self._least_excess(point)
            and self._seconds(point._replace(offloads=self._space.offloads(point.mesh)[0])) <= seconds
            and self._is_valid(point)
            and self._need(point).fits(self._card)
            and self._seconds(point) <= seconds
        )

    def _candidates(self, meshes: list[Mesh], seconds: float) -> list[_Bounded]:
        """Every layout whose state fits, by the bound on its time; but none of a pipeline that must take longer."""
        meshes = [mesh for mesh in meshes if mesh.pp == 1 or self._may_take(mesh, seconds)]
        by_mesh = (self._memo(("candidates", mesh), partial(list, self._candidates_on(mesh))) for mesh in meshes)
        return sorted(chain.from_iterable(by_mesh))

    def _may_take(self, mesh: Mesh, seconds: float) -> bool:
        """Whether any saving and holding are that fast by their compute and bubble alone, and may fit."""
        exchanges, offloads = self._space.exchanges(mesh), self._space.offloads(mesh)
        for holding in self._space.holdings(mesh):
            bare_points = (Point(mesh, exchange, holding, self._savings[0], offloads[0]) for exchange in exchanges)
            if not (bare := next(filter(self._is_valid, bare_points), None)):
                continue
            fast = (one for one in self._savings if self._compute_s(bare, one) * self._slowdown(bare) <= seconds)
            points = (bare._replace(saving=saving, offloads=one) for saving in fast for one in offloads)
            if not all(map(self._least_excess, points)):
                return True
        return False

    def _candidates_on(self, mesh: Mesh) -> Iterator[_Bounded]:
        first, every_offload = None, self._space.offloads(mesh)
        for place, bare in enumerate(self._bare_points(mesh)):
            with_room = [one for one in every_offload if not self._excess_of_state(bare._replace(offloads=one))]
            if not with_room:
                continue
            first = first or bare
            for order, saving in enumerate(self._savings):
                seconds = self._least_seconds(bare, first, saving)
                for offloads in with_room:
                    point = Point(mesh, bare.exchange, bare.holding, saving, offloads)
                    yield _Bounded(seconds, (mesh.pp, *offloads, mesh.tp, order, place, mesh.cp), point)

    def _bare_points(self, mesh: Mesh) -> list[Point]:
        """The valid exchanges and holdings of a mesh. A point is bare if it has the plainest saving and offloads."""
        choices = product(self._space.exchanges(mesh), self._space.holdings(mesh))
        saving, offloads = self._savings[0], self._space.offloads(mesh)[0]
        bare_points = (Point(mesh, exchange, holding, saving, offloads) for exchange, holding in choices)
        return list(filter(self._is_valid, bare_points))

    def _least_seconds(self, bare: Point, first: Point, saving: Saving) -> float:
        """`first` is the bare point of this mesh from which the others are reckoned."""
        stretch = 1 if saving == bare.saving else _LONGEST_RECOMPUTE

        def alone(point: Point) -> float:
            offloads = point.offloads._replace(offload=False)  # whose traffic recomputation would shrink
            time = self._time(point._replace(offloads=offloads))
            return time.compute_s + sum(max(0, one.seconds - stretch * one.cover_s) for one in time.transfers)

        def together() -> float:
            exchange, holding = first._replace(exchange=bare.exchange), first._replace(holding=bare.holding)
            return alone(exchange) + alone(holding) - alone(first)

        recomputing = self._compute_s(bare, saving) - self._compute_s(bare, bare.saving)
        return round((self._memo((bare, stretch), together) + recomputing) * self._slowdown(bare), _DIGITS)

    def _slowdown(self, point: Point) -> float:
        def of_pipeline() -> float:
            config = self._space.config_at(point)
            return Waiting.of(config, Layout.of(config).micro_batches(config.train)).slowdown

        return self._memo((point.mesh, point.holding.micro_batch_size), of_pipeline)

    def _compute_s(self, bare: Point, saving: Saving) -> float:
        """With the ranks in balance, it is the same on every mesh, but for a recurrence's wider state."""

        def in_balance() -> float:
            config = self._space.config_at(bare._replace(saving=saving))
            config = replace(config, parallel=replace(config.parallel, load_balance="headtail"))
            return time_of(config, self._backend, self._card, self._mfu).compute_s

        return self._memo((saving, bare.mesh.cp > 1 and self._space.config.model.is_recurrent), in_balance)

    def _least_state(self, point: Point) -> Need:
        def without_a_step() -> Need:
            need = self._of_first_stage(point)
            memory = need.memory._replace(activations=0, working=0, gaps=0, teacher_working=0)
            return Need(memory, need.pinned._replace(activations=0))

        return self._memo((point.mesh.tp, point.mesh.pp, point.holding, point.offloads), without_a_step)

    def _of_first_stage(self, point: Point) -> Need:
        """The parts of a bound must be of one stage, and this one keeps the most micro-batches."""
        if point.mesh.pp == 1:
            return self._need(point)
        return need_of(self._space.config_at(point), self._backend, self._card, only_first_stage=True)

    def _excess_of_state(self, point: Point) -> float:
        return self._least_state(point).excess(self._card)

    def _least_excess(self, point: Point) -> float:
        """With the activations of the plainest exchange, which copies no heads."""
        mesh, holding, state = point.mesh, point.holding, self._least_state(point)
        step = self._memo(
            (mesh, holding.micro_batch_size, holding.ep, point.saving, point.offloads.offload),
            lambda: self._of_first_stage(point._replace(exchange=self._space.exchanges(mesh)[0])),
        )
        memory = state.memory._replace(activations=step.memory.activations)
        return Need(memory, state.pinned._replace(activations=step.pinned.activations)).excess(self._card)

    def _memo(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """What all the layouts that have this key in common share."""
        if key not in self._shared:
            self._shared[key] = work()
        return self._shared[key]

    def _seconds(self, point: Point) -> float:
        return round(self._time(point).total_s, _DIGITS)

    def _estimate(self, point: Point) -> Estimate:
        return estimate(self._space.config_at(point), self._backend, self._card, self._mfu)


def _by_stages(meshes: list[Mesh]) -> list[list[Mesh]]:
    return [list(alike) for _, alike in groupby(meshes, lambda mesh: mesh.pp)]


def fewest_cards(config: Config, backend: str, card: Card, more_than: int, mfu: float = DEFAULT_MFU) -> Estimate | None:
    """The best layout on the next power of two that has one."""
    count = 1 << more_than.bit_length()
    while count <= _MOST_CARDS:
        search = Search(config, backend, card, count, mfu)
        if (nearest := search.nearest()) and nearest.fits(card):
            return search.fastest()
        count *= 2
    return None

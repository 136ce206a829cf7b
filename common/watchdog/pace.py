"""Names a rank that is steadily slow. In lockstep every rank's step takes as long, so each measures itself apart."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from common.cluster.peers import Peers
from common.threads import in_background

T = TypeVar("T")
_COMPARE_EVERY = 10  # steps
_STEADY = 3  # comparisons in a row
_NAP_S = 0.05
_SLOWER = 1.5  # on the probe
_SHARE_LOST = 0.1  # of the wall time


class Pace:
    def __init__(self, peers: Peers, probe: Callable[[], float], warn: Callable[[str], None], enabled: bool) -> None:
        """`probe` times a small fixed piece of work on this process's device."""
        self._peers, self._probe, self._warn = peers, probe, warn
        self._enabled = enabled and peers.world > 1
        self._reading_s = self._paused_s = self._elapsed_s = 0.0
        self._history: deque[dict[int, str]] = deque(maxlen=_STEADY)
        self._named: set[int] = set()
        if self._enabled:
            in_background(self._count_pauses, "pace")

    def timed(self, read: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = read()
        self._reading_s += time.perf_counter() - started
        return result

    def compare(self, step: int, step_s: float) -> None:
        self._elapsed_s += step_s
        if not self._enabled or (step + 1) % _COMPARE_EVERY:
            return
        mine = [self._probe(), self._reading_s / self._elapsed_s, min(1, self._paused_s / self._elapsed_s)]
        self._reading_s = self._paused_s = self._elapsed_s = 0.0
        self._history.append(slow_ranks(self._peers.gather("the pace", mine)))
        steady = {rank for rank in self._history[-1] if sum(rank in slow for slow in self._history) == _STEADY}
        for rank in sorted(steady - self._named):
            self._warn(f"{self._peers.describe([rank])} is steadily slow: {self._history[-1][rank]}")
        self._named = steady | (self._named & self._history[-1].keys())

    def _count_pauses(self) -> None:
        """A process that is throttled, swapping or being stopped oversleeps."""
        while True:
            started = time.perf_counter()
            time.sleep(_NAP_S)
            late = time.perf_counter() - started - _NAP_S
            self._paused_s += late if late > _NAP_S / 2 else 0


def slow_ranks(reports: list[list[float]]) -> dict[int, str]:
    """From each rank's (probe seconds, share of time reading data, share of time paused)."""
    slow = {}
    for rank, (probe, reading, paused) in enumerate(reports):
        others = [statistics.median(column) for column in zip(*reports[:rank], *reports[rank + 1 :], strict=True)]
        if paused - others[2] > _SHARE_LOST:
            slow[rank] = f"its process does not run {paused:.0%} of the time; look for throttling or swapping"
        elif reading - others[1] > _SHARE_LOST:
            slow[rank] = f"it waits for its data {reading:.0%} of the time; look at its file system"
        elif probe > _SLOWER * others[0]:
            slow[rank] = f"its device takes {probe / others[0]:.1f} x as long for a matmul; look at clocks and cooling"
    return slow

"""Where this rank is: its step, its phase and its exchanges. The trainer writes; the watchdog's thread reads."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

# The lanes of `Peers`. Their agreements are no sign of progress: a rank can poll for ever for a save that is stuck.
HOST, SAVE = "host", "save"
LINK = "link"  # begins the name of a lane between two pipeline stages


@dataclass
class Exchange:
    """On a GPU the two checks ask the device, which runs behind the host: a call's return proves nothing."""

    name: str
    lane: str  # exchanges of one lane and group happen in one order on all its members
    group: Sequence[int]
    number: int  # in that order
    waits_for: Sequence[int]
    order: int | None = None  # its place among this rank's waits; None while other work overlaps it
    has_arrived: Callable[[], bool] = lambda: True  # all work before the wait is done
    is_done: Callable[[], bool] = lambda: False
    posted_at: float = field(default_factory=time.monotonic)
    took_s: float | None = None  # as the host saw it

    def finish(self, is_done: Callable[[], bool] = lambda: True) -> None:
        self.is_done = is_done
        self.took_s = time.monotonic() - self.posted_at

    def describe(self) -> dict[str, Any]:
        ranks = {"group": list(self.group), "waits_for": list(self.waits_for)}
        return {"name": self.name, "lane": self.lane, "number": self.number, **ranks}


class Progress:
    def __init__(self) -> None:
        self.step: int | None = None
        self.phase = "start"
        self.is_watched = False
        self._ticks = 0
        self._waits = itertools.count()
        self._counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._open: list[Exchange] = []
        self._last_finished: Exchange | None = None
        self._took_s: dict[tuple[str, str], float | None] = {}  # the last of each kind
        self._lock = threading.Lock()

    def enter(self, phase: str, step: int | None = None) -> None:
        """Also counts as a sign of progress, so long work calls it again and again."""
        with self._lock:
            self.phase, self.step = phase, self.step if step is None else step
            self._ticks += 1
            self._sweep()

    def post(self, name: str, group: Sequence[int], lane: str, waits_for: Sequence[int] | None = None) -> Exchange:
        with self._lock:
            self._counts[lane, tuple(group)] += 1
            self._open.append(Exchange(name, lane, group, self._counts[lane, tuple(group)], waits_for or group))
            return self._open[-1]

    def wait_for(self, exchange: Exchange, has_arrived: Callable[[], bool] = lambda: True) -> None:
        exchange.has_arrived, exchange.order = has_arrived, next(self._waits)

    @contextmanager
    def exchange(self, name: str, group: Sequence[int], lane: str) -> Iterator[Exchange]:
        """An exchange that is over when the call returns. After an error it stays open, as evidence."""
        exchange = self.post(name, group, lane)
        self.wait_for(exchange)
        yield exchange
        exchange.finish()

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            self._sweep()
            awaited = sorted((each for each in self._open if each.order is not None), key=lambda each: each.order or 0)
            waiting = next((each for each in awaited if each.lane != SAVE), None)
            saving = next((each for each in awaited if each.lane == SAVE), None)
            return {
                "step": self.step,
                "phase": self.phase,
                "ticks": self._ticks,
                "waiting": waiting.describe() if waiting and _ask(waiting.has_arrived) else None,
                "took_before_s": self._took_s.get((waiting.lane, waiting.name)) if waiting else None,
                "saving": saving.describe() if saving else None,
                "last_finished": self._last_finished.describe() if self._last_finished else None,
                "posted": [[lane, list(group), count] for (lane, group), count in self._counts.items()],
            }

    def _sweep(self) -> None:
        still_open = []
        for exchange in self._open:
            if not _ask(exchange.is_done):
                still_open.append(exchange)
            elif exchange.lane not in (HOST, SAVE):
                self._last_finished = exchange
                self._took_s[exchange.lane, exchange.name] = exchange.took_s
                self._ticks += 1
        self._open = still_open


def _ask(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except RuntimeError:  # a device that has failed; the trainer's next call on it raises the error
        return False

"""Decides when a rank's lack of progress is a hang."""

from collections.abc import Callable

from common.watchdog.heartbeats import Record, Records

_TIMES_AS_LONG = 3


class StallClock:
    """Time here is what this watchdog has seen pass, so a job that was suspended as a whole has not hung."""

    def __init__(self, timeout_s: float, poll_s: float, busy_limit_s: float, follows_steps: bool = False) -> None:
        """With `follows_steps`, live ranks also get three times the longest silence that has ended well.

        In JAX that silence is a whole step. In PyTorch it is a phase, or the time between two exchanges.
        """
        self._timeout_s = timeout_s
        self._poll_s = poll_s
        self._busy_limit_s = busy_limit_s
        self._follows_steps = follows_steps
        self._patience_s = timeout_s
        self.idle_s = 0.0  # since this rank last made progress
        self._ticks = -1
        self._excused_at = 0.0
        self._heard: dict[int, tuple[Record, float]] = {}  # each rank's latest record, and when it came

    def is_hang(self, elapsed_s: float, own: Record, read_all: Callable[[], Records]) -> bool:
        """Call at each poll. A compile, a load or a save may outlast the timeout, as long as every heart beats."""
        self.idle_s += min(elapsed_s, 2 * self._poll_s + 1)
        if own["ticks"] != self._ticks:
            if self._follows_steps:
                self._patience_s = max(self._patience_s, _TIMES_AS_LONG * (self.idle_s - self._excused_at))
            self._ticks, self.idle_s, self._excused_at, self._heard = own["ticks"], 0, 0, {}
        if own.get("busy"):
            self._excused_at = self.idle_s
        if self.idle_s <= self._timeout_s / 2:
            return False  # a healthy job never reads the other ranks' files
        for rank, record in (read_all() | {own["rank"]: own}).items():
            self._note(rank, record)
        if self.idle_s <= self._timeout_s:
            return False
        unexcused = self.idle_s - self._excused_at > self._patience_s or self.idle_s > self._busy_limit_s
        return unexcused or any(self._has_stopped(record, since) for record, since in self._heard.values())

    def _note(self, rank: int, record: Record) -> None:
        earlier, _ = self._heard.get(rank, (None, 0))
        if earlier is None or earlier.get("beat") != record.get("beat"):
            self._heard[rank] = record, self.idle_s
            if record.get("busy") or (earlier and earlier.get("ticks") != record.get("ticks")):
                self._excused_at = self.idle_s

    def _has_stopped(self, record: Record, since: float) -> bool:
        """A library that loads or compiles may hold Python's lock for a while."""
        return self.idle_s - since > self._timeout_s / (1 if record.get("busy") else 2)

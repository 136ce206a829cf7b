"""Reasons to save and leave early. Any one rank may find one; the loop shares it, so all stop on the same step."""

import os
import signal
import time
from pathlib import Path

import psutil

from common.caller import caller_asks_to_stop
from common.cluster.launch import STOP_SIGNALS, tell_of_second_interrupt
from common.process import heeded

STOP_FILE = "STOP"
# The Slurm script sets this variable, in seconds since 1970, and requeues a run that has stopped for this reason.
END_TIME = "TWINRING_END_TIME"
TIME_LIMIT = "the time limit of the job"
_LEAST_SAVE_S = 300
_SHARE_FOR_SAVE = 0.1  # of a job too short to spare that long


class _Rounds:
    """Times from one step's end to the next, so with any validation and any pause for a save."""

    def __init__(self) -> None:
        self.first_s: float | None = None  # it compiles, so it is a measure only until there is another
        self.longest_later_s = 0.0
        self._last_end: float | None = None

    def end_one(self, now: float) -> None:
        if self._last_end is not None and self.first_s is None:
            self.first_s = now - self._last_end
        elif self._last_end is not None:
            self.longest_later_s = max(self.longest_later_s, now - self._last_end)
        self._last_end = now


class StopRequests:
    def __init__(self) -> None:
        self._signal: str | None = None
        self._started = psutil.Process().create_time()
        end = os.environ.get(END_TIME, "")
        self._end = int(end) if end.isdecimal() else None
        self._rounds = _Rounds()

    def listen(self) -> None:
        # A rank under our own launcher ignores SIGINT, and hears of a Ctrl-C as SIGTERM.
        for number in heeded(*STOP_SIGNALS, signal.SIGINT):
            signal.signal(number, self._note)

    def reason(self, folder: Path | None, max_minutes: float | None, step_s: float, save_s: float = 0) -> str | None:
        """Ask before the first step, and after each. `folder` is given on rank 0 only. A time not yet known is 0."""
        now = time.time()
        self._rounds.end_one(now)
        step_s = step_s or self._rounds.first_s or 0
        if self._signal:
            return self._signal
        if caller_asks_to_stop():
            return "the calling program"
        if folder and (folder / STOP_FILE).exists():
            (folder / STOP_FILE).unlink(missing_ok=True)  # or the next start would stop at once
            return f"the file {STOP_FILE}"
        if max_minutes and now - self._started + step_s + save_s > 60 * max_minutes:
            return f"train.max_minutes={max_minutes:g}"
        return TIME_LIMIT if self._is_end_near(now, step_s, save_s) else None

    def _is_end_near(self, now: float, step_s: float, save_s: float) -> bool:
        """Every start takes one step, or a job that is too short would requeue for ever and learn nothing."""
        if self._end is None or self._rounds.first_s is None:
            return False
        for_step = 2 * self._rounds.longest_later_s or step_s  # a validation may come both before it and after it
        for_save = max(2 * save_s, min(_LEAST_SAVE_S, _SHARE_FOR_SAVE * (self._end - self._started)))
        return now + for_step + for_save > self._end

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._signal == "SIGINT":
                raise KeyboardInterrupt
            tell_of_second_interrupt()
        self._signal = signal.Signals(number).name

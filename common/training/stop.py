"""Reasons to save and leave early. Any one rank may find one; they share it, so all stop on the same step."""

import os
import signal
import time
from pathlib import Path

import psutil

from common.caller import caller_asks_to_stop
from common.checkpoints.state import RunState
from common.cluster.launch import STOP_SIGNALS, tell_of_second_interrupt
from common.process import heeded
from common.step.backend import Backend, Memory
from common.step.callbacks import Callback, Step, Stop
from common.training.checkpoints import Checkpoints
from common.training.log import Log
from common.training.start.run import Run

STOP_FILE = "STOP"
# The Slurm script sets this variable, in seconds since 1970, and requeues a run that has stopped for this reason.
END_TIME = "TWINRING_END_TIME"
TIME_LIMIT = "the time limit of the job"
_LEAST_SAVE_S = 300
_SHARE_FOR_SAVE = 0.1  # of a job too short to spare that long


class StopRequests:
    """Those that this process has had."""

    def __init__(self) -> None:
        self._signal: str | None = None
        self._started = psutil.Process().create_time()
        end = os.environ.get(END_TIME, "")
        self._end = int(end) if end.isdecimal() else None
        # Times from one step's end to the next, so with any validation and any pause for a save.
        self._last_end: float | None = None
        self._first_s: float | None = None  # it compiles, so it is a measure only until there is another
        self._longest_later_s = 0.0

    def listen(self) -> None:
        # A rank under our own launcher ignores SIGINT, and hears of a Ctrl-C as SIGTERM.
        for number in heeded(*STOP_SIGNALS, signal.SIGINT):
            signal.signal(number, self._note)

    @property
    def has_signal(self) -> bool:
        return bool(self._signal)

    def reason(self, folder: Path | None, max_minutes: float | None, step_s: float, save_s: float = 0) -> str | None:
        """Ask before the first step, and after each. `folder` is given on rank 0 only. A time not yet known is 0."""
        now = time.time()
        if self._last_end is not None and self._first_s is None:
            self._first_s = now - self._last_end
        elif self._last_end is not None:
            self._longest_later_s = max(self._longest_later_s, now - self._last_end)
        self._last_end = now
        step_s = step_s or self._first_s or 0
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
        if self._end is None or self._first_s is None:
            return False
        for_step = 2 * self._longest_later_s or step_s  # a validation may come both before it and after it
        for_save = max(2 * save_s, min(_LEAST_SAVE_S, _SHARE_FOR_SAVE * (self._end - self._started)))
        return now + for_step + for_save > self._end

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._signal == "SIGINT":
                raise KeyboardInterrupt
            tell_of_second_interrupt()
        self._signal = signal.Signals(number).name


class StopCheck(Callback[RunState]):
    """One agreement after each step carries all that the ranks must share: requests, failed writes, and memory."""

    def __init__(self, run: Run, backend: Backend, log: Log, checkpoints: Checkpoints, requests: StopRequests) -> None:
        self._run, self._backend, self._log = run, backend, log
        self._checkpoints, self._requests = checkpoints, requests
        self.stop: Stop | None = None  # the latest answer, which outlasts a rollback
        self.memory = Memory(0, 0)  # the most on any rank

    def after_step(self, state: RunState, step: Step) -> Stop | None:
        return self.ask(state)

    def ask(self, state: RunState | None = None) -> Stop | None:
        """Raises on every rank if a save has failed on any. Between steps, give it the state."""
        run, train, saver = self._run, self._run.config.train, self._checkpoints.saver
        run.progress.enter("report")
        folder = run.path if run.folder else None
        request = self._requests.reason(
            folder, train.max_minutes, self._log.typical_step_s, self._checkpoints.longest_save_s
        )
        report = [request or self._log.failure, saver.failure, *self._backend.memory()]
        reasons, failed_saves, peaks, reserved = zip(*run.peers.gather("the step", report), strict=True)
        saver.check(list(failed_saves))
        self.memory = Memory(max(peaks), max(reserved))
        if state and train.stop_at is not None and state.step >= train.stop_at:
            reasons = (f"train.stop_at={train.stop_at}",)
        self.stop = next((Stop(reason) for reason in reasons if reason), None)
        return self.stop

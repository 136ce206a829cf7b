"""Reasons to save and leave early. Any one rank may find one; the loop shares it, so all stop on the same step."""

import signal
import time
from pathlib import Path

import psutil

from common.caller import caller_asks_to_stop
from common.cluster.launch import STOP_SIGNALS, tell_of_second_interrupt
from common.process import heeded

STOP_FILE = "STOP"


class StopRequests:
    def __init__(self) -> None:
        self._signal: str | None = None
        self._started = psutil.Process().create_time()

    def listen(self) -> None:
        # A rank under our own launcher ignores SIGINT, and hears of a Ctrl-C as SIGTERM.
        for number in heeded(*STOP_SIGNALS, signal.SIGINT):
            signal.signal(number, self._note)

    def reason(self, folder: Path | None, max_minutes: float | None, step_s: float) -> str | None:
        """`folder` is given on rank 0 only."""
        if self._signal:
            return self._signal
        if caller_asks_to_stop():
            return "the calling program"
        if folder and (folder / STOP_FILE).exists():
            (folder / STOP_FILE).unlink(missing_ok=True)  # or the next start would stop at once
            return f"the file {STOP_FILE}"
        if max_minutes and time.time() - self._started + step_s > 60 * max_minutes:
            return f"train.max_minutes={max_minutes:g}"
        return None

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._signal == "SIGINT":
                raise KeyboardInterrupt
            tell_of_second_interrupt()
        self._signal = signal.Signals(number).name

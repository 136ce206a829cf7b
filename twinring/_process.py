"""Runs one of the backends' commands in a new process, and follows it. common/caller.py is the other end.

A framework takes a process over: it fixes its devices and flags on first use, starts threads, and on a hang can only be
left by exiting. So the caller's process, which may be a notebook, never imports one.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from common.caller import CALLER, GO_ON, MESSAGES
from common.cluster.launch import STOP_SIGNALS, python_with_same_path
from common.errors import BAD_INPUT, Fault, InputError
from common.process import handlers_restored, heeded

OnRow = Callable[[dict[str, float]], object]
_POLL_S = 0.02


def run_command(module: str, arguments: Sequence[str], on_row: OnRow | None, quiet: bool) -> dict[str, Any]:
    """Returns the last message of each kind. Whatever ends this call early, a run first gets the time to save."""
    with tempfile.TemporaryDirectory(prefix="twinring_") as name, _deferred_signals() as signals:
        command = _Command(Path(name), ["-m", module, *arguments], quiet)
        try:
            while command.follow(on_row):
                while signals.unsent:
                    command.process.send_signal(signals.unsent.pop())
        except BaseException:
            command.process.terminate()
            while command.follow(None):
                pass
            raise
        finally:
            command.close()
    return command.outcome()


class _Command:
    def __init__(self, folder: Path, arguments: list[str], quiet: bool) -> None:
        self._told: dict[str, Any] = {}
        self._quiet = quiet
        self._last_output = ""
        self._go_on = (folder / GO_ON).open("w")
        fcntl.flock(self._go_on, fcntl.LOCK_EX)
        self._messages = _Tail(folder / MESSAGES)
        self._output = _Tail(folder / "output")
        command, environment = python_with_same_path(arguments, os.environ | {CALLER: str(folder)})
        # A terminal gets the progress bar. Anything else, such as a notebook, gets lines through `sys.stdout`.
        with (folder / "output").open("a") as file:
            output = None if sys.stdout.isatty() and not quiet else file
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )

    def follow(self, on_row: OnRow | None) -> bool:
        """Passes on what is new. Returns whether more may come."""
        time.sleep(_POLL_S)
        is_running = self.process.poll() is None
        if text := self._output.new_lines():
            self._last_output = (self._last_output + text)[-2000:]
            if not self._quiet:
                print(text, end="", flush=True)
        for kind, value in map(json.loads, self._messages.new_lines().splitlines()):
            self._told[kind] = value
            # NumPy's and torch's True will do too, but not a count such as `file.write` returns.
            if kind == "row" and on_row and _is_true(on_row(value)):
                fcntl.flock(self._go_on, fcntl.LOCK_UN)
        return is_running

    def close(self) -> None:
        self.process.kill()  # its ranks follow it
        self.process.wait()
        for file in (self._go_on, self._messages.file, self._output.file):
            file.close()

    def outcome(self) -> dict[str, Any]:
        status = self.process.returncode
        if not status:
            return self._told
        message = self._told.get("error") or f"it ended with status {status}:\n{self._last_output}"
        raise InputError(message) if status == BAD_INPUT else Fault(message)


class _Tail:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.file: TextIO = path.open(errors="replace")
        self._unfinished = ""

    def new_lines(self) -> str:
        whole, end, self._unfinished = (self._unfinished + self.file.read()).rpartition("\n")
        return whole + end


def _is_true(answer: Any) -> bool:
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is True


class _Signals:
    def __init__(self) -> None:
        self.heard: list[int] = []
        self.unsent: list[int] = []

    def note(self, number: int, _frame: object) -> None:
        self.heard.append(number)
        self.unsent.append(number)


@contextmanager
def _deferred_signals() -> Iterator[_Signals]:
    """A scheduler's signal goes to the run first. Once that has saved, the signal does here what it would have done."""
    signals = _Signals()
    numbers = heeded(*STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else []
    try:
        with handlers_restored(*numbers):
            for number in numbers:
                signal.signal(number, signals.note)
            yield signals
    finally:
        for heard in dict.fromkeys(signals.heard):
            signal.raise_signal(heard)

"""Runs one of the backends' commands for a calling program, and follows it. common/caller.py is the other end."""

import fcntl
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from common.caller import CALLER, GO_ON, MESSAGES
from common.process import handlers_restored, heeded

OnRow = Callable[[dict[str, float]], object]
_POLL_S = 0.02


@contextmanager
def noted_signals(*wanted: signal.Signals) -> Iterator[list[int]]:
    """A list that fills with the signals that come. They end nothing here, since the run must first save."""
    heard: list[int] = []
    numbers = heeded(*wanted) if threading.current_thread() is threading.main_thread() else []
    with handlers_restored(*numbers):
        for number in numbers:
            signal.signal(number, lambda received, _frame: heard.append(received))
        yield heard


class Call(ExitStack):
    """A running command, which ends with this context. Without `on_output`, it writes to this process's own streams.

    It has a process group of its own, so it gets each signal once: from here.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_output: Callable[[str], None] | None = None,
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="twinring_")))
        self._go_on = self.enter_context((folder / GO_ON).open("w"))
        self._messages = self.enter_context(closing(_Tail(folder / MESSAGES)))
        self._output = self.enter_context(closing(_Tail(folder / "output")))
        self._on_output = on_output
        self._signals_sent = 0
        self.told: dict[str, Any] = {}  # the last message of each kind
        fcntl.flock(self._go_on, fcntl.LOCK_EX)
        stream = self.enter_context((folder / "output").open("a")) if on_output else None
        variables = {**environment, CALLER: str(folder)}
        self.process = subprocess.Popen(
            command, env=variables, stdin=stdin, stdout=stream, stderr=stream, process_group=0
        )
        self.callback(self._kill)

    def follow(self, heard: Sequence[int] = (), on_row: OnRow | None = None, until: str | None = None) -> None:
        """To its end, or until it has told that kind of message. It gets the signals as they come into `heard`.

        If `on_row` returns True, it is asked to stop.
        """
        has_ended = False
        while not has_ended and until not in self.told:
            time.sleep(_POLL_S)
            has_ended = self.process.poll() is not None
            if self._on_output and (text := self._output.new_lines()):
                self._on_output(text)
            for kind, value in _messages_in(self._messages.new_lines()):
                self.told[kind] = value
                if kind == "row" and on_row and _is_true(on_row(value)):
                    fcntl.flock(self._go_on, fcntl.LOCK_UN)
            for number in heard[self._signals_sent :]:
                self.process.send_signal(number)
                self._signals_sent += 1

    def _kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def call(
    command: Sequence[str],
    environment: Mapping[str, str],
    heard: Sequence[int],
    on_row: OnRow | None = None,
    on_output: Callable[[str], None] | None = None,
) -> tuple[int, dict[str, Any]]:
    """The exit status, and the last message of each kind. Whatever ends this call early, a run first saves."""
    with Call(command, environment, on_output) as running:
        try:
            running.follow(heard, on_row)
        except BaseException:
            running.process.terminate()
            running.follow(heard)
            raise
    return running.process.returncode, running.told


class _Tail:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open(errors="replace")
        self._unfinished = ""

    def new_lines(self) -> str:
        whole, end, self._unfinished = (self._unfinished + self._file.read()).rpartition("\n")
        return whole + end

    def close(self) -> None:
        self._file.close()


def _messages_in(text: str) -> Iterator[list[Any]]:
    for line in text.splitlines():
        with suppress(ValueError):  # a full disk has cut it short
            yield json.loads(line)


def _is_true(answer: Any) -> bool:
    """NumPy's and torch's True will do too, but not a count such as `file.write` returns."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is True

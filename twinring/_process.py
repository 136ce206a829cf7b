"""Runs one of Twinring's commands in a new process.

A framework takes a process over: it fixes its devices and flags on first use, starts threads, and on a hang can only be
left by exiting. So the caller's process, which may be a notebook, never imports one.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from common.cluster.call import Call, OnRow, call, noted_signals
from common.cluster.launch import STOP_SIGNALS, python_with_same_path
from common.config.keys import parse_settings, show
from common.errors import BAD_INPUT, Fault, InputError
from common.files import writing

Place = str | os.PathLike[str]
_TIME_TO_END_S = 30


def as_word(place: Place) -> str:
    """A path that no parser takes for a flag."""
    return f"./{name}" if (name := os.fspath(place)).startswith("-") else name


def as_flags(overrides: Mapping[str, Any] | None = None, **options: Any) -> list[str]:
    """Config keys, and a tool's own options. Those that are None or False are left out."""
    flags = [f"--{name}={show(value)}" for name, value in parse_settings(dict(overrides or {})).items()]
    for name, value in options.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is not None and value is not False:
            is_list = isinstance(value, Iterable) and not isinstance(value, str)
            flags.append(f"--{name}={','.join(map(str, value)) if is_list else value}")
    return flags


class _Output:
    """A terminal gets the progress bar. Anything else, such as a notebook, gets lines through `sys.stdout`."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._last = ""
        self.listener = None if sys.stdout.isatty() and not quiet else self._relay

    def _relay(self, text: str) -> None:
        self._last = (self._last + text)[-2000:]
        if not self._quiet:
            print(text, end="", flush=True)

    def error(self, status: int, told: dict[str, Any]) -> Exception:
        message = told.get("error") or f"it ended with status {status}:\n{self._last}"
        return InputError(message) if status == BAD_INPUT else Fault(message)


def run_command(module: str, arguments: Sequence[str], result: str, quiet: bool, on_row: OnRow | None = None) -> Any:
    """Returns what it has told as `result`."""
    output = _Output(quiet)
    heard: list[int] = []
    try:
        with noted_signals(*STOP_SIGNALS) as heard:
            status, told = call(*python_with_same_path(["-m", module, *arguments]), heard, on_row, output.listener)
    finally:  # the run has saved, so a scheduler's signal may now do here what it would have done
        for number in dict.fromkeys(heard):
            signal.raise_signal(number)
    if status:
        raise output.error(status, told)
    if result not in told:
        raise Fault("the command has ended, but could not hand over its result under TMPDIR; free some space")
    return told[result]


class Server:
    """A command that answers one request after another, until its input ends."""

    def __init__(self, module: str, arguments: Sequence[str], quiet: bool) -> None:
        self._output = _Output(quiet)
        with writing("the model's temporary files"):
            self._call = Call(
                *python_with_same_path(["-m", module, *arguments]), self._output.listener, subprocess.PIPE
            )
        assert self._call.process.stdin
        self._input = self._call.process.stdin
        self._exchange(b"", "ready")

    def ask(self, request: Any) -> Any:
        if self._input.closed:
            raise InputError("this model's ranks have ended; make a new one, and use it inside its `with` block")
        return self._exchange(json.dumps(request).encode() + b"\n", "answers")

    def close(self, patience_s: float = _TIME_TO_END_S) -> None:
        with self._call:
            if not patience_s:
                self._call.close()
            with suppress(BrokenPipeError):
                self._input.close()
            with suppress(subprocess.TimeoutExpired):
                self._call.process.wait(patience_s)

    def _exchange(self, line: bytes, kind: str) -> Any:
        try:
            with suppress(BrokenPipeError):  # it has ended, and its status says why
                self._input.write(line)
                self._input.flush()
            self._call.follow(until=kind)
            if kind not in self._call.told:
                raise self._output.error(self._call.process.returncode, self._call.told)
        except BaseException:  # after a Ctrl-C too: the answer that is under way would be taken for the next
            self.close(patience_s=0)
            raise
        return self._call.told.pop(kind)

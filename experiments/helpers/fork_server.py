"""Starts work as a fork of a process that has done the slow imports, and nothing else.

Importing a framework is most of what a tiny job costs, and the parity suite, the chaos trial and the tests start
hundreds. The server never computes, so each fork starts as clean as a new trainer. multiprocessing has a fork server
too, but only one for a process, and these need one for each framework and environment.
"""

import contextlib
import json
import os
import pickle
import runpy
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from common.cluster.entry import leave_now
from common.cluster.launch import python_with_same_path
from common.errors import FAULT

Work = Callable[[], object]  # it is pickled, so a module's function or a `partial` of one


class ForkServer:
    """Use as a context. `setup` runs once, in the server, and `variables` are added to its environment."""

    def __init__(self, setup: Work, **variables: str) -> None:
        arguments = ["-m", __name__, pickle.dumps(setup).hex()]
        command, environment = python_with_same_path(arguments, os.environ | variables)
        self._server = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Forks that still run are killed."""
        with self._lock:
            self._server.communicate()

    def fork(self, work: Work, log: Path | None = None) -> "Forked":
        return Forked(self, self.ask(work=pickle.dumps(work).hex(), log=log and str(log)))

    def ask(self, **request: Any) -> Any:
        assert self._server.stdin and self._server.stdout
        with self._lock:
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
            self._server.stdin.flush()
            return json.loads(self._server.stdout.readline())


class Forked:
    """As much of `subprocess.Popen` as its users need."""

    def __init__(self, spawner: ForkServer, pid: int) -> None:
        self._server = spawner
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            self._status = self._server.ask(poll=self.pid)
        return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self) -> int:
        while (status := self.poll()) is None:
            time.sleep(0.02)
        return status


def run_module(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """In a fork: become `python -m ARGUMENTS`."""
    os.environ.update(variables)
    sys.argv = list(arguments)
    sys.orig_argv = [sys.executable, "-m", *arguments]
    runpy.run_module(arguments[0], run_name="__main__")


def _serve(setup: str) -> NoReturn:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an import prints must not pass for an answer
    pickle.loads(bytes.fromhex(setup))()
    running = set()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        for request in map(json.loads, sys.stdin):
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                running.discard(ended)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif answer := os.fork():
                running.add(answer)
            else:
                answers.close()
                leave_now(_work(**request))
            print(json.dumps(answer), file=answers, flush=True)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    leave_now(0)  # a framework's orderly shutdown takes a second


def _work(work: str, log: str | None) -> int:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if log:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), 1)
            os.dup2(1, 2)
        pickle.loads(bytes.fromhex(work))()
    except SystemExit as done:
        return int(done.code or 0)
    except BaseException:
        traceback.print_exc()
        return FAULT
    return 0


if __name__ == "__main__":
    _serve(sys.argv[1])

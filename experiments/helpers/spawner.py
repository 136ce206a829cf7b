"""Starts `python -m MODULE` as a fork of a process that has done a framework's imports, and nothing else.

Those imports are most of what a tiny job costs, and a trial of faults starts one again and again.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from common.cluster.entry import leave_now
from common.imports import import_for_good

SLOW_IMPORTS = {
    "torch": ("torch_impl.backend", "torch._dynamo", "torch_impl.dcp_writer"),
    "jax": ("jax_impl.backend", "orbax.checkpoint", "common.checkpoints.orbax_reader"),
}


class Spawner:
    """Use as a context."""

    def __init__(self, backend: str, **variables: str) -> None:
        self.backend = backend
        environment = os.environ | variables | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-m", "experiments.helpers.spawner", backend]
        self._server = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.communicate()

    def start(self, arguments: Sequence[str], variables: Mapping[str, str], log: Path) -> "Forked":
        """`arguments` begin with the module's name."""
        return Forked(self, self.ask(arguments=list(arguments), variables=dict(variables), log=str(log)))

    def ask(self, **request: Any) -> Any:
        assert self._server.stdin and self._server.stdout
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self._server.stdin.flush()
        return json.loads(self._server.stdout.readline())


class Forked:
    """As much of `subprocess.Popen` as `Ranks` needs."""

    def __init__(self, spawner: Spawner, pid: int) -> None:
        self._spawner, self.pid = spawner, pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            self._status = self._spawner.ask(poll=self.pid)
        return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self) -> int:
        while (status := self.poll()) is None:
            time.sleep(0.02)
        return status


def _let_every_jax_rank_cache() -> None:
    """JAX lets only process 0 write its compile cache, but on CPU each process has a key of its own."""
    alone = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    vars(importlib.import_module("jax._src.compiler"))["distributed"] = alone


def _serve() -> dict[str, Any] | None:
    """Returns in each fork, with its request; and in the server once its owner has gone."""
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
                return request
            print(json.dumps(answer), flush=True)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    return None


def _become(arguments: list[str], variables: dict[str, str], log: str) -> None:
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.argv, sys.orig_argv = arguments, [sys.executable, "-m", *arguments]
    try:
        runpy.run_module(arguments[0], run_name="__main__")
    except SystemExit as done:
        leave_now(int(done.code or 0))


if __name__ == "__main__":
    for name in ("common.training.main", *SLOW_IMPORTS[sys.argv[1]]):
        import_for_good(name)
    if sys.argv[1] == "jax":
        _let_every_jax_rank_cache()
    if mine := _serve():
        _become(**mine)
    leave_now(0)  # a framework's orderly shutdown takes a second

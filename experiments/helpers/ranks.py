"""A job whose ranks are started one by one, as a cluster's launcher would, so that each can be signalled alone."""

import importlib
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from common.cluster.fork_server import ForkServer, run_module
from common.cluster.launch import Process, kill_all
from common.errors import Fault
from common.process import import_for_good

SLOW_IMPORTS = {
    "torch": ("torch_impl.backend", "torch._dynamo", "torch_impl.dcp_writer"),
    "jax": ("jax_impl.backend", "orbax.checkpoint", "common.checkpoints.orbax_reader"),
}


def server_for(backend: str, **variables: str) -> ForkServer:
    return ForkServer(partial(_import_backend, backend), **variables, OMP_NUM_THREADS="1")


def _import_backend(backend: str) -> None:
    for name in ("common.training.main", *SLOW_IMPORTS[backend]):
        import_for_good(name)
    if backend == "jax":  # it lets only process 0 write its compile cache, but on CPU each has a key of its own
        alone = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
        vars(importlib.import_module("jax._src.compiler"))["distributed"] = alone


class Ranks:
    """Use as a context: it kills whatever is left. Unlike a launcher, it ends no rank because another has failed."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True)
        self._logs = logs
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        kill_all(self.processes)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """The next rank."""
        with self._next_log().open("w") as log:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)

    def fork(self, server: ForkServer, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        """The next rank, as `python -m ARGUMENTS`."""
        self.processes.append(server.fork(partial(run_module, arguments), self._next_log(), variables))

    def wait_until(self, condition: Callable[[], object], timeout_s: float = 300) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline or any(process.poll() is not None for process in self.processes):
                raise self._fault("a rank left early, or the job made no progress")
            time.sleep(0.03)

    def statuses(self, but: int | None = None, timeout_s: float = 300) -> list[int]:
        """Waits for the ranks to leave."""
        awaited = [process for rank, process in enumerate(self.processes) if rank != but]
        deadline = time.monotonic() + timeout_s
        while any(process.poll() is None for process in awaited):
            if time.monotonic() > deadline:
                raise self._fault(f"a rank did not leave in {timeout_s} s")
            time.sleep(0.05)
        return [process.wait() for process in awaited]

    def log(self) -> str:
        return "".join(path.read_text(errors="replace") for path in sorted(self._logs.iterdir()))

    def _next_log(self) -> Path:
        return self._logs / f"rank_{len(self.processes)}.log"

    def _fault(self, text: str) -> Fault:
        statuses = [process.poll() for process in self.processes]
        return Fault(f"{text} (exit statuses {statuses}); the logs in {self._logs} end:\n{self.log()[-3000:]}")

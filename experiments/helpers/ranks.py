"""A job whose ranks are started one by one, as a cluster's launcher would, so that each can be struck alone."""

import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from common.cluster.job import free_port, torchrun_variables
from common.errors import Fault
from experiments.helpers.fork_server import Forked
from experiments.helpers.spawner import Spawner


class Ranks:
    """Use as a context: it kills whatever is left. Unlike a launcher, it ends no rank because another has failed."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True)
        self._logs = logs
        self.processes: list[subprocess.Popen[bytes] | Forked] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait()

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """The next rank."""
        with self._next_log().open("w") as log:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)

    def fork(self, spawner: Spawner, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        self.processes.append(spawner.start(arguments, variables, self._next_log()))

    def fork_all(self, spawner: Spawner, arguments: Sequence[str], world: int) -> None:
        port = free_port()
        for rank in range(world):
            self.fork(spawner, arguments, torchrun_variables(rank, world, port))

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

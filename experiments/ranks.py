"""A job whose ranks are started one by one, as a cluster's launcher would, so that each can be struck alone."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from common.cluster.job import free_port
from common.cluster.launch import rank_environment
from common.errors import Fault


class Ranks:
    """Use as a context: it kills whatever is left. Unlike a launcher, it ends no rank because another has failed."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self.processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """The next rank."""
        with (self._logs / f"rank_{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)

    def start_local(self, arguments: Sequence[str], world: int) -> None:
        """`python ARGUMENTS` for each rank, on loopback."""
        port = free_port()
        for rank in range(world):
            self.start([sys.executable, *arguments], rank_environment(rank, world, port) | {"OMP_NUM_THREADS": "1"})

    def wait_until(self, condition: Callable[[], object], timeout_s: float = 300) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline or any(process.poll() is not None for process in self.processes):
                raise Fault(f"a rank left early, or the job made no progress; {self._logs} ends:\n{self.log()[-3000:]}")
            time.sleep(0.02)

    def statuses(self, but: int | None = None, timeout_s: float = 300) -> list[int]:
        """Waits for every rank but one."""
        try:
            return [process.wait(timeout_s) for rank, process in enumerate(self.processes) if rank != but]
        except subprocess.TimeoutExpired:
            raise Fault(f"a rank did not leave in {timeout_s} s; {self._logs} ends:\n{self.log()[-3000:]}") from None

    def log(self) -> str:
        paths = (self._logs / f"rank_{rank}.log" for rank in range(len(self.processes)))
        return "".join(path.read_text(errors="replace") for path in paths)

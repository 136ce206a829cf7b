"""Runs cases: each party from a fork server of its own, all at once, or on GPUs one after another."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from common.cluster.cores import granted_cores
from common.errors import Fault
from experiments.helpers.fork_server import ForkServer
from parity_tests.case import Case
from parity_tests.inputs import write_inputs
from parity_tests.processes import Task, in_host, prepare_server, run_task
from parity_tests.records import ORACLE, Records
from parity_tests.rungs import STAGES

DEFAULT_TIMEOUT_S = 600.0


class Suite:
    """Use it in a `with`. The servers stay up between calls of `run`. With `serial`, one job runs at a time."""

    def __init__(
        self, timeout_s: float = DEFAULT_TIMEOUT_S, time_limit_s: float = math.inf, serial: bool = False
    ) -> None:
        self._timeout_s, self._deadline = timeout_s, time.time() + time_limit_s
        cores = granted_cores()
        at_once = {"jax": min(cores, 5), "torch": min(-(-cores // 4), 4), ORACLE: min(-(-cores // 4), 3)}
        self._turns = {party: ThreadPoolExecutor(count) for party, count in at_once.items()}
        if serial:
            self._turns = dict.fromkeys(at_once, ThreadPoolExecutor(1))
        self._servers = {party: ForkServer(partial(prepare_server, party)) for party in at_once}

    def __enter__(self) -> "Suite":
        return self

    def __exit__(self, *_: object) -> None:
        for turns in self._turns.values():
            turns.shutdown(wait=False, cancel_futures=True)
        for server in self._servers.values():
            server.__exit__()  # a task's ranks follow it

    def _run_task(self, work: Callable[[Task], None], task: Task) -> None:
        status = self._servers[task.party].fork(partial(in_host, work, task)).wait()
        if status:
            cause = "was killed; the usual cause is too little memory" if status < 0 else "failed; see above"
            raise Fault(f"a process of {task.case.name} {cause}")

    def run(self, cases: Sequence[Case], folder: Path, work: Callable[[Task], None] = run_task) -> Iterator[Case]:
        """Yields each case once its records in `folder` are complete, and those of the cases it refers to."""
        open_tasks: dict[Future[None], Case] = {}

        def submit(case: Case, party: str, stage: str) -> None:
            if party == ORACLE or set(STAGES[stage]) & set(case.rungs):
                task = Task(case, party, stage, Records(folder / case.name), self._timeout_s, self._deadline)
                open_tasks[self._turns[party].submit(self._run_task, work, task)] = case

        for case in cases:
            write_inputs(case, Records(folder / case.name))
            submit(case, ORACLE, "step")  # it answers every rung in one go
            for backend in case.backends:
                submit(case, backend, "step")
                submit(case, backend, "training")
        to_hand_over = [case for case in cases if "handover" in case.rungs]
        finished: list[Case] = []
        while open_tasks:
            done = next(as_completed(open_tasks))
            case = open_tasks.pop(done)
            done.result()
            if case in open_tasks.values():
                continue
            if case in to_hand_over:
                to_hand_over.remove(case)
                for backend in case.backends:
                    submit(case, backend, "handover")
                continue
            finished.append(case)
            busy = {case.name for case in open_tasks.values()}
            for ready in [case for case in finished if not case.refers_to & busy]:
                finished.remove(ready)
                yield ready

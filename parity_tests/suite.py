"""Runs cases: each party in hosts of its own, all at once, or on GPUs one after another."""

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from common.cluster.cores import granted_cores
from common.errors import Fault
from parity_tests.case import Case
from parity_tests.inputs import write_inputs
from parity_tests.processes import Task, prepare_host, run_task
from parity_tests.records import ORACLE, Records
from parity_tests.rungs import STAGES

DEFAULT_TIMEOUT_S = 600.0


class Suite:
    """Use it in a `with`. The hosts stay up between calls of `run`. With `serial`, one job runs at a time."""

    def __init__(
        self, timeout_s: float = DEFAULT_TIMEOUT_S, time_limit_s: float = math.inf, serial: bool = False
    ) -> None:
        self._timeout_s, self._deadline = timeout_s, time.time() + time_limit_s
        cores = granted_cores()
        hosts = {"jax": min(cores, 5), "torch": min(-(-cores // 4), 4), ORACLE: min(-(-cores // 4), 3)}
        spawn = multiprocessing.get_context("spawn")
        if serial:
            self._hosts = dict.fromkeys(hosts, ProcessPoolExecutor(1, spawn, prepare_host))
        else:
            self._hosts = {party: ProcessPoolExecutor(count, spawn, prepare_host) for party, count in hosts.items()}

    def __enter__(self) -> "Suite":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for pool in set(self._hosts.values()):
            for host in list(pool._processes.values()) if kind else ():
                host.kill()  # its ranks follow it
            pool.shutdown(cancel_futures=True)

    def run(self, cases: Sequence[Case], folder: Path, work: Callable[[Task], None] = run_task) -> Iterator[Case]:
        """Yields each case once its records in `folder` are complete, and those of the cases it refers to."""
        open_tasks: dict[Future[None], Case] = {}

        def submit(case: Case, party: str, stage: str) -> None:
            if party == ORACLE or set(STAGES[stage]) & set(case.rungs):
                task = Task(case, party, stage, Records(folder / case.name), self._timeout_s, self._deadline)
                open_tasks[self._hosts[party].submit(work, task)] = case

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
            try:
                done.result()
            except BrokenProcessPool:
                raise Fault(f"a process of {case.name} was killed; the usual cause is too little memory") from None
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

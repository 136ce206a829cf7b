"""Runs cases: each party from a fork server of its own, all at once, or on GPUs one after another."""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, Self

from common.cluster.cores import granted_cores
from common.cluster.fork_server import Fork, ForkServer
from common.cluster.job import TOKEN, free_port, torchrun_variables
from common.cluster.launch import kill_all, wait_for_ranks
from common.config.build import load_config
from common.mesh.layout import Layout
from parity_tests.case import JOBS, Case
from parity_tests.inputs import write_inputs
from parity_tests.processes import Task, prepare_server, run_task
from parity_tests.records import ORACLE, Records

DEFAULT_TIMEOUT_S = 600.0
_GRACE_S = 1  # for the other ranks to say why, after one has failed
Work = Callable[[Task], None]  # of each rank


class Suite:
    """Use it in a `with`. The servers stay up between calls of `run`."""

    def __init__(self, timeout_s: float = DEFAULT_TIMEOUT_S, time_limit_s: float = math.inf, on_gpu: bool = False):
        self.timeout_s, self._deadline = timeout_s, time.monotonic() + time_limit_s
        cores = granted_cores()
        at_once = {"jax": min(cores, 5), "torch": min(-(-cores // 4), 4), ORACLE: min(-(-cores // 4), 3)}
        if on_gpu:  # jobs that share a card starve each other
            self._queues = dict.fromkeys(at_once, ThreadPoolExecutor(1))
            self._servers = dict.fromkeys(at_once, ForkServer(partial(prepare_server, None)))
        else:
            self._queues = {party: ThreadPoolExecutor(count) for party, count in at_once.items()}
            self._servers = {party: ForkServer(partial(prepare_server, party)) for party in at_once}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for queue in self._queues.values():
            queue.shutdown(wait=False, cancel_futures=True)
        for server in self._servers.values():
            server.__exit__()

    def run(self, cases: Sequence[Case], folder: Path, work: Work = run_task) -> Iterator[Case]:
        """Yields each case once its records in `folder` are complete, and those of the cases it refers to."""
        tasks: dict[str, list[Future[None]]] = defaultdict(list)

        def submit(case: Case, party: str, job: str, after: Sequence[Future[None]] = ()) -> None:
            if party == ORACLE or set(JOBS[job]) & set(case.levels):
                task = Task(case, party, job, Records(folder / case.name))
                tasks[case.name].append(self._queues[party].submit(self._run_task, work, task, after))

        for case in cases:
            write_inputs(case, Records(folder / case.name))
            submit(case, ORACLE, "step")  # it answers every level in one go
            for backend, job in product(case.backends, ("step", "training")):
                submit(case, backend, job)
        for case in cases:  # last in their queues, so that they never stand before what they wait for
            earlier = list(tasks[case.name])
            for backend in case.backends:
                submit(case, backend, "handover", after=earlier)
        unfinished = list(cases)
        for finished in as_completed(chain(*tasks.values())):
            finished.result()
            for case in list(unfinished):
                if all(task.done() for name in (case.name, *case.refers_to) for task in tasks[name]):
                    unfinished.remove(case)
                    yield case

    def _run_task(self, work: Work, task: Task, after: Sequence[Future[None]]) -> None:
        """A crash or a hang is noted in the records, and ends only this task."""
        for earlier in after:
            earlier.result()
        if (limit_s := min(self.timeout_s, self._deadline - time.monotonic())) > 0:
            note = self._run_ranks(work, task, limit_s)
        else:
            note = {"problem": "the time limit had passed before it could start", "timed_out": True}
        task.records.note(task.party, task.job, note)

    def _run_ranks(self, work: Work, task: Task, limit_s: float) -> dict[str, Any]:
        log, world, port = task.records.log(task.party, task.job), _process_count(task), free_port()
        ranks: list[Fork] = []
        try:
            for rank in range(world):
                variables = torchrun_variables(rank, world, port) | {TOKEN: str(log)} if world > 1 else {}
                ranks.append(self._servers[task.party].fork(partial(work, task), log, variables))
            status = wait_for_ranks(ranks, _GRACE_S, limit_s)
        finally:
            kill_all(ranks)
        timed_out = status is None
        if status is None:
            problem = f"it had not finished after {limit_s:.0f} s: a hang, or a --timeout too short"
        elif status < 0:
            problem = f"a process was ended by {signal.Signals(-status).name}"
        else:
            problem = _first_error(log) if status else ""
        return {"problem": problem, "timed_out": timed_out, "cpu_s": sum(rank.cpu_s for rank in ranks)}


def _process_count(task: Task) -> int:
    case = task.case
    if task.party == "torch" or (task.party == "jax" and task.job == "training" and case.jax_processes):
        config = load_config(None, case.settings | case.takeover) if task.job == "handover" else case.config
        return Layout.of(config).world
    return 1


def _first_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "error" in line.partition(": ")[0].lower() and not line.startswith(" ")]
    return (errors[:1] or lines[-1:] or ["it failed without a word"])[0][:600]

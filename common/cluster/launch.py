"""Starts Python, and the local ranks of a plain start, and sees to it that none is left behind."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from common.cluster.cores import granted_cores
from common.cluster.job import PORTS, TOKEN, Job, free_port, torchrun_variables
from common.errors import FAULT, INTERRUPTED, InputError
from common.process import handlers_restored, heeded, in_background
from common.wording import count_of

_SUPERVISOR = "TWINRING_SUPERVISOR_PID"
# What schedulers send before the end, and a terminal when its connection is lost.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP)


class Process(Protocol):
    """A `subprocess.Popen`, or a fork from common/cluster/fork_server.py."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...


def own_command() -> list[str]:
    """The arguments to `python` that started this process."""
    return sys.orig_argv[1:]


def python_with_same_path(
    arguments: Sequence[str], environment: Mapping[str, str] = os.environ
) -> tuple[list[str], dict[str, str]]:
    """The command `python ARGUMENTS` and its environment, for a child that finds the same libraries as this process.

    They may come from PYTHONPATH, as a cluster's modules do, or from a notebook's changes to `sys.path`.
    Without -P, the child would look in the working directory first.
    """
    path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    return [sys.executable, "-P", *arguments], {**environment, "PYTHONPATH": path}


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.Popen[bytes]:
    """`options` are those of `subprocess.Popen`."""
    command, environment = python_with_same_path(arguments, environment)
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, env=environment, **options)


def ask_python(program: str) -> str | None:
    """The last line that it prints, or None if it fails. This process then need not import a framework to ask it."""
    process = start_python(["-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed, _ = process.communicate()
    return None if process.returncode else printed.splitlines()[-1].decode()


def _rank_environment(rank: int, world: int, port: int, task: Job | None) -> dict[str, str]:
    """For local rank `rank` of `world`. `task` is this node's place in a job that has one task for each node."""
    threads = {"OMP_NUM_THREADS": str(max(1, granted_cores() // world))}
    job = torchrun_variables(rank, world, port) | {TOKEN: f"{os.getpid()} {port}", "LOCAL_WORLD_SIZE": str(world)}
    if task:
        job |= torchrun_variables(task.rank * world + rank, task.world * world, task.port, task.address)
        job |= {"LOCAL_RANK": str(rank), TOKEN: task.token, PORTS: " ".join(map(str, task.spare_ports))}
    return threads | os.environ | job | {_SUPERVISOR: str(os.getpid())}


def ranks_of_task(task: Job, dp: int | None, per_replica: int, count_gpus: Callable[[], int]) -> int:
    """How many ranks a launcher's task stands for. One that has a node to itself serves all of its GPUs."""
    if not task.has_node_alone:
        return 1
    ranks = dp * per_replica if dp else count_gpus() * task.world or per_replica
    return ranks // task.world if ranks % task.world == 0 else 1


def run_local_ranks(
    arguments: Sequence[str],
    world: int,
    grace_s: float = 20,
    task: Job | None = None,
    variables: dict[str, str] | None = None,
    first_reads_input: bool = False,
) -> int:
    """Run `python ARGUMENTS` once for each rank. After one fails, the others have `grace_s` to say why."""
    port, ranks = free_port(), list[Process]()
    interrupted = False

    def forward(number: int, _frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT:
            if interrupted:
                raise KeyboardInterrupt
            interrupted, number = True, signal.SIGTERM
            tell_of_second_interrupt()
        for rank in ranks:
            rank.send_signal(number)

    with handlers_restored(*STOP_SIGNALS, signal.SIGINT):
        for number in heeded(*STOP_SIGNALS):
            signal.signal(number, forward)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the ranks inherit this, so a Ctrl-C reaches them once, from us
        try:
            for rank in range(world):
                environment = _rank_environment(rank, world, port, task) | (variables or {})
                stdin = None if first_reads_input and rank == 0 else subprocess.DEVNULL
                ranks.append(start_python(arguments, environment, stdin=stdin))
            signal.signal(signal.SIGINT, forward)
            if not (status := wait_for_ranks(ranks, grace_s)):
                return 0
            if status < 0:
                first = [rank.poll() for rank in ranks].index(status)
                print(f"rank {first} was ended by {signal.Signals(-status).name}", file=sys.stderr)
                status = FAULT
            return INTERRUPTED if interrupted else status
        finally:
            kill_all(ranks)


def tell_of_second_interrupt() -> None:
    """Runs in a signal handler, where a buffered print may collide with the one that it interrupts."""
    with contextlib.suppress(OSError):
        os.write(2, b"\nstopping; a second Ctrl-C leaves at once, without waiting for a save\n")


def is_supervised() -> bool:
    return _SUPERVISOR in os.environ


def follow_supervisor() -> None:
    """In a rank that `run_local_ranks` started: end if that process is killed."""
    supervisor = int(os.environ.pop(_SUPERVISOR, 0))

    def watch() -> None:
        while os.getppid() == supervisor:
            time.sleep(0.2)
        os._exit(FAULT)

    if supervisor:
        in_background(watch, "supervisor")


def wait_for_ranks(ranks: Sequence[Process], grace_s: float, timeout_s: float = math.inf) -> int | None:
    """0, or the status of the first to fail, after which the others have `grace_s`. None if the time runs out."""
    failure, deadline = 0, time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        statuses = {rank.pid: rank.poll() for rank in ranks}
        if not failure and (failure := next(filter(None, statuses.values()), 0)):
            deadline = time.monotonic() + grace_s
        running = [pid for pid, status in statuses.items() if status is None]
        if not running or (failure and all(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in running)):
            return failure
        time.sleep(0.02)
    return failure or None


def kill_all(processes: Sequence[Process]) -> None:
    for process in processes:
        process.send_signal(signal.SIGKILL)
        process.wait()


def too_few_gpus(needed: int, found: int) -> InputError:
    return InputError(
        f"the layout puts {count_of(needed, 'rank')} on this machine, which shows {count_of(found, 'GPU')}; "
        "lower parallel.dp, cp, tp or pp, start on more machines, or use run.device=cpu"
    )

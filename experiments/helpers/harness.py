"""Runs one job at a time, in its own process and under limits of time and memory."""

import contextlib
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from common.cluster.launch import start_python
from common.config.keys import show
from common.errors import BAD_INPUT, Fault, InputError
from common.planning.advice import says_out_of_memory

Row = dict[str, Any]
TIMED_OUT, OUT_OF_MEMORY = "timed out", "out of memory"


class Outcome(NamedTuple):
    result: Any  # what the job wrote to its --out file
    problem: str | None = None


def flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={show(value)}" for name, value in settings.items()]


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def run_logged(
    module: str, arguments: Sequence[str], log: Path, timeout_s: float = math.inf, cap_gb: float | None = None
) -> None:
    """`python -m MODULE ARGUMENTS`, with its output in `log`. The cap is by default 80% of the free host memory."""
    cap = cap_gb * 1e9 if cap_gb else 0.8 * psutil.virtual_memory().available
    deadline = time.monotonic() + timeout_s
    with log.open("w") as file:
        job = start_python(["-m", module, *arguments], stdout=file, stderr=file)
    try:
        while job.poll() is None:
            if time.monotonic() > deadline:
                raise Fault(TIMED_OUT)
            if family_bytes(job) > cap:
                raise Fault(OUT_OF_MEMORY)
            time.sleep(0.25)
    finally:
        end_family(job)
    text = log.read_text(errors="replace").strip()
    if job.returncode == BAD_INPUT:
        raise InputError(text[-1500:].rpartition("error: ")[2])
    if job.returncode:
        raise Fault(OUT_OF_MEMORY if says_out_of_memory(text) else f"exit status {job.returncode}: {text[-1500:]}")


def run_job(module: str, arguments: Sequence[str], timeout_s: float = 3600, cap_gb: float | None = None) -> Outcome:
    """`python -m MODULE --out FILE ARGUMENTS`. A failure, a timeout or too much host memory is an outcome too."""
    with tempfile.TemporaryDirectory() as scratch:
        out, problem = Path(scratch, "out.json"), None
        try:
            run_logged(module, [f"--out={out}", *arguments], Path(scratch, "log"), timeout_s, cap_gb)
        except (InputError, Fault) as error:
            problem = str(error)
        return Outcome(json.loads(out.read_text()) if out.exists() else None, problem)


def result_of(module: str, settings: Mapping[str, Any]) -> Any:
    """For a job without which the experiment cannot go on."""
    result, problem = run_job(module, flags(settings))
    if problem:
        raise Fault(f"{module} {' '.join(flags(settings))} failed: {problem}")
    return result


def family_bytes(job: subprocess.Popen[bytes]) -> int:
    """Resident in a process and in what it started. 0 if one of them has just left."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.memory_info().rss for process in _family(job))
    return 0


def end_family(job: subprocess.Popen[bytes]) -> None:
    """A process that we started, and what it started."""
    for process in _family(job) if job.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()


def _family(job: subprocess.Popen[bytes]) -> list[psutil.Process]:
    parent = psutil.Process(job.pid)
    return [*parent.children(recursive=True), parent]

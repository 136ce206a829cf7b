"""What the experiments share: running one job at a time in its own process."""

import contextlib
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from common.cluster.launch import python_with_same_path
from common.config.keys import show
from common.errors import BAD_INPUT
from common.planning.advice import says_out_of_memory

TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Outcome:
    result: Any  # what the job wrote to its --out file
    problem: str | None
    seconds: float


class Refusal(str):
    """A problem that is the job's own complaint of bad input."""


def flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={show(value)}" for name, value in settings.items()]


def run_job(module: str, arguments: Sequence[str], timeout_s: float = 3600, cap_gb: float | None = None) -> Outcome:
    """`python -m MODULE --out FILE ARGUMENTS`. A failure, a timeout or too much host memory is an outcome too."""
    with tempfile.TemporaryDirectory() as scratch:
        out, started = Path(scratch, "out.json"), time.monotonic()
        problem = run_logged(module, [f"--out={out}", *arguments], Path(scratch, "log"), timeout_s, cap_gb)
        return Outcome(json.loads(out.read_text()) if out.exists() else None, problem, time.monotonic() - started)


def run_logged(
    module: str, arguments: Sequence[str], log: Path, timeout_s: float = math.inf, cap_gb: float | None = None
) -> str | None:
    """`python -m MODULE ARGUMENTS`, with its output in `log`. Returns what went wrong, if anything."""
    cap = cap_gb * 1e9 if cap_gb else 0.8 * psutil.virtual_memory().available
    command, environment = python_with_same_path(["-m", module, *arguments])
    with log.open("w") as file:
        job = psutil.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        problem = _supervise(job, time.monotonic() + timeout_s, cap)
    finally:
        end_family(job)
    if problem or not job.returncode:
        return problem
    text = log.read_text(errors="replace")
    if job.returncode == BAD_INPUT:
        return Refusal(f"exit status {BAD_INPUT}: {text.strip()[-1500:]}")
    return "out of memory" if says_out_of_memory(text) else f"exit status {job.returncode}: {text.strip()[-1500:]}"


def _supervise(job: psutil.Popen, deadline: float, cap: float) -> str | None:
    while True:
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            job.wait(0.25)
            return None
        if time.monotonic() > deadline:
            return TIMED_OUT
        with contextlib.suppress(psutil.NoSuchProcess):
            if sum(process.memory_info().rss for process in (job, *job.children(recursive=True))) > cap:
                return "out of memory"


def end_family(job: psutil.Popen) -> None:
    """A process that we started, and what it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (*job.children(recursive=True), job):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    job.wait()

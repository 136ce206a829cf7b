"""What the experiments share: running one job at a time in its own process, and showing the results."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from common.config.keys import show

BACKENDS = ("torch", "jax")
RESULTS = Path("results")


@dataclass(frozen=True)
class Outcome:
    result: Any  # what the job wrote to its --out file
    problem: str | None
    seconds: float


def flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={show(value)}" for name, value in settings.items()]


def run_job(module: str, arguments: Sequence[str], timeout_s: float = 3600, cap_gb: float | None = None) -> Outcome:
    """`python -m MODULE --out FILE ARGUMENTS`. A failure, a timeout or too much host memory is an outcome too."""
    cap = cap_gb * 1e9 if cap_gb else 0.8 * psutil.virtual_memory().available
    with tempfile.TemporaryDirectory() as scratch:
        out, log, started = Path(scratch, "out.json"), Path(scratch, "log"), time.monotonic()
        with log.open("w") as file:
            job = psutil.Popen([sys.executable, "-m", module, f"--out={out}", *arguments], stdout=file, stderr=file)
        try:
            problem = _supervise(job, started + timeout_s, cap)
        finally:
            end_family(job)
        text = log.read_text(errors="replace")
        if not problem and job.returncode:
            ran_out = any(words in text for words in ("out of memory", "RESOURCE_EXHAUSTED", "can't allocate memory"))
            problem = "out of memory" if ran_out else f"exit status {job.returncode}: {text.strip()[-1500:]}"
        return Outcome(json.loads(out.read_text()) if out.exists() else None, problem, time.monotonic() - started)


def _supervise(job: psutil.Popen, deadline: float, cap: float) -> str | None:
    while True:
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            job.wait(0.25)
            return None
        if time.monotonic() > deadline:
            return "timed out"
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


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, aligned so that it also reads well in a terminal."""
    cells = [[str(cell).replace("|", "/").replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def new_figure(columns: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * columns, 3.6), dpi=130, layout="constrained")
    return figure, figure.subplots(1, columns)

"""Train one config on both backends: the gap between their losses, and their speed, memory and compile time."""

import sys
import time
from typing import Any

import numpy as np

from common.errors import InputError, exit_status
from common.step.backend import BACKENDS
from common.tools.display import new_figure, table
from common.tools.report.drawing import colour_of
from common.tools.report.records import Record
from common.wording import count_of
from experiments.demo import draw_losses
from experiments.helpers.results import publish
from experiments.helpers.study import Study, checked_with_data, parse_study, study_parser

NAME = "compare_backends"
SMALL = {"train.steps": 100, "parallel.cp": 1}
_COLD_START = {"speed.compile_cache": "off"}  # or a second run would time the cache, not the compiler
_LEAST_STEPS = 3
_LINES = {
    "last_loss": ("last training loss", ".6f"),
    "val_loss": ("validation loss", ".6f"),
    "tokens_per_s": ("tokens/s, median", ",.0f"),
    "mfu": ("MFU, median", ".1%"),
    "peak_mem_mb": ("peak MiB", ",.0f"),
    "startup_s": ("seconds before the first step", ".1f"),
    "compile_s": ("extra seconds in it: compiling", ".1f"),
}


def main() -> None:
    options, settings = parse_study(study_parser(NAME, __doc__), SMALL)
    config = checked_with_data(settings)
    if any(steps is not None and steps < _LEAST_STEPS for steps in (config.train.steps, config.train.stop_at)):
        raise InputError(f"a speed takes {_LEAST_STEPS} steps or more; raise train.steps or train.stop_at")
    study, runs, rows = Study(NAME, options.out, _COLD_START | {"checkpoint.every": 0} | settings), [], []
    for backend in BACKENDS:
        launched = time.time()
        runs.append(study.train(backend, backend, {}))
        rows.append(summarise(runs[-1], launched))
    gap = loss_gap(*runs)
    lines = [
        (label, *(format(row[name], form) for row in rows))
        for name, (label, form) in _LINES.items()
        if not all(np.isnan(row[name]) for row in rows)
    ]
    text = (
        f"{table(('', *BACKENDS), lines)}\n\nRelative gap between the losses: {gap[0]:.1e} at the first step, "
        f"and at most {gap.max():.1e} in {count_of(len(gap), 'step')}.\n"
        "On a CPU, memory is one process's: a rank in PyTorch, but all local ranks in JAX."
    )
    publish(study.folder / NAME, text, rows, plot(runs, gap, rows))


def summarise(run: Record, launched: float) -> dict[str, Any]:
    """Compiling is what the first step takes beyond a typical one."""
    metrics, seconds = run.metrics, run.metrics["step_s"]
    began = next(event["time"] for event in run.events if event["kind"] in ("fresh", "init", "branch"))
    return {
        "backend": run.status["backend"],
        "last_loss": metrics["loss"][-1],
        "val_loss": run.last_val_loss,
        "tokens_per_s": np.median(metrics["tokens_per_s"][1:]),
        "mfu": np.median(metrics["mfu"][1:]),
        "peak_mem_mb": metrics["peak_mem_mb"].max(),
        "startup_s": began - launched,
        "compile_s": max(0.0, seconds[0] - np.median(seconds[1:])),
    }


def loss_gap(first: Record, second: Record) -> np.ndarray:
    """Over the steps that both took: train.max_minutes may stop one sooner."""
    shared = min(len(first.metrics["loss"]), len(second.metrics["loss"]))
    return np.abs(second.metrics["loss"][:shared] / first.metrics["loss"][:shared] - 1)


def plot(runs: list[Record], gap: np.ndarray, rows: list[dict[str, Any]]) -> Any:
    figure, (curves, gaps, speeds) = new_figure(3)
    draw_losses(curves, gaps, runs[0].metrics["loss"], runs[1].metrics["loss"], gap)
    bars = speeds.bar(BACKENDS, [row["tokens_per_s"] for row in rows], 0.6, color=[colour_of(0), colour_of(1)])
    speeds.bar_label(bars, fmt="{:,.0f}")
    speeds.margins(y=0.1)
    speeds.set_title("Tokens a second")
    return figure


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""`evaluate --tasks`: runs the trials that a results folder does not have yet, and sums up all of them."""

import json
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path

from common.cluster.peers import Peers
from common.errors import InputError
from common.files import append_line, write_outputs, writing
from common.ruler.prompts import Trial
from common.ruler.scoring import BAR, Tasks, attempt, cells, effective_length, mean_by_length
from common.runs.tables import TASKS
from common.step.backend import Backend
from common.tools.display import as_csv, new_figure, table
from common.tools.evaluation.folder import SAMPLES, Rows, with_earlier_cells
from common.tools.report.drawing import as_png, literal
from common.wording import count_of

_PROGRESS_EVERY_S = 10


def run_tasks(
    backend: Backend, peers: Peers, tasks: Tasks, rows: int, out: Path, say: Callable[[str], None]
) -> dict[Trial, float]:
    """Every rank calls it. Returns the earlier scores too. Each sample is on disk before the next begins."""
    answered = peers.from_first("the samples", lambda: _answered(out))
    scores = {Trial(task, length, number): score for task, length, number, score in answered}
    missing = [trial for trial in tasks.trials if trial not in scores]
    done = len(tasks.trials) - len(missing)
    say(f"\nasking {count_of(len(missing), 'question', ',')}" + (f"; {done:,} more answered before" if done else ""))
    started = told = time.monotonic()
    for count, sample in enumerate(attempt(backend, tasks.prompts, missing, rows, tasks.ends), start=1):
        scores[Trial(*sample[:3])] = sample.score
        peers.from_first("a sample", partial(append_line, out / SAMPLES, json.dumps(sample._asdict())))
        if time.monotonic() - told > _PROGRESS_EVERY_S:
            told = time.monotonic()
            say(f"{count:,} of {len(missing):,} after {told - started:,.0f} s; now {sample.task} at {sample.length:,}")
    return scores


def save_tasks(out: Path, scores: dict[Trial, float], context: int | None) -> str:
    """Adds to the folder's cells, and returns what to show."""
    rows = sorted(with_earlier_cells(out / TASKS, cells(scores), ("task", "length")), key=itemgetter("length"))
    lengths = sorted({row["length"] for row in rows})
    means = mean_by_length(rows)
    by_task: dict[str, Rows] = {}
    for row in rows:
        by_task.setdefault(row["task"], []).append(row)
    chart = _draw(by_task, lengths, means, context)
    write_outputs({out / TASKS: as_csv(rows), (out / TASKS).with_suffix(".png"): chart})
    shown = {(row["task"], row["length"]): "{score:.0%} ({low:.0%} to {high:.0%})".format(**row) for row in rows}
    lines = [(task, *(shown.get((task, length), "") for length in lengths)) for task in by_task]
    if means:
        lines.append(("mean", *map("{:.0%}".format, means.values())))
    grid = table(("task", *(f"{length:,}" for length in lengths)), lines)
    trials = " or ".join(map(str, sorted({row["trials"] for row in rows})))
    return (
        f"{grid}\n\neffective length, by a mean over {BAR:.1%} on the tasks asked at every length: {_verdict(means)}\n"
        f"In brackets are 95% intervals for --trials={trials}. The scores follow RULER's method, with other "
        "prompts, and are not its official ones."
    )


def _verdict(means: dict[int, float]) -> str:
    if not means:
        return "unknown, since there is no such task"
    effective = effective_length(means)
    if effective is None:
        return f"under {min(means):,}"
    return f"{effective:,} or more" if effective == max(means) else f"{effective:,}"


def _answered(out: Path) -> list[tuple[str, int, int, float]]:
    """A last line that a kill cut short is taken away."""
    found = []
    with writing(out / SAMPLES), (out / SAMPLES).open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, start=1):
            try:
                sample = json.loads(line)
                found.append((str(sample["task"]), int(sample["length"]), int(sample["trial"]), float(sample["score"])))
                if not line.endswith(b"\n"):
                    file.write(b"\n")
            except (ValueError, KeyError, TypeError, RecursionError):
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                elif line.strip():
                    raise InputError(f"line {number} of {out / SAMPLES} is no sample; delete that line") from None
    return found


def _draw(by_task: dict[str, Rows], lengths: list[int], means: dict[int, float], context: int | None) -> bytes:
    figure, axes = new_figure()
    figure.set_figwidth(7.5)
    for number, (task, rows) in enumerate(by_task.items()):
        nudge = 1.012 ** (number - len(by_task) / 2)  # so that equal scores do not hide each other
        asked, scores = ([row[name] for row in rows] for name in ("length", "score"))
        spans = [[row["score"] - row["low"] for row in rows], [row["high"] - row["score"] for row in rows]]
        style = {"marker": "os"[number // 10 % 2], "markersize": 4, "linewidth": 1, "elinewidth": 0.5}
        axes.errorbar([nudge * length for length in asked], scores, spans, label=literal(task), **style)
    axes.plot(list(means), list(means.values()), color="black", linewidth=2.5, marker="D", label="mean")
    axes.axhline(BAR, color="grey", linestyle=":", label="bar for the effective length")
    if context and lengths[0] <= context < lengths[-1]:
        axes.axvline(context, color="grey", linestyle="--", label="trained length")
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set(title="Score by length, with 95% intervals", xlabel="length in tokens", ylabel="score", ylim=(-0.04, 1.04))
    figure.legend(loc="outside right center", fontsize=8)
    return as_png(figure)

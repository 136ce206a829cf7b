"""`evaluate --tasks`: runs the trials that a results folder does not have yet, and sums up all of them."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.backend.interface import Backend
from common.cluster.peers import Peers
from common.display import new_figure, results_folder, table, write_csv
from common.errors import InputError
from common.files import read_json, write_json
from common.ruler.prompts import Prompts, Trial
from common.ruler.scoring import BAR, attempt, cells, effective_length, mean_by_length
from common.runs.lock import RunLock
from common.runs.tables import TASKS

SAMPLES = "samples.jsonl"
IDENTITY = "tasks.json"
_PROGRESS_EVERY_S = 10


@dataclass(frozen=True)
class Tasks:
    prompts: Prompts
    trials: list[Trial]
    ends: list[int]
    identity: dict[str, Any]  # all else that decides an answer


def open_folder(out: Path | None, identity: dict[str, Any], warn: Callable[[str], None]) -> tuple[Path, RunLock]:
    """A new one, or one in which the same model was asked in the same way."""
    if out is None or not (out / IDENTITY).is_file():
        out = results_folder(out, "evaluate")
        write_json(out / IDENTITY, identity)
    earlier = read_json(out / IDENTITY)
    if changed := [name for name, value in json.loads(json.dumps(identity)).items() if earlier.get(name) != value]:
        raise InputError(f"--out={out} holds answers under another {changed[0]}; give a new folder")
    return out, RunLock(out, warn, "--out")


def run_tasks(
    backend: Backend, peers: Peers, tasks: Tasks, rows: int, out: Path, say: Callable[[str], None]
) -> dict[Trial, float]:
    """Every rank calls it. Each sample is on disk before the next begins."""
    answered = peers.from_first("the samples", lambda: _answered(out))
    scores = {Trial(task, length, number): score for task, length, number, score in answered}
    missing = [trial for trial in tasks.trials if trial not in scores]
    done = len(tasks.trials) - len(missing)
    say(f"\nasking {len(missing):,} questions" + (f"; {done:,} more were answered before" if done else ""))
    started = told = time.monotonic()
    for count, sample in enumerate(attempt(backend, tasks.prompts, missing, rows, tasks.ends), start=1):
        scores[Trial(*sample[:3])] = sample.score
        if peers.rank == 0:
            with (out / SAMPLES).open("a", encoding="utf-8") as file:
                file.write(json.dumps(sample._asdict()) + "\n")
        if time.monotonic() - told > _PROGRESS_EVERY_S:
            told = time.monotonic()
            say(f"{count:,} of {len(missing):,} after {told - started:,.0f} s; now {sample.task} at {sample.length:,}")
    return {trial: scores[trial] for trial in tasks.trials}


def save_tasks(out: Path, scores: dict[Trial, float], context: int | None) -> str:
    """Returns what to show."""
    rows = cells(scores)
    write_csv(out / TASKS, rows)
    means = mean_by_length(rows)
    by_task: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_task.setdefault(row["task"], []).append(row)
    _draw(out, by_task, means, context)
    lines = [
        (task, *(f"{row['score']:.0%} ({row['low']:.0%} to {row['high']:.0%})" for row in by_length))
        for task, by_length in by_task.items()
    ]
    grid = table(
        ("task", *(f"{length:,}" for length in means)), [*lines, ("mean", *map("{:.0%}".format, means.values()))]
    )
    effective = effective_length(means)
    verdict = (
        f"under {min(means):,}" if effective is None else f"{effective:,}" + " or more" * (effective == max(means))
    )
    return (
        f"{grid}\n\neffective length, by a mean over {BAR:.1%} on these tasks: {verdict}\n"
        f"In brackets are 95% intervals for --trials={rows[0]['trials']}. The scores follow RULER's method, with other "
        "prompts, and are not its official ones."
    )


def _answered(out: Path) -> list[tuple[str, int, int, float]]:
    """A last line that a kill cut short is taken away."""
    found = []
    with (out / SAMPLES).open("a+b") as file:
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


def _draw(out: Path, by_task: dict[str, list[dict[str, Any]]], means: dict[int, float], context: int | None) -> None:
    figure, axes = new_figure()
    figure.set_figwidth(7.5)
    for number, (task, rows) in enumerate(by_task.items()):
        nudge = 1.012 ** (number - len(by_task) / 2)  # so that equal scores do not hide each other
        lengths, scores = ([row[name] for row in rows] for name in ("length", "score"))
        spans = [[row["score"] - row["low"] for row in rows], [row["high"] - row["score"] for row in rows]]
        style = {"marker": "os"[number // 10], "markersize": 4, "linewidth": 1, "elinewidth": 0.5}
        axes.errorbar([nudge * length for length in lengths], scores, spans, label=task, **style)
    axes.plot(list(means), list(means.values()), color="black", linewidth=2.5, marker="D", label="mean")
    axes.axhline(BAR, color="grey", linestyle=":", label="bar for the effective length")
    if context and min(means) <= context < max(means):
        axes.axvline(context, color="grey", linestyle="--", label="trained length")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(means), [f"{length:,}" for length in means])
    axes.set(title="Score by length, with 95% intervals", xlabel="length in tokens", ylabel="score", ylim=(-0.04, 1.04))
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig((out / TASKS).with_suffix(".png"))

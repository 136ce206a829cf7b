"""The end of a sweep: one table, on the terminal and as CSV, and one chart."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from common.errors import InputError, printable
from common.files import write_outputs, writing
from common.runs.run_folder import STATUS
from common.tools.display import as_csv, inert, table
from common.tools.report.drawing import as_png
from common.tools.sweep.chart import MEASURES, draw_sweep
from common.tools.sweep.point import FAILED_STATES, Point
from common.tools.sweep.results import ACCURACY, Result, read_results

TABLE = "sweep.csv"
CHART = "sweep.png"
_MARK = ".sweep"  # says that those two are a sweep's
_LOCK = ".sweep.lock"


def check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out={out} is a file; give a folder")
    if (out / STATUS).exists():
        raise InputError(f"--out={out} is a run folder; give the sweep a folder of its own")
    for name in (TABLE, CHART):
        if (out / name).exists() and not (out / _MARK).exists():
            raise InputError(f"--out={out} has a {name} that is not from a sweep; give another folder")


def open_folder(out: Path) -> None:
    with writing(f"in --out={out}"):
        out.mkdir(parents=True, exist_ok=True)
        (out / _MARK).touch()


def publish(out: Path, grid: Mapping[str, Point]) -> list[Result]:
    """Sweeps that end together write one at a time, so the last has seen what all have done."""
    with writing(f"in --out={out}"), contextlib.ExitStack() as held:
        (out / _MARK).touch()
        with contextlib.suppress(OSError, NotImplementedError):  # some cluster file systems have no locks
            held.enter_context(FileLock(out / _LOCK, timeout=30))
        results = read_results(out, grid)
        measure, comparable = _comparable(results)
        write_outputs({out / TABLE: _as_csv(results), out / CHART: as_png(draw_sweep(comparable, measure))})
    print(f"\n{describe(results, grid)}\n{printable(f'wrote {out / TABLE} and {CHART}')}")
    return results


def describe(results: Sequence[Result], grid: Mapping[str, Point]) -> str:
    names = _measures_of(results)[::-1]
    rows = []
    for result in results:
        figures = [f"{result.figures[name]:.4f}" if name in result.figures else "" for name in names]
        rows.append([result.name, *result.values.values(), result.state, result.steps, *figures])
    lines = [table(["run", *results[0].values, "state", "steps", *names], rows), ""]
    lines += [f"{one.name} {one.state}: {one.reason}" for one in results if one.state in FAILED_STATES]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(result.state for result in results).items())
    if grid and len(results) > len(grid):
        counts += f"; {len(results) - len(grid)} of these are from other grids in this folder"
    measure, comparable = _comparable(results)
    if len(comparable) > 1:
        pick, word = (max, "highest") if measure == ACCURACY else (min, "lowest")
        counts += f"; {pick(comparable, key=lambda one: one.figures[measure]).name} has the {word} {MEASURES[measure]}"
    return printable("\n".join([*lines, counts]))


def _measures_of(results: Sequence[Result]) -> list[str]:
    return [name for name in MEASURES if any(name in result.figures for result in results)]


def _comparable(results: Sequence[Result]) -> tuple[str, list[Result]]:
    """The figure to go by, and the finished runs that have it."""
    finished = [result for result in results if result.state == "finished"]
    measure = next(iter(_measures_of(finished)), "loss")
    return measure, [result for result in finished if math.isfinite(result.figures.get(measure, math.nan))]


def _as_csv(results: Sequence[Result]) -> str:
    names = ["loss", "val_loss", ACCURACY] if ACCURACY in _measures_of(results) else ["loss", "val_loss"]
    rows = []
    for result in results:
        values = {key: inert(value) for key, value in result.values.items()}
        figures = {name: result.figures.get(name) for name in names}
        progress = {"state": result.state, "steps": result.steps}
        rows.append({"run": inert(result.name), **values, **progress, **figures, "reason": inert(result.reason)})
    return as_csv(rows)

"""Train a grid of configs, and compare them in a table and a chart. Repeat the command to go on."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from common.cluster.job import find_job
from common.config.flags import ToolParser
from common.errors import FAULT, InputError, printable
from common.runs.run_folder import read_status
from common.step.backend import BACKENDS
from common.tools.sweep.grid import MAX_POINTS, GridRun, plan_grid, split_axes
from common.tools.sweep.point import FAILED_STATES, points_in, write_point
from common.tools.sweep.results import Result, read_results
from common.tools.sweep.runner import stop_signals, train_point
from common.tools.sweep.slurm import BATCH_SCRIPT, read_directives, write_array
from common.tools.sweep.summary import check_folder, describe, open_folder, publish
from common.wording import count_of

_EXAMPLE = "twinring sweep --out runs/rates --config demo --vary schedule.max_lr 1e-3 3e-3"


def run(arguments: list[str]) -> int:
    axes, rest = split_axes(arguments)
    options, flags = _parser().parse_known(rest)
    out = options.out.resolve()
    check_folder(out)
    if not axes:
        if flags or options.slurm or options.dry_run or options.backend or not points_in(out):
            raise InputError(f"there is nothing to vary; give --vary, as in: {_EXAMPLE}")
        return _status_of(publish(out, {}))
    if (job := find_job(os.environ)) and job.world > 1:
        raise InputError(f"a sweep is one process, and this job has {job.world}; start it plainly, or add --slurm")
    directives = read_directives(options.slurm, out) if options.slurm else []

    runs = plan_grid(axes, flags, options.backend, out)
    grid = {run.point.name: run.point for run in runs}
    left = [run for run in runs if not _has_finished(out, run)]
    if repeats := math.prod(map(len, axes.values())) - len(runs):
        print(f"points left out, since each comes to the same config as another: {repeats}")
    print(f"finished: {len(runs) - len(left)} of the grid's {count_of(len(runs), 'run')}")
    if options.dry_run:
        print(f"\n{describe(read_results(out, grid), grid)}")
        return 0
    open_folder(out)
    if options.slurm and left:
        for run in left:
            write_point(out / run.point.name, run.point, run.request)
        script = write_array(out, left, options.slurm, directives)
        print(printable(f"submit the others, with any options of your site, by:\nsbatch {shlex.quote(str(script))}"))
        return 0
    _train_in_turn(out, left)
    return _status_of([result for result in publish(out, grid) if result.name in grid])


def _parser() -> ToolParser:
    epilog = f"--config NAME_OR_TOML and any --section.key=VALUE apply to every run. For example: {_EXAMPLE}"
    parser = ToolParser("twinring sweep", __doc__, epilog=epilog)
    parser.flag("--out", Path, help="the sweep's folder; given alone, shows how its runs stand", required=True)
    vary = f"a config key, or backend, and its values; once for each key, up to {MAX_POINTS} points in all"
    parser.flag("--vary", help=vary, nargs="+", metavar=("KEY", "VALUE"))
    parser.flag("--backend", BACKENDS, help="by default the first that is installed")
    slurm = "write a Slurm array and train nothing here; SCRIPT is your copy of train.sbatch, if you have one"
    parser.flag("--slurm", Path, help=slurm, nargs="?", const=BATCH_SCRIPT, metavar="SCRIPT")
    parser.flag("--dry_run", bool, help="check every point's config and data, list them, and write nothing")
    return parser


def _train_in_turn(out: Path, runs: Sequence[GridRun]) -> None:
    with stop_signals() as heard:
        for number, run in enumerate(runs, 1):
            if _has_finished(out, run):  # by a sweep beside this one
                continue
            print(printable(f"\nrun {number} of {len(runs)}, {run.point.name}: {run.label}"))
            write_point(out / run.point.name, run.point, run.request)
            train_point(out / run.point.name, run.limits, heard)
            if heard:
                print("\nthe sweep has stopped; the same command goes on")
                return


def _has_finished(out: Path, run: GridRun) -> bool:
    return read_status(out / run.point.name).get("state") == "finished"


def _status_of(results: Sequence[Result]) -> int:
    return FAULT if any(result.state in FAILED_STATES for result in results) else 0

"""A sweep as a Slurm array. Each task hands one point to the batch script of a single run, which requeues it."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from common.config.sources import PRESET_FOLDER
from common.errors import InputError
from common.files import read_text, write_outputs
from common.tools.sweep.grid import GridRun

BATCH_SCRIPT = PRESET_FOLDER / "slurm" / "train.sbatch"
_ARRAY = """#!/usr/bin/env bash
# Written by `twinring sweep`, with a task for each run that had not finished. It is safe to submit again.
{directives}
#SBATCH --array=0-{last}

case $SLURM_ARRAY_TASK_ID in
{cases}
  *) echo "error: this sweep has the tasks 0 to {last}; correct --array" >&2; exit 2 ;;
esac
exec python -m common.sweep.task {script} "$@"
"""


def read_directives(batch_script: Path, out: Path) -> list[str]:
    """What each task asks Slurm for."""
    if "%a" in str(out):
        raise InputError(f"--out={out} holds %a, which the batch script would replace; give another folder")
    lines = read_text(batch_script, limit_mb=1).splitlines()
    if not (directives := [line for line in lines if line.startswith("#SBATCH")]):
        raise InputError(f"--slurm={batch_script} has no #SBATCH line; give a copy of {BATCH_SCRIPT}")
    return directives


def write_array(out: Path, runs: Sequence[GridRun], batch_script: Path, directives: Sequence[str]) -> Path:
    """The script is named by its text, so that another grid never replaces one that is still to be submitted."""
    cases = [
        f"  {index}) set -- {shlex.join([str(out / run.point.name), *run.limits])} ;;" for index, run in enumerate(runs)
    ]
    text = _ARRAY.format(
        directives="\n".join(directives),
        last=len(runs) - 1,
        cases="\n".join(cases),
        script=shlex.quote(str(batch_script.absolute())),
    )
    path = out / f"array_{hashlib.sha256(text.encode()).hexdigest()[:8]}.sbatch"
    write_outputs({path: text})
    return path

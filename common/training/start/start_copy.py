"""A young run's own hold on the checkpoint that it started from.

The run that wrote that checkpoint may go on and remove it, while this one still needs it: for a rollback, and for a
second start before its own first save. Hard links cost nothing; across file systems the files are copied.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from common.checkpoints.catalog import CHECKPOINTS
from common.errors import InputError
from common.files import read_json, write_json
from common.runs.run_folder import read_status

START = ".start"
_RECORD = "source.json"


@dataclass(frozen=True)
class StartCopy:
    original: Path
    readable: Path


def find_start_copy(run: Path, asked: Path) -> StartCopy | None:
    """What an earlier start in this folder took for `asked`, which may be a run folder that has moved on since."""
    if (run / START / _RECORD).is_file():
        record = read_json(run / START / _RECORD)
        original = Path(str(record.get("checkpoint")))
        return StartCopy(original, run / START / original.name) if record.get("asked") == _plain(asked) else None
    status = read_status(run)
    parent = Path(status["parent"]) if isinstance(status.get("parent"), str) else None
    if parent is None or status.get("state") == "finished" or parent.parent.parent.resolve() != asked.resolve():
        return None
    if not parent.is_dir():
        raise InputError(
            f"{run} started from {parent}, which is gone; name the checkpoint to start from, or give a new run.dir"
        )
    return StartCopy(parent, parent)


def keep_start_copy(run: Path, asked: Path, checkpoint: Path) -> Path:
    """Returns where to read it from now on."""
    if checkpoint.is_relative_to(run / START):
        return checkpoint
    drop_start_copy(run)
    if checkpoint.parent.name != CHECKPOINTS:  # no retention reaches it
        return checkpoint
    copy = run / START / checkpoint.name
    try:
        shutil.copytree(checkpoint, copy, copy_function=_link_or_copy)
        write_json(run / START / _RECORD, {"asked": _plain(asked), "checkpoint": str(checkpoint.absolute())})
    except OSError as error:
        drop_start_copy(run)
        raise InputError(
            f"cannot keep a copy of {checkpoint} in {run} ({str(error)[:300]}); free some space, and start again"
        ) from None
    return copy


def drop_start_copy(run: Path) -> None:
    (run / START / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(run / START, ignore_errors=True)


def _plain(path: Path) -> str:
    """With its last part unresolved: `checkpoints/best` is the same request wherever it points by now."""
    return str(path.parent.resolve() / path.name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

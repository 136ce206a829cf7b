"""A run's own hold on the checkpoint that it started from, and on the one that has its frozen weights.

The run that wrote those may go on and remove them, while this one still needs them: the first for a rollback, and for a
second start before its own first save; the other for ever. Hard links cost nothing; across file systems the files are
copied.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from common.checkpoints.catalog import BASE, CHECKPOINTS, START, WEIGHTS_ONLY
from common.errors import InputError
from common.files import read_json, write_json
from common.runs.run_folder import read_status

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
        raise _no_room(checkpoint, run, error) from None
    return copy


def keep_base_copy(run: Path, base: Path) -> Path | None:
    """Returns the copy. A model that lies in no run's folder stays where its owner keeps it."""
    if base.parent.resolve() == (run / BASE).resolve():
        return base
    shutil.rmtree(run / BASE, ignore_errors=True)  # of an earlier start that saved nothing
    if base.parent.name not in (CHECKPOINTS, WEIGHTS_ONLY, START, BASE):
        return None
    draft = run / BASE / "draft"
    try:
        shutil.copytree(base, draft, copy_function=_link_or_copy)
        return draft.rename(run / BASE / base.name)
    except OSError as error:
        shutil.rmtree(run / BASE, ignore_errors=True)
        raise _no_room(base, run, error) from None


def drop_start_copy(run: Path, and_base: bool = False) -> None:
    (run / START / _RECORD).unlink(missing_ok=True)
    for name in (START, BASE) if and_base else (START,):
        shutil.rmtree(run / name, ignore_errors=True)


def _no_room(checkpoint: Path, run: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot keep a copy of {checkpoint} in {run} ({str(error)[:300]}); free some space, and start again"
    )


def _plain(path: Path) -> str:
    """With its last part unresolved: `checkpoints/best` is the same request wherever it points by now."""
    return str(path.parent.resolve() / path.name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

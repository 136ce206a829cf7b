"""A run's own hold on the checkpoint that it started from, and on the one that has its frozen weights.

The run that wrote those may go on and remove them, while this one still needs them: the first for a rollback, and for a
second start before its own first save; the other for ever. Hard links cost nothing; across file systems the files are
copied.
"""

import shutil
from pathlib import Path

from common.checkpoints.catalog import BASE, CHECKPOINTS, START, WEIGHTS_ONLY
from common.checkpoints.manifest import CARRIED
from common.checkpoints.stored import Stored
from common.checkpoints.tensor_files import copy_tensors
from common.errors import InputError
from common.files import link_or_copy, read_json, write_json

_RECORD, _CARRIED_COPY = "source.json", ".carried.safetensors"


def find_start_copy(run: Path, asked: Path) -> tuple[Path, Path] | None:
    """What an earlier start in this folder took for `asked`, which may have moved on: the copy, and its source."""
    record = read_json(run / START / _RECORD) if (run / START / _RECORD).is_file() else {}
    if record.get("asked") != _plain(asked):
        return None
    original = Path(str(record.get("checkpoint")))
    return run / START / original.name, original


def keep_start_copy(run: Path, asked: Path, checkpoint: Path) -> Path:
    """Returns where to read it from now on."""
    if checkpoint.is_relative_to(run / START):
        return checkpoint
    drop_start_copy(run)
    if checkpoint.parent.name != CHECKPOINTS:  # no retention reaches it
        return checkpoint
    copy = run / START / checkpoint.name
    try:
        shutil.copytree(checkpoint, copy, copy_function=link_or_copy)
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
        shutil.copytree(base, draft, copy_function=link_or_copy)
        return draft.rename(run / BASE / base.name)
    except OSError as error:
        shutil.rmtree(run / BASE, ignore_errors=True)
        raise _no_room(base, run, error) from None


def keep_carried(run: Path, stored: Stored | None) -> Path | None:
    """The one file of the tensors that `stored` carries, if it has any. Every checkpoint links to it."""
    copy = run / _CARRIED_COPY
    copy.unlink(missing_ok=True)  # checkpoints may share it, so it is never overwritten
    if not (stored and (tensors := stored.carried())):
        return None
    try:
        if stored.is_native:
            link_or_copy(stored.path / CARRIED, copy)
        else:
            copy_tensors(tensors, copy)
    except OSError as error:
        copy.unlink(missing_ok=True)
        raise _no_room(stored.path, run, error) from None
    return copy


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

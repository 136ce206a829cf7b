"""What leaves a run's checkpoint folder, and how."""

import contextlib
import shutil
from pathlib import Path

from common.checkpoints.catalog import BEST, CHECKPOINTS, WEIGHTS_ONLY, checkpoint_name, list_checkpoints, step_of
from common.checkpoints.manifest import MANIFEST, Manifest, read_manifest
from common.config.schema import CheckpointConfig
from common.errors import InputError
from common.files import set_aside

DRAFT, DISCARDED = ".draft_", ".discarded_"


def apply_retention(run: Path, config: CheckpointConfig, newest: Manifest, is_own: dict[Path, bool]) -> None:
    """Called only once `newest` is complete. `is_own` remembers between calls, so that few manifests are read."""
    point_at_best(run, newest.state.best_step)
    is_own[run / CHECKPOINTS / checkpoint_name(newest.step)] = True
    newer = 0
    for path in list_checkpoints(run) if config.keep else []:
        if newer < config.keep:
            if path not in is_own:
                is_own[path] = _written_by(newest.run_id, path) is not None
            newer += is_own[path]
            continue
        is_milestone = config.keep_every and step_of(path) % config.keep_every == 0
        is_needed = step_of(path) in (newest.step, newest.state.best_step, *newest.state.former_bests)
        if is_milestone or is_needed or is_own.get(path) is False:
            continue
        if manifest := _written_by(newest.run_id, path):
            _remove(path, manifest)
        is_own[path] = False  # if it is still there, it is not ours to remove


def point_at_best(run: Path, step: int | None) -> None:
    link, draft = run / CHECKPOINTS / BEST, run / CHECKPOINTS / f".{BEST}"
    if step is not None and (link.is_symlink() or not link.exists()):
        with contextlib.suppress(OSError):  # some file systems have no links; the manifest names the best too
            draft.unlink(missing_ok=True)
            draft.symlink_to(checkpoint_name(step))
            draft.replace(link)


def set_aside_after(run: Path, step: int, reason: str) -> list[Path]:
    """Renames the saves that lie ahead of where the run goes on, so that their names can be written again."""
    return [
        set_aside(path, f"{prefix}_{path.name}")
        for kind, prefix in ((CHECKPOINTS, reason), (WEIGHTS_ONLY, "superseded"))
        for path in list_checkpoints(run, kind)
        if step_of(path) > step
    ]


def clear_leftovers(run: Path) -> None:
    """Of saves and removals that a kill cut short. Only the holder of the run's lock may call this."""
    for kind in (CHECKPOINTS, WEIGHTS_ONLY):
        for prefix in (DRAFT, DISCARDED):
            for path in (run / kind).glob(f"{prefix}step_*"):
                shutil.rmtree(path, ignore_errors=True)


def _written_by(run_id: str, path: Path) -> Manifest | None:
    with contextlib.suppress(InputError):
        if not path.is_symlink() and (manifest := read_manifest(path)).run_id == run_id:
            return manifest
    return None


def _remove(path: Path, manifest: Manifest) -> None:
    """A checkpoint into which someone has put files of their own stays, whole."""
    present = {file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir() or file.is_symlink()}
    if present <= {MANIFEST, *manifest.files}:
        shutil.rmtree(path.rename(path.with_name(DISCARDED + path.name)))

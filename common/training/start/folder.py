"""Which run folder a start means: the one in `run.dir`, one named after the Slurm job, or the next number."""

import contextlib
import hashlib
import json
import os
from itertools import count
from pathlib import Path
from typing import Any

from common.cluster.job import is_restart, slurm_folder_name
from common.config.keys import Settings
from common.config.sources import Request
from common.errors import InputError
from common.files import RUNS, read_json, user_path, write_json
from common.runs.run_folder import read_status

_CLAIMS = RUNS / ".claims"  # not in the folders themselves, which a start that is refused must not make
_SAME_RUN = ("train.stop_at", "train.max_minutes")


def named_folder(request: Request, backend: str, claim: bool = False) -> Path | None:
    """None means the next number, which is claimed only once the run is known to be valid."""
    if name := request.settings.get("run.dir"):
        return user_path(name)
    return _slurm_folder(name, request, backend, claim) if (name := slurm_folder_name(os.environ)) else None


def folder_to_return_to(request: Request, backend: str) -> str | None:
    """As `named_folder`, but refuses a restart by torchrun that would lose the first try or only repeat it."""
    path = named_folder(request, backend, claim=True)
    if not is_restart(os.environ):
        return str(path) if path else None
    if path is None:
        raise InputError(
            "torchrun has restarted this job, but without run.dir it would begin again at step 0 in a new folder; "
            "give --run.dir, naming the folder of the first try"
        )
    if (status := read_status(path)).get("state") == "failed" and status.get("would_repeat"):
        raise InputError(f"torchrun has restarted this job, but it would only end as before: {status.get('reason')}")
    return str(path)


def _slurm_folder(job_name: str, request: Request, backend: str, claim: bool) -> Path:
    """A requeue finds this folder again, and another run in the same job gets its own.

    A run is known by its settings. After a requeue its command is enough, since its file may have been edited.
    """
    restart = os.environ.get("SLURM_RESTART_COUNT", "0")
    mine = {
        "settings": _digest(backend, request.settings),
        "command": _digest(f"{backend} {request.config}", request.flags),
        "restart": restart,
    }
    taken: dict[str, dict[str, Any]] = {}
    for name in (job_name if number == 1 else f"{job_name}_run{number}" for number in count(1)):
        if not (_CLAIMS / name).exists():
            break
        taken[name] = read_json(_CLAIMS / name)
    same = [folder for folder, theirs in taken.items() if theirs.get("settings") == mine["settings"]]
    same += [
        folder
        for folder, theirs in taken.items()
        if theirs.get("command") == mine["command"]
        and theirs.get("restart") != restart
        and read_status(RUNS / folder).get("state") != "finished"
    ]
    name = same[0] if same else name
    if claim and not _write_claim(_CLAIMS / name, mine, is_new=not same):
        return _slurm_folder(job_name, request, backend, claim)  # a run beside this one was quicker
    return RUNS / name


def _write_claim(path: Path, content: dict[str, str], is_new: bool) -> bool:
    draft = path.with_name(f".{path.name}.{os.uname().nodename}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(draft, content)
        if is_new:
            os.link(draft, path)  # whole or not at all, and never over another's
        else:
            draft.replace(path)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"cannot make a run folder in {RUNS.absolute()}: {error.strerror}; give run.dir") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return True


def _digest(program: str, settings: Settings) -> str:
    telling = {name: value for name, value in settings.items() if name not in _SAME_RUN}
    return hashlib.sha256(json.dumps([program, telling], sort_keys=True).encode()).hexdigest()[:32]

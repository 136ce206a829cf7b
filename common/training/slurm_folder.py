"""The run folder of a Slurm job that names none. A requeue finds it again; another run in the job gets its own."""

import contextlib
import hashlib
import json
import os
from itertools import count
from pathlib import Path
from typing import Any

from common.config.keys import Settings
from common.config.sources import Request
from common.errors import InputError
from common.files import read_json, write_json
from common.training.run_folder import RUNS, read_status

_CLAIMS = RUNS / ".claims"  # not in the folders themselves, which a start that is refused must not make
_SAME_RUN = ("train.stop_at", "train.max_minutes")


def slurm_folder(job_name: str, request: Request, backend: str, claim: bool) -> Path:
    """A run is known by its settings. After a requeue its command is enough, since its file may have been edited."""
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
    if claim and not _write_claim(_CLAIMS / (same[0] if same else name), mine, is_new=not same):
        return slurm_folder(job_name, request, backend, claim)  # a run beside this one was quicker
    return RUNS / (same[0] if same else name)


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

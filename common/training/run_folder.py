"""A run folder: its number, its lock, and the small files that describe the run."""

import errno
import fcntl
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.checkpoints.catalog import list_checkpoints
from common.config.keys import Settings, settings_of
from common.config.schema import Config
from common.config.sources import without_shadowed
from common.config.write import as_toml
from common.errors import InputError
from common.files import read_json, set_aside, write_atomically, write_json

RUNS = Path("runs")
CONFIG, STATUS, EVENTS = "config.toml", "status.json", "events.jsonl"
_LOCK_WAIT_S = 3  # the ranks of a job that was just killed take a moment to go


def claim_numbered_folder(parent: Path = RUNS) -> Path:
    """mkdir is atomic, so two jobs that start together get different numbers."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        number = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0)
        while True:
            number += 1
            try:
                (parent / f"{number:04d}").mkdir()
                return parent / f"{number:04d}"
            except FileExistsError:
                continue
    except OSError as error:
        raise InputError(f"cannot make a run folder in {parent.absolute()}: {error.strerror}; give run.dir") from None


def recorded_settings(config: Config) -> Settings:
    """The whole config, as config.toml and the manifests hold it."""
    settings = without_shadowed(settings_of(config))
    return {name: value for name, value in settings.items() if name not in ("run.dir", "train.stop_at")}


def read_status(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / STATUS)
    except InputError:
        return {}


def read_events(folder: Path) -> list[dict[str, Any]]:
    """Skips a line that a kill cut short."""
    events = []
    for line in (folder / EVENTS).read_text(errors="replace").splitlines() if (folder / EVENTS).exists() else ():
        try:
            events.append(json.loads(line))
        except ValueError:
            continue
    return events


class RunFolder:
    """Rank 0's hold on the folder. The kernel drops the lock with the process, so a kill leaves none behind."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write in run.dir={path}: {error.strerror}; give another folder") from None
        self._acquire(warn)
        self.status = read_status(path)
        self.status.setdefault("run_id", uuid.uuid4().hex)

    def require_checkpoints_present(self) -> None:
        if self.status.get("last_checkpoint") is not None and not list_checkpoints(self.path):
            raise InputError(
                f"{self.path} had a checkpoint at step {self.status['last_checkpoint']} and now has none; "
                "restore its checkpoints folder, or start afresh in a new run.dir"
            )

    def write_config(self, config: Config) -> None:
        path = self.path / CONFIG
        if path.exists() and "state" not in self.status:  # no run has been here, so the file is the user's
            set_aside(path, f"earlier_{CONFIG}")
        write_atomically(path, as_toml(recorded_settings(config)))

    def update_status(self, **changes: Any) -> None:
        self.status |= changes
        write_json(self.path / STATUS, self.status)

    def record(self, kind: str, step: int, text: str) -> None:
        with (self.path / EVENTS).open("a") as file:
            file.write(json.dumps({"kind": kind, "step": step, "text": text, "time": round(time.time(), 3)}) + "\n")

    def release(self) -> None:
        os.close(self._lock)

    def _acquire(self, warn: Callable[[str], None]) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return warn(f"{self.path} is on a file system without locks; start only one job in it at a time")
            if time.monotonic() > deadline:
                holder = os.pread(self._lock, 200, 0).decode(errors="replace")
                self.release()
                raise InputError(f"run.dir={self.path} is in use by another job ({holder}); stop it, or give another")
            time.sleep(0.1)
        os.ftruncate(self._lock, 0)
        os.pwrite(self._lock, f"process {os.getpid()} on {socket.gethostname()}".encode(), 0)

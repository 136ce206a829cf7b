"""A new folder that appears only when it is complete, and leaves nothing behind when it is not."""

import contextlib
import fcntl
import os
import re
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_LOCK = "lock"


@contextlib.contextmanager
def locked_draft(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`. Its lock ends with the process, which tells a dead draft from a live one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for earlier in target.parent.glob(".draft_*"):
        if _is_abandoned(earlier, target.name):
            shutil.rmtree(earlier, ignore_errors=True)
    holder = target.with_name(f".draft_{target.name}_{os.getpid()}")
    holder.mkdir()
    try:
        with (holder / _LOCK).open("w") as lock:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            print(socket.gethostname(), end="", file=lock, flush=True)
            draft = holder / "content"
            draft.mkdir()
            if target.is_dir():
                _copy_access(target, draft)
            yield draft
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def level_modes(draft: Path) -> None:
    """Gives every file the mode of a new one. Some libraries, such as safetensors, make theirs private."""
    probe = draft / ".mode"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for path in draft.rglob("*"):
        if path.is_file() and path.stat().st_mode != mode:
            path.chmod(mode)


def _copy_access(folder: Path, draft: Path) -> None:
    """The draft will replace the folder, and must be open to the same people: group, owner, mode and ACLs."""
    status = folder.stat()
    with contextlib.suppress(OSError):  # only a member may set the group, and only root the owner
        os.chown(draft, -1, status.st_gid)
        os.chown(draft, status.st_uid, -1)
    shutil.copystat(folder, draft)


def _is_abandoned(draft: Path, name: str) -> bool:
    """A lock may not reach across hosts, so another host's draft goes only if it was for this very folder."""
    same_target = re.fullmatch(rf"\.draft_{re.escape(name)}_([1-9]\d{{0,8}})", draft.name)
    try:
        with (draft / _LOCK).open("r+") as lock:
            if not (host := lock.read()):  # it is only now being made
                return False
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return bool(same_target) or host == socket.gethostname()
    except BlockingIOError:
        return False
    except OSError:  # no lock to ask
        return bool(same_target and not psutil.pid_exists(int(same_target[1])))

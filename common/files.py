"""Reading small files as people save them, and writing so that a failure leaves nothing half done."""

import errno
import json
import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.errors import InputError, disk_trouble, os_error_in

RUNS = Path("runs")
_LOCK_ERRORS = (OSError, NotImplementedError)  # of a file system that has no locks


def encoding_of(first_bytes: bytes) -> str:
    """The codec of a text file. One that begins with zeros is damaged, and no UTF-32 without a byte-order mark."""
    found = json.detect_encoding(first_bytes)
    return "utf-8-sig" if found in ("utf-8", "utf-32-be") else found


@contextmanager
def reading(place: Path | str) -> Iterator[None]:
    """Turns a failing read of a file, or of one in a folder, into one line with the cause and the remedy."""
    try:
        yield
    except OSError as error:
        cause = f"{error.filename or place}: {error.strerror}"
        raise InputError(f"cannot read {cause}; check the path and its permissions") from None


def in_blocks(length: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and the stop of each block, for what is too long to hold in memory."""
    return ((start, min(start + size, length)) for start in range(0, length, size))


def read_text(path: Path, limit_mb: int) -> str:
    """A small text file, however an editor saved it."""
    with reading(path), path.open("rb") as file:
        content = file.read(limit_mb * 2**20 + 1)
    if len(content) > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MiB; check that it is the right file")
    try:
        return content.decode(encoding_of(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}); save it as UTF-8") from None


def read_json(path: Path, limit_mb: int = 64) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        content = json.loads(read_text(path, limit_mb))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); restore it from a good copy") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object; restore it from a good copy")
    return content


def write_atomically(path: Path, text: str | bytes) -> None:
    """Replace a file so that a reader, or a crash, finds the old text or the new and never a part."""
    with _draft_file(path, text.encode() if isinstance(text, str) else text) as draft:
        draft.replace(path)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1) + "\n")


def write_outputs(files: Mapping[Path, str | bytes]) -> None:
    """A command's results. All are on the disk before the first replaces an earlier one, whose mode it takes."""
    with ExitStack() as held:
        drafts = {}
        for path, given in files.items():
            content = given.encode() if isinstance(given, str) else given
            with writing(path):
                if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
                    path.write_bytes(content)
                    continue
                if path.exists() and not os.access(path, os.W_OK):
                    raise InputError(f"cannot write {path}: it is read-only; check its permissions")
                target = path.resolve()
                drafts[target] = held.enter_context(_draft_file(target, content, keeps_mode=True))
        for target, draft in drafts.items():
            with writing(target):
                draft.replace(target)


def append_line(path: Path, line: str) -> None:
    """The whole line, or none of it."""
    with writing(path):
        path.touch()
        size = path.stat().st_size
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
        except OSError:
            os.truncate(path, size)
            raise


@contextmanager
def writing(place: Path | str) -> Iterator[None]:
    """Turns a failing write, whichever library makes it, into one line with the cause and the remedy."""
    try:
        yield
    except Exception as error:
        if not (cause := os_error_in(error)):
            raise
        trouble = disk_trouble(OSError(cause.errno, cause.strerror)) or f"{cause.strerror}; give another place"
        raise InputError(f"cannot write {place}: {trouble}") from None


@contextmanager
def _draft_file(path: Path, content: bytes, keeps_mode: bool = False) -> Iterator[Path]:
    """A hidden file beside `path` that holds `content`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            if keeps_mode and path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            sync_descriptor(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not empty; give a new folder")


@contextmanager
def draft_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `out` only if all goes well. It is locked while its process lives."""
    with writing(out), ExitStack() as held:
        require_new_folder(out)
        target, host = out.resolve(), socket.gethostname()
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_dead_drafts(target, host)
        prefix = f".draft_{target.name}@{host}@{os.getpid()}_"
        temporary = TemporaryDirectory("", prefix, target.parent, ignore_cleanup_errors=True)
        holder = Path(held.enter_context(temporary))
        with suppress(*_LOCK_ERRORS):
            held.enter_context(_lock(holder))
        draft = holder / "content"
        draft.mkdir()
        if target.is_dir():
            _copy_access(target, draft)
        yield draft
        _give_default_modes(draft)
        draft.replace(target)


def _lock(holder: Path) -> AbstractContextManager[Any]:
    from filelock import FileLock  # slow to import, and every command imports this module

    return FileLock(holder / "lock", timeout=0)


def _remove_dead_drafts(target: Path, host: str) -> None:
    """A lock may not reach across hosts, so another host's draft goes only if it was for this very folder."""
    for draft in target.parent.glob(".draft_*@*@*/content"):
        holder = draft.parent
        is_ours = f"@{host}@" in holder.name or holder.name.startswith(f".draft_{target.name}@")
        if is_ours and _is_dead(holder, host):
            shutil.rmtree(holder, ignore_errors=True)


def _is_dead(holder: Path, host: str) -> bool:
    import psutil
    from filelock import Timeout

    try:
        with _lock(holder):
            return True
    except Timeout:
        return False
    except _LOCK_ERRORS:  # the file system has no locks, so go by the process
        made_here = re.search(rf"@{re.escape(host)}@(\d+)_", holder.name)
        return made_here is not None and not psutil.pid_exists(int(made_here[1]))


def _copy_access(folder: Path, draft: Path) -> None:
    """The draft will replace the folder, and must be open to the same people: group, owner, mode and ACLs."""
    status = folder.stat()
    with suppress(OSError):  # only a member may set the group, and only root the owner
        os.chown(draft, -1, status.st_gid)
        os.chown(draft, status.st_uid, -1)
    shutil.copystat(folder, draft)


def _give_default_modes(folder: Path) -> None:
    """Every file gets the mode of a new one. Some libraries, such as safetensors, make theirs private."""
    probe = folder / ".mode"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_mode != mode:
            path.chmod(mode)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """Some network file systems have no such call, above all for folders. A write that failed is still an error."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def natural_key(path: Path) -> list[int | str]:
    """Sorts `train_2` before `train_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def set_aside(path: Path, name: str) -> Path:
    """Rename to `name`, numbered if that is taken, so that nothing is overwritten."""
    return path.rename(unused_name(path, name))


def unused_name(beside: Path, name: str) -> Path:
    target, number = beside.with_name(name), 1
    while target.exists():
        number += 1
        target = beside.with_name(f"{number}_{name}")
    return target


def user_path(text: str | Path) -> Path:
    """With `~` expanded, which a shell leaves alone after `=` and in quotes."""
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own method raises for an unknown user


def users_cache() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twinring"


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

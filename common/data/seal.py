"""Notices a file that changes while a run reads it."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from common.errors import InputError

_PROBES = 4
_PROBE_BYTES = 2**14


class Seal:
    """Every read compares the file's inode and times. If they have moved, samples of its content decide.

    That lets a run outlive a `touch`, with which people keep files on a scratch disk, or a copy of the same file.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.was_touched = False
        self._name, self._offset = str(path), offset
        try:
            with path.open("rb", buffering=0) as file:
                self._stamp = _stamp(file)
                self.digest = _digest(self.samples(file))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with io.FileIO(self._name) as file:
                yield file
                if (stamp := _stamp(file)) != self._stamp:  # after the read, so that none slips through
                    if stamp[0] != self._stamp[0] or _digest(self.samples(file)) != self.digest:
                        raise ValueError
                    self._stamp, self.was_touched = stamp, True
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "its content is no longer the same"
            raise InputError(f"{self.path} changed or vanished during the run ({reason}); restore it") from None

    def samples(self, file: BinaryIO) -> bytes:
        """All of a small file; of a large one its two ends and stretches between. They cut no token in two."""
        size = os.fstat(file.fileno()).st_size - self._offset
        if size <= _PROBES * _PROBE_BYTES:
            return os.pread(file.fileno(), max(0, size), self._offset)
        starts = [(size - _PROBE_BYTES) * probe // (_PROBES - 1) // 8 * 8 for probe in range(_PROBES)]
        return b"".join(os.pread(file.fileno(), _PROBE_BYTES, self._offset + start) for start in starts)


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""What a command sets up before anything else: standard streams that cannot end it, and a quiet Ctrl-C.

This imports little, since it runs before the slow imports.
"""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

from common.errors import INTERRUPTED


class _Forgiving(io.FileIO):
    """Drops what it cannot write. A full disk, a closed pipe or a lost terminal is no reason to lose days of work."""

    error: OSError | None = None

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if self.error is None and self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                with contextlib.suppress(OSError):
                    os.write(2, f"warning: cannot write to standard output: {error.strerror}\n".encode())
            self.error = error
            return len(content)


def guard_streams() -> None:
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:  # closed: the next file to be opened would take its number, and get what libraries print
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for number, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is getattr(sys, f"__{name}__"):  # and not already a stand-in, ours or a notebook's
            buffer = io.BufferedWriter(_Forgiving(number, "w", closefd=False))
            encoding = old.encoding if old else "utf-8"
            setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True))


def output_error() -> OSError | None:
    """Why standard output has lost something, if it has."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return raw.error if isinstance(raw, _Forgiving) else None


def leave_at_interrupt() -> None:
    """Until there is something to save. A KeyboardInterrupt inside an import can come out as any error, or a crash."""

    def leave(_number: int, _frame: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"interrupted\n")
        os._exit(INTERRUPTED)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, leave)


def heeded(*numbers: signal.Signals) -> list[signal.Signals]:
    """Without a SIGHUP or SIGINT that this process was told to ignore, as by `nohup`."""
    ignorable = (signal.SIGHUP, signal.SIGINT)
    return [number for number in numbers if number not in ignorable or signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def handlers_restored(*numbers: signal.Signals) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def program_name(module: str) -> str:
    """For a usage line. `twinring` puts its own name and the command's into `sys.argv[0]`."""
    return sys.argv[0] if sys.argv[0].startswith("twinring ") else f"python -m {module}"

"""The two ways in which a command fails on purpose."""

import contextlib
import errno
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common.caller import tell_caller

BAD_INPUT = 2
FAULT = 1
INTERRUPTED = 130

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some space, and repeat the command"),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "check its permissions"),
    **dict.fromkeys((errno.EIO, errno.ESTALE), "check its file system"),
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EISDIR), "check the path, and that nothing has moved it"),
    errno.EPIPE: "its reader has gone",
}


class InputError(Exception):
    """The user can fix this. The message names the key or file, and the remedy."""


class Fault(Exception):
    """The run cannot go on safely. The message says why; a traceback would add nothing."""


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command and turn its expected failures into one line and an exit status."""
    try:
        return command() or 0
    except (InputError, Fault) as error:
        if not tell_caller("error", str(error)):
            print(printable(f"error: {error}\n"), end="", file=sys.stderr, flush=True)
        _tell_torchrun(str(error))
        return BAD_INPUT if isinstance(error, InputError) else FAULT
    except (KeyboardInterrupt, Exception) as error:
        if _began_with_interrupt(error):
            print("interrupted", file=sys.stderr, flush=True)
            return INTERRUPTED
        if not (isinstance(error, OSError) and (trouble := disk_trouble(error))):
            raise
        print(printable(f"error: {trouble}\n"), end="", file=sys.stderr, flush=True)
        return FAULT


def _tell_torchrun(message: str) -> None:
    """It ends with a long summary of its own, which shows this as the root cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": printable(message), "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": printable(message), "extraInfo": details}}))


def disk_trouble(error: OSError) -> str | None:
    """In words, with the remedy, if the cause lies with a disk and not with the program."""
    remedy = _REMEDIES.get(error.errno or 0)
    return remedy and f"{f'{error.filename}: ' if error.filename else ''}{error.strerror}; {remedy}"


def _began_with_interrupt(error: BaseException | None) -> bool:
    """An import that Ctrl-C breaks off may end in an error of any kind."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _began_with_interrupt(error.__context__))


def printable(text: str) -> str:
    """Users' text for a terminal: control codes become escapes, and lines stay lines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)

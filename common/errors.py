"""The two ways in which a command fails on purpose, and how a failure reaches the user."""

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
        _tell(str(error))
        return BAD_INPUT if isinstance(error, InputError) else FAULT
    except (KeyboardInterrupt, Exception) as error:
        if _began_with_interrupt(error):
            print("interrupted", file=sys.stderr, flush=True)
            return INTERRUPTED
        if not ((cause := os_error_in(error)) and (trouble := disk_trouble(cause))):
            raise
        _tell(trouble)
        return FAULT


def _tell(message: str) -> None:
    if not tell_caller("error", message):
        print(printable(f"error: {message}\n"), end="", file=sys.stderr, flush=True)
    _tell_torchrun(message)


def _tell_torchrun(message: str) -> None:
    """It ends with a long summary of its own, which shows this as the root cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": printable(message), "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": printable(message), "extraInfo": details}}))


def os_error_in(error: BaseException | None) -> OSError | None:
    """The system's own error, which a library may have wrapped in one of its own."""
    if error is None or isinstance(error, InputError | Fault):
        return None
    if isinstance(error, OSError) and error.errno:
        return error
    if quoted := re.search(r"\(os error (\d+)\)", str(error)):  # as libraries in Rust, such as safetensors, word it
        return OSError(int(quoted[1]), os.strerror(int(quoted[1])))
    if isinstance(error, OSError) and re.search(r"\d+ requested and \d+ written", str(error)):  # NumPy's words
        return OSError(errno.ENOSPC, "Only a part was written")
    return os_error_in(error.__cause__)


def disk_trouble(error: OSError) -> str | None:
    """In words, with the remedy, if the cause lies with a disk and not with the program."""
    remedy = _REMEDIES.get(error.errno or 0)
    place = f"{error.filename}: " if error.filename else ""
    return remedy and f"{place}{error.strerror}; {remedy}"


def _began_with_interrupt(error: BaseException | None) -> bool:
    """An import that Ctrl-C breaks off may end in an error of any kind."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _began_with_interrupt(error.__context__))


def printable(text: str) -> str:
    """Users' text for a terminal: control codes become escapes, and lines stay lines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)

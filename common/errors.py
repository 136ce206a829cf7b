"""The two ways in which a command fails on purpose."""

import re
import sys
from collections.abc import Callable

BAD_INPUT = 2
FAULT = 1
INTERRUPTED = 130


class InputError(Exception):
    """The user can fix this. The message names the key or file, and the remedy."""


class Fault(Exception):
    """The run cannot go on safely. The message says why; a traceback would add nothing."""


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command and turn its expected failures into one line and an exit status."""
    try:
        return command() or 0
    except (InputError, Fault) as error:
        print(printable(f"error: {error}\n"), end="", file=sys.stderr, flush=True)
        return BAD_INPUT if isinstance(error, InputError) else FAULT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
        return INTERRUPTED


def printable(text: str) -> str:
    """Users' text for a terminal: control codes become escapes, and lines stay lines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)

"""The line to a program that has started this command through common/cluster/call.py: `twinring.train`, or a sweep.

The two share a private folder. This side appends messages to one file in it, so a slow caller never holds up a rank.
The caller keeps another file locked for as long as the run should go on, so its death, too, asks for a clean stop.
"""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

CALLER = "TWINRING_CALLER"  # names the folder
MESSAGES, GO_ON = "messages.jsonl", "go_on"


def has_caller() -> bool:
    return bool(os.environ.get(CALLER))


def tell_caller(kind: str, value: Any) -> bool:
    """Returns whether there is one to tell."""
    if folder := os.environ.get(CALLER):
        with contextlib.suppress(OSError), Path(folder, MESSAGES).open("a") as file:
            file.write(json.dumps([kind, value]) + "\n")
            return True
    return False


def caller_asks_to_stop() -> bool:
    if not (folder := os.environ.get(CALLER)):
        return False
    try:
        with Path(folder, GO_ON).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # still locked; or a site's cleaning of old files has removed it, which is no reason to stop
        return False
    return True

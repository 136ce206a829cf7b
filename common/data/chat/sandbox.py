"""A chat template, run under limits of time and memory by the program in `renderer.py`."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from common.errors import Fault, InputError

Message = dict[str, Any]

SECONDS = 5.0  # of CPU time for one conversation
_SECONDS_PER_MESSAGE = 0.001
_MEMORY = 2**29
_TEXT = 2**20  # characters
_PER_CHARACTER = 32  # the memory and the text that are allowed beyond those, for each character of the request
_REMEDY = "repair the template, or give another (--chat_template in prepare, --tokenizer elsewhere)"
_one_at_a_time = threading.Lock()


class Unrenderable(Exception):
    """The template refuses this conversation, drops a part of it, or hides where its answers are."""


class Template:
    def __init__(self, source: str, name: str, now: datetime) -> None:
        """`name` is the tokenizer's, for messages."""
        self.source, self._name, self._now = source, name, now
        reply = self._ask({}, messages=0)
        if "error" in reply:
            raise InputError(f"the chat template of {name} is not valid Jinja ({reply['error']}); {_REMEDY}")
        self.variables: set[str] = set(reply["result"]["variables"])
        self.fields: set[str] = set(reply["result"]["fields"])
        self.sought: set[str] = set(reply["result"]["sought"])  # the words that it looks for in a text

    def render(self, conversations: Sequence[Sequence[Message]], variables: dict[str, Any]) -> list[str]:
        request = {"conversations": conversations, "variables": variables, "now": self._now.isoformat()}
        reply = self._ask(request, messages=sum(map(len, conversations)))
        if "error" in reply:
            raise Unrenderable(f"the chat template refuses it ({reply['error']})")
        return reply["result"]

    def _ask(self, request: dict[str, Any], messages: int) -> dict[str, Any]:
        """A broken limit is no fault of one record: to skip it would spend that time again on the next."""
        content = json.dumps(request | {"source": self.source})
        seconds = SECONDS + _SECONDS_PER_MESSAGE * messages
        memory, characters = _MEMORY + _PER_CHARACTER * len(content), _TEXT + _PER_CHARACTER * len(content)
        limits = json.dumps({"seconds": seconds, "bytes": memory, "characters": characters})
        reply = _exchange(f"{limits[:-1]}, {content[1:]}\n")  # one object, without encoding the conversation again
        if reply is None:
            raise InputError(f"the chat template of {self._name} ran past its limit of {seconds:.0f} s; {_REMEDY}")
        if "too_large" in reply:
            raise InputError(
                f"the chat template of {self._name} went past its limit of {memory // 2**20:,} MiB of memory or "
                f"{characters:,} characters of text; {_REMEDY}"
            )
        return reply


def _exchange(line: str) -> dict[str, Any] | None:
    """None if the time ran out."""
    with _one_at_a_time:
        process, reply = _renderer(os.getpid()), b""
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(line.encode())
                process.stdin.flush()
                reply = process.stdout.readline()
        finally:
            if not reply.endswith(b"\n"):  # after Ctrl-C too, or the next request would get this one's reply
                _renderer.cache_clear()
                _end(process)
    if reply.endswith(b"\n"):
        return json.loads(reply)
    if process.returncode != -signal.SIGPROF:
        raise Fault(f"the process that runs the chat template ended with status {process.returncode}; try again")
    return None


@cache
def _renderer(owner: int) -> subprocess.Popen[bytes]:
    """One for each process that needs it, whose id is `owner`."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("renderer.py"))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def end_with_owner() -> None:
        if os.getpid() == owner:  # a forked child inherits this
            _end(process)

    atexit.register(end_with_owner)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()

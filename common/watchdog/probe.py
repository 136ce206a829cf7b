"""A port on every rank whose behaviour tells a dead process from a frozen one, and both from a cut link.

A caller that knows the job's token raises the alarm there, and gets the rank's latest record.
"""

import contextlib
import json
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from common.cluster.hub import listener
from common.cluster.job import Job
from common.process import in_background
from common.watchdog.heartbeats import Record

PROBE_TIMEOUT_S = 2.0
ANSWERED, REFUSED, MUTE, UNREACHABLE = "answered", "refused", "mute", "unreachable"
Address = tuple[str, int]


class Answer(NamedTuple):
    outcome: str
    record: Record | None = None


def serve_probes(job: Job, token: str, on_alarm: Callable[[], Record]) -> int:
    """Returns the port. A caller that says nothing is held, and learns of our death when the connection ends."""
    server = listener(job)

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if connection.recv(len(token), socket.MSG_WAITALL) == token.encode():
                connection.sendall(json.dumps(on_alarm()).encode())

    def serve() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                in_background(partial(answer, server.accept()[0]), "probe")

    in_background(serve, "probes")
    return server.getsockname()[1]


def probe_all(addresses: Sequence[Address], token: str) -> list[Answer]:
    futures = [in_background(partial(_probe, address, token), "probe") for address in addresses]
    return [future.result() for future in futures]


def _probe(address: Address, token: str) -> Answer:
    try:
        connection = socket.create_connection(address, PROBE_TIMEOUT_S)
    except ConnectionError:
        return Answer(REFUSED)
    except OSError:
        return Answer(UNREACHABLE)
    with connection, connection.makefile("rb") as reply:
        try:
            connection.sendall(token.encode())
            return Answer(ANSWERED, json.loads(reply.read()))
        except TimeoutError:
            return Answer(MUTE)  # the kernel took the call, but the process did not
        except (OSError, ValueError):
            return Answer(REFUSED)


class Lifeline:
    """An open connection to one other rank, whose kernel closes it the moment that the process dies."""

    def __init__(self, address: Address) -> None:
        self._connection: socket.socket | None = None
        with contextlib.suppress(OSError):  # behind a firewall the timeout still finds a death
            self._connection = socket.create_connection(address, PROBE_TIMEOUT_S)
            self._connection.setblocking(False)

    def is_cut(self) -> bool:
        try:
            return self._connection is not None and self._connection.recv(1) == b""
        except BlockingIOError:
            return False
        except OSError:
            return True

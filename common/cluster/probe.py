"""A port on every rank whose behaviour tells a dead process from a frozen one, and both from a cut link."""

import contextlib
import socket
from concurrent.futures import Future

from common.cluster.hub import listener
from common.cluster.job import Job
from common.threads import in_background

PROBE_TIMEOUT_S = 2.0
ANSWERED, REFUSED, MUTE, UNREACHABLE = "answered", "refused", "mute", "unreachable"
Address = tuple[str, int]


def serve_probes(job: Job) -> int:
    """Greets each caller with one byte, and holds the line, whose end then tells the caller of our death."""
    server, held = listener(job), list[socket.socket]()

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError):
                held.append(server.accept()[0])
                held[-1].send(b"!")

    in_background(serve, "probes")
    return server.getsockname()[1]


def probe_all(addresses: list[Address]) -> list[str]:
    futures: list[Future[str]] = [in_background(lambda a=address: _probe(a), "probe") for address in addresses]  # type: ignore[misc]
    return [future.result() for future in futures]


def _probe(address: Address) -> str:
    try:
        line = socket.create_connection(address, PROBE_TIMEOUT_S)
    except ConnectionError:
        return REFUSED
    except OSError:
        return UNREACHABLE
    with line:
        try:
            return ANSWERED if line.recv(1) else REFUSED
        except TimeoutError:
            return MUTE  # the kernel took the call, but the process did not
        except OSError:
            return REFUSED


class Lifeline:
    """An open line to one other rank. Its kernel closes the line the moment that the process dies."""

    def __init__(self, address: Address) -> None:
        self._line: socket.socket | None = None
        with contextlib.suppress(OSError):  # behind a firewall the timeout still finds a death
            self._line = socket.create_connection(address, PROBE_TIMEOUT_S)
            self._line.setblocking(False)

    def is_cut(self) -> bool:
        try:
            return self._line is not None and self._line.recv(16) == b""
        except BlockingIOError:
            return False
        except OSError:
            return True

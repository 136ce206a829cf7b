"""Rank 0's side of the roll call: collects one JSON value from every rank and sends all of them back."""

import json
import socket
import socketserver
import threading
from collections import defaultdict
from typing import Any

from common.cluster.job import Job
from common.errors import InputError

MAX_MESSAGE_BYTES = 64 * 2**20
_REPORT_EVERY_S = 0.5


def bind_address(job: Job) -> tuple[socket.AddressFamily, str]:
    """A job on one machine stays on loopback. A host's own name may resolve to loopback, so others listen widely."""
    if ":" in job.address:
        return socket.AF_INET6, job.address if job.is_local else "::"
    return socket.AF_INET, job.address if job.is_local else ""


def listener(job: Job) -> socket.socket:
    """On a free port."""
    family, host = bind_address(job)
    return socket.create_server((host, 0), family=family, backlog=1024)


class Hub(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, job: Job) -> None:
        self.address_family, host = bind_address(job)
        try:
            super().__init__((host, job.port), _Connection)
        except OSError as error:
            raise InputError(f"rank 0 cannot listen on port {job.port}: {error}; choose another MASTER_PORT") from None
        self.world = job.world
        self.changed = threading.Condition()
        self.rounds: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self.connections = 0
        threading.Thread(target=self.serve_forever, name="hub", daemon=True).start()

    def wait_until_unused(self, timeout_s: float) -> None:
        """Rank 0 must not leave while an answer is still on its way to another rank."""
        with self.changed:
            self.changed.wait_for(lambda: not self.connections, timeout_s)


class _Connection(socketserver.StreamRequestHandler):
    server: Hub
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with self.server.changed:
            self.server.connections += 1
        try:
            while line := self.rfile.readline(MAX_MESSAGE_BYTES):
                self._answer(**json.loads(line))
        except (OSError, ValueError, TypeError):
            pass  # a rank that died, or a stranger such as a port scanner
        finally:
            with self.server.changed:
                self.server.connections -= 1
                self.server.changed.notify_all()

    def _answer(self, tag: str, rank: int, world: int, value: Any) -> None:
        hub = self.server
        with hub.changed:
            values = hub.rounds[tag]
            clash = world != hub.world or rank in values or rank not in range(world)
            if not clash:
                values[rank] = value
                if len(values) == world:
                    del hub.rounds[tag]
                    hub.changed.notify_all()
        if clash:
            return self._send(clash=hub.world)
        while True:
            with hub.changed:
                hub.changed.wait_for(lambda: len(values) == world, _REPORT_EVERY_S)
                missing = [other for other in range(world) if other not in values]
            if not missing:
                return self._send(values=[values[other] for other in range(world)])
            self._send(missing=missing)

    def _send(self, **message: Any) -> None:
        self.wfile.write(json.dumps(message).encode() + b"\n")

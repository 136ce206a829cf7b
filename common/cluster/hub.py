"""Rank 0's side of an agreement: collects one JSON value from every rank and sends all of them back."""

import asyncio
import contextlib
import hashlib
import json
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from common.cluster.job import Job
from common.errors import InputError
from common.process import in_background

MAX_MESSAGE_BYTES = 64 * 2**20
REPORT_EVERY_S = 0.5


def bind_address(job: Job) -> tuple[socket.AddressFamily, str]:
    """A job on one machine stays on loopback. Others listen on every address of either family.

    A host's own name may resolve to loopback there, and for the other hosts to IPv6 alone.
    """
    if job.is_local:
        found = socket.getaddrinfo(job.address, None, type=socket.SOCK_STREAM)
        family, *_, (host, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, str(host)
    return (socket.AF_INET6, "::") if socket.has_dualstack_ipv6() else (socket.AF_INET, "")


def listener(job: Job, port: int = 0) -> socket.socket:
    """On a free port, unless one is given."""
    family, host = bind_address(job)
    return socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=host == "::")


def greeting(job: Job) -> str:
    """The hub's first message, by which a rank knows its own job's. It does not give the token away."""
    return hashlib.sha256(f"twinring {job.token}".encode()).hexdigest()[:16]


class Hub:
    """One thread serves every rank, and never waits for any of them."""

    def __init__(self, job: Job) -> None:
        for port in (job.port, *job.spare_ports):
            try:
                listening = listener(job, port)
                break
            except OSError as error:
                problem = error.strerror
        else:
            raise InputError(f"rank 0 cannot listen on port {job.port}: {problem}; choose another MASTER_PORT")
        self.port, self._token, self._greeting = port, job.token, greeting(job)
        self._world = job.world
        self._rounds: defaultdict[str, dict[int, tuple[Any, asyncio.StreamWriter]]] = defaultdict(dict)
        self._members: dict[asyncio.StreamWriter, int] = {}
        self._gone: set[int] = set()
        self._closed = False
        in_background(lambda: asyncio.run(self._serve(listening)), "hub")

    def close(self, timeout_s: float) -> None:
        """Rank 0 must not leave while an answer is still on its way to another rank."""
        deadline = time.monotonic() + timeout_s
        while self._members and time.monotonic() < deadline:
            time.sleep(0.005)
        self._closed = True

    async def _serve(self, listening: socket.socket) -> None:
        server = await asyncio.start_server(self._listen_to, sock=listening, limit=MAX_MESSAGE_BYTES, backlog=1024)
        while not self._closed:
            await asyncio.sleep(REPORT_EVERY_S)
            for arrived in self._rounds.values():
                missing = [rank for rank in range(self._world) if rank not in arrived]
                gone = sorted(self._gone.intersection(missing))
                _send((writer for _, writer in arrived.values()), missing=missing, gone=gone)
        server.close()

    async def _listen_to(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # What fails here is a rank that died, or a stranger such as a port scanner.
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError, asyncio.CancelledError):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _send([writer], hello=self._greeting)
            while message := await reader.readline():
                self._hear(writer, **json.loads(message))
        if writer in self._members:
            self._gone.add(self._members.pop(writer))
        writer.close()

    def _hear(self, writer: asyncio.StreamWriter, tag: str, rank: int, world: int, value: Any, token: str) -> None:
        is_impostor = tag.endswith("roll call") and rank in self._members.values()
        if token != self._token or world != self._world or rank not in range(world) or is_impostor:
            return _send([writer], clash=self._world)
        self._members[writer] = rank
        self._gone.discard(rank)
        self._rounds[tag][rank] = value, writer
        if len(self._rounds[tag]) == world:
            values, writers = zip(*(entry for _, entry in sorted(self._rounds.pop(tag).items())), strict=True)
            _send(reversed(writers), values=values)  # rank 0 last: once it runs, it competes for Python's lock


def _send(writers: Iterable[asyncio.StreamWriter], **message: Any) -> None:
    encoded = json.dumps(message).encode() + b"\n"
    for writer in writers:
        if not writer.is_closing():
            writer.write(encoded)

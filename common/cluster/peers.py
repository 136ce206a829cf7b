"""Small agreements between a job's processes, apart from the framework.

They work before the framework is up, from any thread, and can always say who has not answered.
"""

import contextlib
import json
import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from common.cluster.hub import REPORT_EVERY_S, Hub, greeting
from common.cluster.job import BY_HOST, Job, is_loopback
from common.cluster.progress import HOST, Progress
from common.errors import Fault, InputError
from common.wording import count_of

T = TypeVar("T")
_NAME_THE_LATE_EVERY_S = 20
_CONNECT_TIMEOUT_S = 5
_GREETING_TIMEOUT_S = 2


class AgreedError(InputError):
    """Bad input that every rank has heard of, so only rank 0 needs to tell it."""


class AgreedFault(Fault):
    """A fault that every rank has heard of."""


class Peers:
    """Every process must make the same calls in the same order. Use `channel` for a second thread."""

    def __init__(self, job: Job, progress: Progress | None = None, lane: str = HOST) -> None:
        self.job, self.rank, self.world = job, job.rank, job.world
        self.hosts = [socket.gethostname()]
        self.addresses = [job.address]  # at which the other ranks reach each
        self.patience_s: float | None = None  # for a late rank; None: for ever, and without a word
        self._progress, self._lane, self._round = progress or Progress(), lane, 0
        self._hub: Hub | None = None
        self._socket: socket.socket | None = None
        self._unread = b""
        self._channels: list[Peers] = []

    def roll_call(self, timeout_s: float) -> None:
        """Wait for every rank, naming those that are late."""
        if self.world == 1:
            return
        self.patience_s, place = timeout_s or math.inf, f"the roll call on {self.job.address}:{self.job.port}"
        note_late = self._watch_for_late(place, "MASTER_ADDR, the firewall and ")
        if self.rank == 0:
            self._hub = Hub(self.job)
            self.job = replace(self.job, port=self._hub.port, spare_ports=())
        while not any(map(self._finds_own_hub, (self.job.port, *self.job.spare_ports))):
            note_late([0])
            time.sleep(0.05)
        assert self._socket is not None
        mine = [socket.gethostname(), self._socket.getsockname()[0], self._socket.getpeername()[0]]
        try:
            self.hosts, own_ends, far_ends = map(list, zip(*self.gather("roll call", mine, note_late), strict=True))
        except ConnectionError:
            raise Fault("rank 0 left before every rank had arrived; its log names those that were late") from None
        # On rank 0's host its name may lead to loopback; the ranks on other hosts know its real address.
        outside = next((address for address in far_ends if not is_loopback(address)), None)
        if self.job.local_rank == BY_HOST:
            self.job = replace(self.job, local_rank=self.hosts[: self.rank].count(self.host))
        self.addresses = [outside if outside and is_loopback(address) else address for address in own_ends]

    def gather(self, topic: str, value: Any, note_late: Callable[[list[int]], None] | None = None) -> list[Any]:
        """Every rank's value, by rank. Values travel as JSON. Raises `ConnectionError` if a rank has gone."""
        if self.world == 1:
            return [json.loads(json.dumps(value))]
        if self._socket is None:
            self._socket = self._connect(self.job.port)
        self._round += 1
        note_late = note_late or self._watch_for_late(f"the agreement on {topic}")
        tag = f"{self._lane} {self._round} {topic}"
        request = {"tag": tag, "rank": self.rank, "world": self.world, "value": value, "token": self.job.token}
        with self._progress.exchange(f"agreement on {topic}", range(self.world), self._lane) as exchange:
            self._socket.settimeout(None)
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            while "values" not in (reply := self._next_reply()):
                if "hello" in reply:
                    continue
                if "clash" in reply:
                    raise InputError(
                        f"this process is rank {self.rank} of {self.world}, but the job at {self.job.address}:"
                        f"{self.job.port} has {count_of(reply['clash'], 'rank')} or has that rank already; check RANK, "
                        "WORLD_SIZE and MASTER_PORT"
                    )
                exchange.waits_for = reply["missing"]
                if reply["gone"]:
                    raise ConnectionError(f"{self.describe(reply['gone'])} left the job")
                note_late(reply["missing"])
            return reply["values"]

    def agree(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If any finds bad input, all raise the same error."""
        try:
            result, problem = work(), None
        except InputError as error:
            problem = str(error)
        problems = self.gather(topic, problem)
        if found := next(filter(None, problems), None):
            ranks = [rank for rank, other in enumerate(problems) if other == found]
            raise AgreedError(found if len(ranks) == self.world else f"on {self.describe(ranks)}: {found}")
        return result

    def from_first(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result, or its error, to all."""
        result = self.agree(topic, lambda: work() if self.rank == 0 else None)
        return self.gather(topic, result)[0]

    def channel(self, lane: str) -> "Peers":
        self._channels.append(Peers(self.job, self._progress, lane))
        self._channels[-1].hosts = self.hosts
        return self._channels[-1]

    def describe(self, ranks: Sequence[int]) -> str:
        if len(self.hosts) < self.world:  # before the roll call
            return name_ranks(ranks)
        return f"{name_ranks(ranks)} ({', '.join(dict.fromkeys(self.hosts[rank] for rank in ranks))})"

    @property
    def host(self) -> str:
        return self.hosts[self.rank]

    @property
    def ranks_on_host(self) -> int:
        return self.hosts.count(self.host)

    @property
    def ranks_per_node(self) -> int | None:
        """None where one process holds every rank."""
        return math.gcd(*Counter(self.hosts).values()) if self.world > 1 else None

    def close(self) -> None:
        for peers in (self, *self._channels):
            if peers._socket:
                with contextlib.suppress(OSError):
                    peers._socket.shutdown(socket.SHUT_WR)
        if self._hub:
            self._hub.close(timeout_s=3)

    def _watch_for_late(self, place: str, also_check: str = "") -> Callable[[list[int]], None]:
        started, patience_s, notices = time.monotonic(), self.patience_s, 0

        def note_late(missing: list[int]) -> None:
            nonlocal notices
            if patience_s is None:
                return
            waited, late = time.monotonic() - started, f"{self.describe(missing)} of {self.world} at {place}"
            if waited > patience_s:
                raise Fault(
                    f"gave up after {waited:.0f} s of waiting for {late}; check {also_check}the logs of the missing, "
                    "or raise watchdog.timeout_s"
                )
            if waited > min(_NAME_THE_LATE_EVERY_S, patience_s / 2) * 2**notices:
                notices += 1
                if all(rank in missing for rank in range(self.rank)):  # only the first of those present says so
                    print(f"waiting for {late} ({waited:.0f} s)", flush=True)

        return note_late

    def _finds_own_hub(self, port: int) -> bool:
        """The hub speaks first, so nothing is sent to another program, or to another job's hub."""
        connection = None
        try:
            connection = self._connect(port)
            connection.settimeout(_GREETING_TIMEOUT_S)
            with connection.makefile("rb", buffering=0) as heard:
                first = heard.readline(200)
        except OSError:
            first = b""
        if connection and greeting(self.job).encode() in first:
            self._socket, self.job = connection, replace(self.job, port=port, spare_ports=())
            return True
        if connection:
            connection.close()
        if first and not self.job.spare_ports:
            other = "job" if b'"hello"' in first else "program"
            raise InputError(f"another {other} listens on {self.job.address}:{port}; choose another MASTER_PORT")
        return False

    def _connect(self, port: int) -> socket.socket:
        connection = socket.create_connection((self.job.address, port), _CONNECT_TIMEOUT_S)
        if connection.getsockname() == connection.getpeername():  # TCP lets a caller reach itself on a free port
            connection.close()
            raise ConnectionRefusedError
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _next_reply(self) -> dict[str, Any]:
        assert self._socket is not None
        self._socket.settimeout(4 * REPORT_EVERY_S)
        while b"\n" not in self._unread:
            try:
                received = self._socket.recv(2**20)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up, which is not our own timeout
                    raise ConnectionError(f"the connection to {self.describe([0])} timed out") from None
                return {"missing": [0], "gone": []}  # its hub would have spoken by now
            except OSError:
                received = b""
            if not received:
                raise ConnectionError(f"{self.describe([0])} left the job")
            self._unread += received
        reply, _, self._unread = self._unread.partition(b"\n")
        return json.loads(reply)


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0-5, 7`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}"

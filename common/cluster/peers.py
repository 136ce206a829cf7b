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
from typing import Any, TypeVar

from common.cluster.hub import MAX_MESSAGE_BYTES, Hub
from common.cluster.job import Job, free_port
from common.cluster.progress import Progress
from common.errors import Fault, InputError

T = TypeVar("T")
_NAME_THE_LATE_EVERY_S = 20


class AgreedError(InputError):
    """Bad input that every rank has heard of, so only rank 0 needs to tell it."""


class Peers:
    """Every process must make the same calls in the same order. Use `channel` for a second thread."""

    def __init__(self, job: Job, progress: Progress | None = None, name: str = "main") -> None:
        self.job, self.rank, self.world = job, job.rank, job.world
        self.hosts = [socket.gethostname()]
        self._progress, self._name, self._round = progress or Progress(), name, 0
        self._hub: Hub | None = None
        self._socket: socket.socket | None = None
        self._channels: list[Peers] = []

    def roll_call(self, timeout_s: float, say: Callable[[str], None]) -> None:
        """Wait for every rank, naming those that are late."""
        if self.world == 1:
            return
        started = time.monotonic()
        next_notice = min(_NAME_THE_LATE_EVERY_S, (timeout_s or math.inf) / 2)

        def while_waiting(missing: list[int]) -> None:
            nonlocal next_notice
            waited = time.monotonic() - started
            late = f"{name_ranks(missing)} of {self.world} at {self.job.address}:{self.job.port}"
            if timeout_s and waited > timeout_s:
                raise Fault(
                    f"gave up after {waited:.0f} s of waiting for {late}; look at the logs of the missing, check "
                    "MASTER_ADDR and the firewall, or raise watchdog.timeout_s"
                )
            if waited > next_notice:
                next_notice += _NAME_THE_LATE_EVERY_S
                if self.rank == min(set(range(self.world)) - set(missing)):
                    say(f"waiting for {late} ({waited:.0f} s)")

        if self.rank == 0:
            self._hub = Hub(self.job)
        while self._socket is None:
            try:
                self._connect()
            except OSError:
                while_waiting([0])
                time.sleep(0.05)
        try:
            self.hosts = self.gather("roll call", socket.gethostname(), while_waiting)
        except ConnectionError:
            raise Fault("rank 0 left before every rank had arrived; its log names those that were late") from None

    def gather(self, topic: str, value: Any, while_waiting: Callable[[list[int]], None] | None = None) -> list[Any]:
        """Every rank's value, by rank. Values travel as JSON."""
        if self.world == 1:
            return [json.loads(json.dumps(value))]
        if self._socket is None:
            self._connect()
        assert self._socket is not None
        self._round += 1
        request = {"tag": f"{self._name} {self._round} {topic}", "rank": self.rank, "world": self.world, "value": value}
        with self._progress.exchange(f"agreement on {topic}", range(self.world), lane="host") as exchange:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            while line := self._replies.readline(MAX_MESSAGE_BYTES):
                reply = json.loads(line)
                if "values" in reply:
                    return reply["values"]
                if "clash" in reply:
                    raise InputError(
                        f"this process is rank {self.rank} of {self.world}, but the job at {self.job.address}:"
                        f"{self.job.port} has {reply['clash']} ranks or has that rank already; check RANK, "
                        "WORLD_SIZE and MASTER_PORT"
                    )
                exchange.waits_for = reply["missing"]
                if while_waiting:
                    while_waiting(reply["missing"])
            raise ConnectionError("rank 0 closed the connection")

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

    def framework_port(self) -> int:
        return self.from_first("the framework's port", free_port)

    def channel(self, name: str) -> "Peers":
        self._channels.append(Peers(self.job, name=name))
        self._channels[-1].hosts = self.hosts
        return self._channels[-1]

    def describe(self, ranks: Sequence[int]) -> str:
        return f"{name_ranks(ranks)} ({', '.join(dict.fromkeys(self.hosts[rank] for rank in ranks))})"

    @property
    def ranks_per_node(self) -> int | None:
        """None where one process holds every rank."""
        return math.gcd(*Counter(self.hosts).values()) if self.world > 1 else None

    @property
    def local_address(self) -> str:
        """This host's address on the network that leads to rank 0."""
        return self._socket.getsockname()[0] if self._socket else self.job.address

    def close(self) -> None:
        for peers in (self, *self._channels):
            if peers._socket:
                with contextlib.suppress(OSError):
                    peers._socket.shutdown(socket.SHUT_WR)
        if self._hub:
            self._hub.wait_until_unused(timeout_s=3)

    def _connect(self) -> None:
        self._socket = socket.create_connection((self.job.address, self.job.port), timeout=5)
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"

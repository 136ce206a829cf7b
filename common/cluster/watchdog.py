"""A thread on every rank that notices a stall or a loss, gathers evidence with the others, and ends the job.

It depends on nothing that it watches, and compares no clocks across hosts.
"""

import contextlib
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from common.cluster.entry import leave_now
from common.cluster.heartbeats import ALARM, CLAIM, REPORT, Record, read_records, write_record
from common.cluster.limits import busy_timeout_s
from common.cluster.peers import Peers
from common.cluster.preflight import RANKS
from common.cluster.probe import ANSWERED, PROBE_TIMEOUT_S, Lifeline, probe_all, serve_probes
from common.cluster.progress import Progress
from common.cluster.report import publish_verdict
from common.config.schema import WatchdogConfig
from common.errors import FAULT, Fault, InputError
from common.files import set_aside
from common.training.backend import Engine

_SLOW_PHASES = ("start", "load", "save")
_ECHO = re.compile(r"gloo|nccl|connection|socket|broken pipe|coordinat|UNAVAILABLE", re.IGNORECASE)


class Watchdog:
    """Use as a context around all the work that ranks do together."""

    def __init__(
        self,
        config: WatchdogConfig,
        run: Path,
        peers: Peers,
        progress: Progress,
        engine: Engine,
        on_failure: Callable[[str], None],
    ) -> None:
        self._config, self._run, self._peers, self._progress = config, run, peers, progress
        self._engine, self._on_failure = engine, on_failure
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._wake, self._done = threading.Event(), False
        self._testimony: Record = {}
        self._beat = 0
        self._busy_until = -math.inf
        self._heard: dict[int, tuple[int, float]] = {}  # each rank's latest beat, and when it changed by our clock

    def __enter__(self) -> "Watchdog":
        peers = self._peers
        peers.from_first("a clean slate", self._clear_old_records)
        if self._config.timeout_s:
            port = serve_probes(peers.job) if peers.world > 1 else 0
            self._addresses = [(host, port) for host, port in peers.gather("the probes", [peers.local_address, port])]
            self._lifeline = Lifeline(self._addresses[peers.rank - 1]) if peers.world > 1 else None
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            try:
                self._peers.gather("the end", None)
                self._stop(left="it finished")
                self._peers.gather("the end", None)
                return
            except ConnectionError as lost:
                error = lost
        expected = isinstance(error, InputError | Fault | KeyboardInterrupt)
        summary = (str(error) or "interrupted") if expected else f"{type(error).__name__}: {error}"[:2000]
        if expected or self._peers.world == 1 or not self._thread.is_alive():
            self._stop(left=summary)
            return self._on_failure(summary)
        # Stay and testify: if this rank left now, the others would take it for the cause.
        stack = "".join(traceback.format_exception(error))
        is_echo = isinstance(error, ConnectionError) or bool(_ECHO.search(summary))
        self._testimony |= {"error": summary.strip(), "error_is_echo": is_echo, "traceback": stack}
        self._wake.set()
        self._thread.join()

    def _watch(self) -> None:
        ticks, changed = -1, time.monotonic()
        while not self._done:
            record = self._publish()
            if record["ticks"] != ticks:
                ticks, changed = record["ticks"], time.monotonic()
            if "error" in self._testimony or (self._run / RANKS / ALARM).exists() or self._peer_died():
                self._investigate()
            if self._is_hang(time.monotonic() - changed):
                self._investigate()
            self._wake.wait(self._config.poll_s)

    def _peer_died(self) -> bool:
        if not (self._lifeline and self._lifeline.is_cut()):
            return False
        # Ranks that refuse an input, or give up, do so together, each in its own time.
        return not self._wake.wait(3 * self._config.poll_s if self._previous_rank_left() else 0) or not self._done

    def _previous_rank_left(self) -> bool:
        return "left" in read_records(self._run).get((self._peers.rank - 1) % self._peers.world, {})

    def _is_hang(self, idle_s: float) -> bool:
        """A compile, a load or a save may outlast the timeout, as long as every heart still beats."""
        timeout, now = self._config.timeout_s, time.monotonic()
        records = read_records(self._run) if idle_s > timeout / 2 else {}
        for rank, record in records.items():
            if self._heard.get(rank, (None,))[0] != record.get("beat"):
                self._heard[rank] = record.get("beat", 0), now
        if not records:
            self._heard = {}
        if idle_s <= timeout:
            return False
        if any(now - since > max(timeout / 2, 3 * self._config.poll_s) for _, since in self._heard.values()):
            return True
        if any(record.get("busy") for record in records.values()):
            self._busy_until = now
        return idle_s > busy_timeout_s(self._config) or now - self._busy_until > timeout

    def _investigate(self) -> None:
        peers = self._peers
        with contextlib.suppress(OSError):
            (self._run / RANKS / ALARM).touch()
        self._testimony |= {
            "stack": "".join(self._main_stack().format()),
            "flight_record": self._engine.flight_record(),
        }
        self._testimony["probes"] = probe_all(self._addresses) if peers.world > 1 else [ANSWERED]
        # The others see the alarm within a poll, and need as long as we did to probe.
        deadline = time.monotonic() + 2 * self._config.poll_s + PROBE_TIMEOUT_S + 1
        own = self._publish()
        while (
            time.monotonic() < deadline and sum("probes" in r for r in read_records(self._run).values()) < peers.world
        ):
            time.sleep(0.1)
        try:
            self._on_failure(publish_verdict(self._run, own))
        finally:
            leave_now(FAULT)

    def _publish(self) -> Record:
        peers, snapshot = self._peers, self._progress.snapshot()
        self._beat += 1
        files = (frame.filename for frame in self._main_stack())
        compiling = any(marker in name for name in files for marker in self._engine.compiler_files)
        who = {"rank": peers.rank, "world": peers.world, "host": peers.hosts[peers.rank], "pid": os.getpid()}
        record = who | {"beat": self._beat, **snapshot, "busy": compiling or snapshot["phase"] in _SLOW_PHASES}
        record |= self._testimony
        with contextlib.suppress(OSError):  # a full disk is the saver's to report
            write_record(self._run, record)
        return record

    def _stop(self, left: str) -> None:
        if self._thread.is_alive():
            self._done = True
            self._wake.set()
            self._thread.join()
            self._testimony["left"] = left
            self._publish()

    def _clear_old_records(self) -> None:
        (self._run / RANKS).mkdir(exist_ok=True)
        for pattern in ("rank_*.json", ALARM, CLAIM):
            for path in (self._run / RANKS).glob(pattern):
                path.unlink()
        if (self._run / REPORT).exists():
            set_aside(self._run / REPORT, f"earlier_{REPORT}")

    @staticmethod
    def _main_stack() -> traceback.StackSummary:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = traceback.StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False)
        stack.reverse()
        return stack

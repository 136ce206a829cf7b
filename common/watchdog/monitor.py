"""A thread on every rank that notices a stall or a loss, gathers evidence with the others, and ends the job.

It depends on nothing that it watches, and compares no clocks across hosts. Evidence travels both through the run
folder and over the network, so either may fail.
"""

import os
import shutil
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from common.causes import Cause, cause_of
from common.cluster.entry import leave_now
from common.cluster.limits import busy_timeout_s
from common.cluster.peers import Peers
from common.cluster.preflight import RANKS
from common.cluster.progress import Progress
from common.config.schema import WatchdogConfig
from common.errors import FAULT, Fault, InputError
from common.files import set_aside, writing
from common.process import in_background
from common.step.backend import Engine
from common.watchdog.hang_report import REPORT, publish_verdict
from common.watchdog.heartbeats import Heartbeats, Record, Records
from common.watchdog.probe import ANSWERED, PROBE_TIMEOUT_S, REFUSED, Address, Lifeline, probe_all, serve_probes
from common.watchdog.stacks import main_thread_files, thread_stacks
from common.watchdog.stall import StallClock
from common.watchdog.wires import ports_down, wire_evidence

_SLOW_PHASES = ("start", "load", "save")
_LAST_WORDS_S = 5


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
        busy_limit_s: float | None = None,
        follows_steps: bool = False,
    ) -> None:
        """`follows_steps` lets the timeout grow with the steps that are seen. It is for one that no user has set."""
        self._run = run
        self._peers = peers
        self._progress = progress
        self._engine = engine
        self._on_failure = on_failure
        self._timeout_s = config.timeout_s
        self._poll_s = min(config.poll_s, config.timeout_s / 4)
        self._clock = StallClock(self._timeout_s, self._poll_s, busy_limit_s or busy_timeout_s(config), follows_steps)
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._wake = threading.Event()
        self._alarmed = False
        self._done = False
        self._testimony: Record = {}
        self._record: Record = {"beat": 0}
        self._addresses: list[Address] = []  # of every rank's probe
        self._lifeline: Lifeline | None = None
        self.ended_on_purpose = False  # by bad input or by giving up, which another try would only repeat
        self._ports_down = ports_down()  # a node may have ports that were never plugged in

    def __enter__(self) -> "Watchdog":
        peers = self._peers
        self._token = peers.from_first("the heartbeats' folder", self._clear_old_records)
        self._files = Heartbeats(self._run / RANKS / self._token)
        self._earlier_patience_s = peers.patience_s
        peers.patience_s = None  # from here on, delays are ours to judge
        if self._timeout_s:
            self._publish()
            if peers.world > 1:
                ports = peers.gather("the probes", serve_probes(peers.job, self._token, self._hear_alarm))
                self._addresses = list(zip(peers.addresses, ports, strict=True))
                self._lifeline = Lifeline(self._addresses[peers.rank - 1])
            self._progress.is_watched = True
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            try:
                self._peers.gather("the end", None)
                self._peers.patience_s = self._earlier_patience_s
                self._stop(left="it finished")
                self._peers.gather("the end", None)  # nobody leaves while another still watches
                return
            except ConnectionError as lost:
                error = lost
        expected = isinstance(error, InputError | Fault | KeyboardInterrupt)
        is_echo = cause_of(error) is Cause.TRANSPORT
        summary = (str(error) or "interrupted") if expected else f"{type(error).__name__}: {error}"[:2000].strip()
        has_witnesses = self._peers.world > 1 and self._thread.is_alive()
        if not has_witnesses or (expected and not is_echo):
            self._stop(left=summary)
            self.ended_on_purpose = isinstance(error, InputError | Fault)
            return self._on_failure(summary)
        # Stay and testify: if this rank left now, the others would take it for the cause.
        stack = "".join(traceback.format_exception(error))
        self._testimony |= {"error": summary, "error_is_echo": is_echo, "traceback": stack}
        self._hear_alarm()
        self._thread.join()

    def _hear_alarm(self) -> Record:
        self._alarmed = True
        self._wake.set()
        return self._record

    def _watch(self) -> None:
        polled = time.monotonic()
        while not self._done:
            alarm_raised = self._publish()
            elapsed_s = time.monotonic() - polled
            polled = time.monotonic()
            hung = self._clock.is_hang(elapsed_s, self._record, self._files.read)
            if alarm_raised or self._alarmed or hung or self._neighbour_died():
                try:
                    self._investigate()
                except Exception:
                    traceback.print_exc()
                finally:
                    leave_now(FAULT)
            self._wake.wait(self._poll_s)

    def _neighbour_died(self) -> bool:
        if not (self._lifeline and self._lifeline.is_cut()):
            return False
        if "left" in self._files.read().get((self._peers.rank - 1) % self._peers.world, {}):
            self._wake.wait(_LAST_WORDS_S)  # ranks that refuse an input, or give up, do so each in its own time
        return not self._done

    def _investigate(self) -> None:
        self._files.raise_alarm()
        self._testimony |= {"stacks": thread_stacks(), "flight_record": _within_moments(self._engine.flight_record)}
        wires = wire_evidence()
        wires["ports_down"] = [port for port in wires["ports_down"] if port not in self._ports_down]
        outcomes = [answer.outcome for answer in probe_all(self._addresses, self._token)] or [ANSWERED]
        self._testimony |= {"wires": wires, "probes": outcomes}
        self._publish()
        summary = publish_verdict(self._run, self._files, self._peers.rank, self._collect_testimony(outcomes))
        if self._files.is_current:
            _within_moments(lambda: self._on_failure(summary))
        time.sleep(1)  # others may still be asking us, and a launcher kills every rank once one has left

    def _collect_testimony(self, outcomes: list[str]) -> Records:
        """The others hear the alarm within a poll, and need as long as we did to probe."""
        started = time.monotonic()
        told: Records = {}
        while True:
            self._publish()
            records = self._files.read() | told | {self._peers.rank: self._record}
            awaited = [rank for rank in range(self._peers.world) if "probes" not in records.get(rank, {})]
            all_dead = all(outcomes[rank] == REFUSED for rank in awaited)
            if not awaited or time.monotonic() - started > 2 * self._poll_s + (0 if all_dead else 2 * PROBE_TIMEOUT_S):
                return records
            time.sleep(0.2)
            reachable = [rank for rank in awaited if outcomes[rank] == ANSWERED]
            answers = probe_all([self._addresses[rank] for rank in reachable], self._token)
            told |= {rank: answer.record for rank, answer in zip(reachable, answers, strict=True) if answer.record}

    def _publish(self) -> bool:
        """Returns whether any rank has raised the alarm."""
        peers = self._peers
        snapshot = self._progress.snapshot()
        files = main_thread_files() if self._clock.idle_s or self._testimony else []
        compiling = any(marker in name for name in files for marker in self._engine.compiler_files)
        self._record = {
            "rank": peers.rank,
            "world": peers.world,
            "host": peers.host,
            "pid": os.getpid(),
            "beat": self._record["beat"] + 1,
            **snapshot,
            "idle_s": round(self._clock.idle_s, 1),
            "compiling": compiling,
            "busy": compiling or snapshot["phase"] in _SLOW_PHASES,
            "folder_hangs": self._files.blocked_s > self._timeout_s / 2,
            **self._testimony,
        }
        return self._files.beat(self._record)

    def _stop(self, left: str) -> None:
        if self._thread.is_alive():
            self._done = True
            self._wake.set()
            self._thread.join()
            self._testimony["left"] = left
            self._publish()

    def _clear_old_records(self) -> str:
        """Returns this start's token, which also names its folder."""
        token = f"start_{uuid.uuid4().hex}"
        with writing(f"in {self._run}"):
            for folder in (self._run / RANKS).glob("start_*"):
                shutil.rmtree(folder, ignore_errors=True)
            if self._timeout_s:
                (self._run / RANKS / token).mkdir(parents=True)
            if (self._run / REPORT).exists():
                set_aside(self._run / REPORT, f"earlier_{REPORT}")
        return token


def _within_moments(work: Callable[[], object]) -> object:
    """For work that may block on the very thing that has hung."""
    try:
        return in_background(work, "last words").result(_LAST_WORDS_S)
    except TimeoutError:
        return None

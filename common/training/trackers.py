"""Copies of the log for TensorBoard and W&B. Each has a thread, so its failures and delays never reach a step."""

import contextlib
import importlib
import queue
import shlex
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from common.config.schema import Config
from common.runs.run_folder import recorded_settings

CLOSE_WITHIN_S = 20  # inside the 30 s that torchrun allows after SIGTERM
UPLOAD_WITHIN_S = 15
_REACH_TIMEOUT_S = 5
_MOST_WAITING = 100_000

Warn = Callable[[str], None]


class Tracker(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...

    def rewind(self, step: int) -> None:
        """The run starts, or goes on, at `step`: what was written from there on is void."""

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads a folder's files in name order, as one run.
        self._event, self._file = Event, RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._add(file_version="brain.Event:2")

    def write(self, step: int, values: dict[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def rewind(self, step: int) -> None:
        self._add(step=step, session_log={"status": "START"})

    def close(self, failed: bool) -> None:
        self._file.close()

    def _add(self, **fields: Any) -> None:
        self._file.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()


class WeightsAndBiases:
    def __init__(self, folder: Path, run_id: str, project: str | None, config: dict[str, Any], warn: Warn) -> None:
        import wandb

        # It must not take over the console, which is the trainer's.
        settings = wandb.setup(wandb.Settings(silent=True, console="off")).settings
        project = project or settings.project or "twinring"
        name = settings.run_name or folder.resolve().name
        patience = wandb.Settings(finish_timeout=UPLOAD_WITHIN_S, finish_timeout_raises=True)
        start = partial(
            wandb.init,
            id=run_id,
            name=name,
            project=project,
            dir=folder,
            config=config,
            resume="allow",
            settings=patience,
        )
        self._warn = warn
        try:
            if settings.mode == "online":
                _require_reach(settings.base_url)
                if not wandb.login(prompt=False):
                    raise PermissionError("no API key; set WANDB_API_KEY, or run wandb login")
            self._run = start()
        except (OSError, wandb.Error) as error:
            self._run = start(mode="offline")
            starts = f"{shlex.quote(str(folder))}/wandb/offline-run-*"
            warn(f"W&B is offline ({error}); upload later with: wandb sync {starts}")
        # W&B's own step cannot go back, and it would drop the steps that a resume repeats.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def rewind(self, step: int) -> None:
        """Its history only grows."""

    def close(self, failed: bool) -> None:
        remedy = f"wandb sync --include-online {shlex.quote(str(Path(self._run.dir).parent))}"
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            self._warn(f"W&B did not take everything in {UPLOAD_WITHIN_S} s; upload the rest with: {remedy}")


def _require_reach(url: str) -> None:
    """One short request: the client's own retries take minutes on a node with no network."""
    try:
        with contextlib.suppress(urllib.error.HTTPError):  # any answer will do
            urllib.request.urlopen(url, timeout=_REACH_TIMEOUT_S).close()
    except OSError:
        raise ConnectionError(f"{url} is out of reach") from None


class Trackers:
    """Those that the config asks for, as one. Use it as a context, which closes them."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._queues: dict[str, queue.SimpleQueue[tuple[Any, ...]]] = {}
        self._threads: list[threading.Thread] = []

    def start(self, config: Config, folder: Path, run_id: str, facts: dict[str, Any]) -> None:
        if config.log.tensorboard and self._can_import("tensorboard.summary.writer.record_writer"):
            self.add("tensorboard", partial(TensorBoard, folder / "tensorboard"))
        if config.log.wandb and self._can_import("wandb"):
            described = recorded_settings(config) | facts
            self.add(
                "wandb", partial(WeightsAndBiases, folder, run_id, config.log.wandb_project, described, self._warn)
            )

    def add(self, name: str, open_tracker: Callable[[], Tracker]) -> None:
        self._queues[name] = queue.SimpleQueue()
        serve = partial(self._serve, name, open_tracker, self._queues[name])
        self._threads.append(threading.Thread(target=serve, name=name, daemon=True))
        self._threads[-1].start()

    def write(self, step: int, group: str, row: Mapping[str, Any]) -> None:
        values = {f"{group}/{name}": float(x) for name, x in row.items() if name != "step" and x not in (None, "")}
        self._send("write", step, values)

    def rewind(self, step: int) -> None:
        self._send("rewind", step)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._send("close", kind is not None)
        deadline = time.monotonic() + CLOSE_WITHIN_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._drop(thread.name, f"it did not finish within {CLOSE_WITHIN_S} s")

    def _can_import(self, module: str) -> bool:
        """On this thread: two threads that import at once can hand each other half a module."""
        extra = module.partition(".")[0]
        try:
            importlib.import_module(module)
        except Exception as error:
            self._warn(f"log.{extra} is off ({error}); in Twinring's checkout run: pip install '.[{extra}]'")
            return False
        return True

    def _send(self, *call: Any) -> None:
        for name, calls in self._queues.copy().items():
            calls.put(call)
            if calls.qsize() > _MOST_WAITING:
                self._drop(name, "it has fallen too far behind")

    def _serve(self, name: str, open_tracker: Callable[[], Tracker], calls: queue.SimpleQueue) -> None:
        try:
            tracker, method = open_tracker(), None
            while method != "close":
                method, *arguments = calls.get()
                getattr(tracker, method)(*arguments)
        except Exception as error:
            self._drop(name, f"{type(error).__name__}: {error}")

    def _drop(self, name: str, reason: str) -> None:
        if self._queues.pop(name, None):
            self._warn(f"log.{name} is given up until the next start ({reason}); the CSV files lack nothing")

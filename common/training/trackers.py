"""Copies of the log for TensorBoard and W&B. Both libraries write in the background; one that fails is given up."""

import importlib
import shlex
import textwrap
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from common.config.schema import Config
from common.errors import printable
from common.process import in_background
from common.runs.run_folder import recorded_settings
from common.runs.samples import Sample

OPEN_WITHIN_S = 30
WRITE_WITHIN_S = 5
CLOSE_WITHIN_S = 20  # inside the 30 s that torchrun allows after SIGTERM
UPLOAD_WITHIN_S = 15
_REACH_TIMEOUT_S = 5

T = TypeVar("T")
Warn = Callable[[str], None]


class Tracker(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...

    def write_samples(self, step: int, samples: Sequence[Sample]) -> None: ...

    def rewind(self, step: int) -> None:
        """The run starts, or goes on, at `step`: what was written from there on is void."""

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = Event  # the plainer `Writer` cannot rewind
        self._writer = EventFileWriter(str(folder), max_queue_size=0, flush_secs=2)  # a bounded queue would block

    def write(self, step: int, values: dict[str, float]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=summary))

    def write_samples(self, step: int, samples: Sequence[Sample]) -> None:
        """It reads a text as Markdown, in which only an indented block stays as it is."""
        values = []
        for number, sample in enumerate(samples, start=1):
            blocks = (textwrap.indent(printable(text), "    ") for text in (sample.prompt, sample.answer))
            page = "**prompt**\n\n{}\n\n**answer**\n\n{}".format(*blocks)
            text = {"dtype": "DT_STRING", "string_val": [page.encode()]}
            values.append(
                {"tag": f"samples/{number}", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
            )
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary={"value": values}))

    def rewind(self, step: int) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, session_log={"status": "START"}))

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, run_id: str, project: str | None, config: dict[str, Any], warn: Warn) -> None:
        import wandb

        # It must not take over the console, which is the trainer's.
        settings = wandb.setup(wandb.Settings(silent=True, console="off")).settings
        project = project or settings.project or "twinring"
        name = settings.run_name or folder.resolve().name
        limits = wandb.Settings(finish_timeout=UPLOAD_WITHIN_S, finish_timeout_raises=True)
        start = partial(wandb.init, id=run_id, name=name, project=project, dir=folder, config=config, settings=limits)
        self._warn = warn
        try:
            if settings.mode == "online":
                _require_reach(settings.base_url)
                if not wandb.login(prompt=False):
                    raise PermissionError("no API key; set WANDB_API_KEY, or run wandb login")
            self._run = start(resume="allow")
        except (OSError, wandb.Error) as error:
            self._run = start(resume="allow", mode="offline")
            starts = f"{shlex.quote(str(folder))}/wandb/offline-run-*"
            warn(f"W&B is offline ({error}); upload later with: wandb sync {starts}")
        # W&B's own step cannot go back, and it would drop the steps that a resume repeats.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: dict[str, float]) -> None:
        _within(WRITE_WITHIN_S, partial(self._run.log, {"step": step, **values}))  # it blocks if its service has frozen

    def write_samples(self, step: int, samples: Sequence[Sample]) -> None:
        import wandb

        table = wandb.Table(["step", *Sample._fields], [[step, *sample] for sample in samples])
        _within(UPLOAD_WITHIN_S, partial(self._run.log, {"step": step, "samples": table}))

    def rewind(self, step: int) -> None:
        """Its history only grows."""

    def close(self, failed: bool) -> None:
        remedy = f"wandb sync --include-online {shlex.quote(str(Path(self._run.dir).parent))}"
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            self._warn(f"W&B did not take everything in {UPLOAD_WITHIN_S} s; upload the rest with: {remedy}")


def _require_reach(url: str) -> None:
    """The client retries for minutes on a node with no network, and then cannot open the same run offline."""
    try:
        with suppress(urllib.error.HTTPError):  # any answer will do
            urllib.request.urlopen(url, timeout=_REACH_TIMEOUT_S).close()
    except OSError:
        raise ConnectionError(f"{url} is out of reach") from None


class Trackers:
    """Those that the config asks for, as one. Use it as a context, which closes them."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._open: dict[str, Tracker] = {}

    def start(self, config: Config, folder: Path, run_id: str, facts: dict[str, Any]) -> None:
        if config.log.tensorboard:
            with self._or_give_up("tensorboard"):
                self._open["tensorboard"] = TensorBoard(folder / "tensorboard")
        if config.log.wandb:
            described = recorded_settings(config) | facts
            connect = partial(WeightsAndBiases, folder, run_id, config.log.wandb_project, described, self._warn)
            with self._or_give_up("wandb"):
                importlib.import_module("wandb")  # on this thread, and outside the time limit
                self._open["wandb"] = _within(OPEN_WITHIN_S, connect)

    def write(self, step: int, group: str, row: Mapping[str, Any]) -> None:
        values = {f"{group}/{name}": float(x) for name, x in row.items() if name != "step" and x not in (None, "")}
        self._on_each(lambda tracker: tracker.write(step, values))

    def write_samples(self, step: int, samples: Sequence[Sample]) -> None:
        self._on_each(lambda tracker: tracker.write_samples(step, samples))

    def rewind(self, step: int) -> None:
        self._on_each(lambda tracker: tracker.rewind(step))

    def __bool__(self) -> bool:
        return bool(self._open)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        deadline = time.monotonic() + CLOSE_WITHIN_S
        self._on_each(lambda tracker: _within(deadline - time.monotonic(), partial(tracker.close, kind is not None)))

    def _on_each(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            with self._or_give_up(name):
                call(tracker)

    @contextmanager
    def _or_give_up(self, name: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            self._warn(f"log.{name} is off ({error}); in Twinring's checkout run: pip install '.[{name}]'")
        except Exception as error:
            self._open.pop(name, None)
            reason = f"{type(error).__name__}: {error}"
            self._warn(f"log.{name} is given up until the next start ({reason}); the CSV files lack nothing")


def _within(seconds: float, work: Callable[[], T]) -> T:
    future = in_background(work, "tracker")
    if futures.wait([future], seconds).not_done:
        raise TimeoutError(f"it did not finish within {seconds:.0f} s")
    return future.result()

"""Sends a run's rows and events to the console, the run folder and the trackers."""

import statistics
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from common.caller import tell_caller
from common.runs.data_order import DataOrder
from common.runs.run_folder import RunFolder
from common.runs.samples import Sample, drop_samples, read_samples, sample_files, write_samples
from common.runs.tables import EVAL, LAYERS, METRICS, POSITIONS, TABLES, TASKS, Table, read_rows
from common.step.backend import StepResult
from common.training.console import Console
from common.training.trackers import Trackers
from common.wording import count_of

Row = dict[str, Any]


class Log:
    """Every rank has one, but only rank 0's has a `folder` and trackers. The others write nothing."""

    def __init__(self, console: Console, folder: RunFolder | None, trackers: Trackers) -> None:
        self.console, self._folder, self._trackers = console, folder, trackers
        self._recent_s: deque[float] = deque(maxlen=20)
        self._status_lock = threading.Lock()  # a save reports from its own thread
        self._tables = {name: Table(folder.path / name, self.warn) for name in TABLES} if folder else {}
        self._step = 0
        self.failure: str | None = None  # the first write that failed; the run then saves and ends

    @property
    def typical_step_s(self) -> float:
        return statistics.median_low(self._recent_s.copy() or [0.0])  # a save asks from its own thread

    def step(self, row: Row) -> None:
        self._step = row["step"]
        self._recent_s.append(row["step_s"])
        self._append(METRICS, [row])
        self._trackers.write(self._step, "train", row)
        tell_caller("row", {name: value for name, value in row.items() if value is not None})

    def layers(self, step: int, result: StepResult) -> None:
        columns = {
            "weight_norm": result.weight_norms,
            "grad_norm": result.grad_norms,
            "update_norm": result.update_norms,
        }
        for name in result.weight_norms:
            values = {column: by_name[name] for column, by_name in columns.items()}
            self._append(LAYERS, [{"step": step, "name": name, **values}])
        for column, by_name in columns.items():
            self._trackers.write(step, column, by_name)

    def validation(self, row: Row, spans: list[Row]) -> None:
        step = row["step"]
        self._append(EVAL, [row], replacing=step)
        self._append(POSITIONS, spans, replacing=step)
        self._track_validation(step, row, spans)
        summary = f"loss {row['val_loss']:.4f}, perplexity {row['val_ppl']:.2f}"
        if "val_reward_margin" in row:
            summary += f", margin {row['val_reward_margin']:.4f}, accuracy {row['val_reward_accuracy']:.1%}"
        self.console.say(f"validation after {count_of(step, 'step')}: {summary}")

    def tasks(self, step: int, rows: list[Row]) -> None:
        self._append(TASKS, [{"step": step, **row} for row in rows], replacing=step)
        scores = {f"{row['task']}@{row['length']}": row["score"] for row in rows}
        self._trackers.write(step, "tasks", scores)
        self.console.say(
            f"tasks after {count_of(step, 'step')}: " + ", ".join(f"{name} {x:.0%}" for name, x in scores.items())
        )

    def samples(self, step: int, samples: list[Sample]) -> None:
        self._trackers.write_samples(step, samples)
        if self._folder:
            with self.writing():
                self.console.say(
                    f"samples after {count_of(step, 'step')}: {write_samples(self._folder.path, step, samples)}"
                )

    def event(self, kind: str, step: int, text: str) -> None:
        self.console.say(text)
        self._record(kind, step, text)

    def warn(self, text: str, step: int | None = None, kind: str = "warning") -> None:
        self.console.warn(text)
        self._record(kind, self._step if step is None else step, text)

    def data_order(self, order: DataOrder) -> None:
        if self._folder:
            with self.writing():
                order.append_to(self._folder.path)

    def status(self, **changes: Any) -> None:
        if self._folder:
            with self._status_lock, self.writing():
                self._folder.update_status(**changes)

    def rewind(self, step: int, keep_as: str | None = None) -> None:
        """Forget what happened after `step` updates. With `keep_as`, those rows go to files whose names begin so."""
        self._step = step
        with self.writing():
            for name, table in self._tables.items():
                first = step if name in (METRICS, LAYERS) else step + 1  # the others count finished updates
                if keep_as:
                    table.copy_from(first, f"{keep_as}_{name}")
                table.drop_from(first)
            if self._folder:
                drop_samples(self._folder.path, step + 1, keep_as)
        if self._folder and self._trackers:
            self._trackers.rewind(step)
            # A tracker forgets all of `step`, but the validation made after that many updates still stands.
            for row in read_rows(self._folder.path / EVAL)[-1:]:
                if int(row["step"]) == step:
                    spans = [span for span in read_rows(self._folder.path / POSITIONS) if span["step"] == row["step"]]
                    self._track_validation(step, row, spans)
            if path := sample_files(self._folder.path).get(step):
                self._trackers.write_samples(step, read_samples(path))

    def _append(self, name: str, rows: list[Row], replacing: int | None = None) -> None:
        if table := self._tables.get(name):
            with self.writing():
                if replacing is not None:
                    table.drop_from(replacing)
                for row in rows:
                    table.append(row)

    def _record(self, kind: str, step: int, text: str) -> None:
        if self._folder:
            with self.writing():
                self._folder.record(kind, step, text)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert self._folder is not None
            self.failure = self.failure or self._folder.explain(error)

    def _track_validation(self, step: int, row: Row, spans: list[Row]) -> None:
        self._trackers.write(step, "eval", row)
        if spans:
            digits = len(str(spans[-1]["last"]))  # so that the charts sort by position
            losses = {f"{int(span['first']):0{digits}}-{int(span['last']):0{digits}}": span["loss"] for span in spans}
            self._trackers.write(step, "loss_by_position", losses)

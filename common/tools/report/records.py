"""What a run folder says, read without its lock, so that the run may be in progress."""

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np

from common.config.keys import KEYS, Settings, show
from common.config.sources import read_config
from common.errors import InputError
from common.files import natural_key
from common.runs.run_folder import CONFIG, STATUS, current_status, read_events
from common.runs.samples import Sample, read_samples, sample_files
from common.runs.tables import EVAL, METRICS, POSITIONS, TASKS, first_row, read_results, stream_rows
from common.tools.report.names import differing_keys, names_by_settings, value_order

_LEVELS = 2  # of folders that are searched for runs: enough for runs/, a sweep in it, and its runs


class Columns(dict[str, np.ndarray]):
    """A CSV file as numbers. An empty cell is NaN, and so is a column that the file lacks."""

    @classmethod
    def read(cls, path: Path, **parsers: Callable[[str], float]) -> "Columns":
        """The file must have `step`, and each column that is given a parser of its own."""
        needed = ["step", *parsers]
        names = [name.strip() for name in first_row(path)] or needed
        if missing := [name for name in needed if name not in names]:
            raise InputError(
                f"{path} has no column named {missing[0]}; restore it as the trainer wrote it, with commas"
            )
        parser_of_cell = cycle(parsers.get(name, _number) for name in names)
        cells = chain.from_iterable(stream_rows(path))  # a million rows would take gigabytes as Python objects
        try:
            numbers = np.fromiter(map(operator.call, parser_of_cell, cells), float)
        except ValueError as error:
            raise InputError(f"{path} has a cell that is no number ({str(error)[:200]}); correct or empty it") from None
        return cls(zip(names, numbers.reshape(-1, len(names)).T, strict=True))

    def __missing__(self, name: str) -> np.ndarray:
        return np.full(len(self["step"]), math.nan)

    def finite(self, name: str) -> np.ndarray:
        return self[name][np.isfinite(self[name])]

    def median(self, name: str) -> float:
        return float(np.median(values)) if len(values := self.finite(name)) else math.nan


def _number(cell: str) -> float:
    return float(cell.strip() or "nan")


@dataclass(frozen=True)
class Record:
    name: str  # of its folder
    settings: Settings
    status: dict[str, Any]
    events: list[dict[str, Any]]
    metrics: Columns
    validation: Columns
    positions: Columns
    folder: Path = Path()
    differences: str = ""  # the settings that set it apart from the runs that were read with it

    @property
    def label(self) -> str:
        return self.differences or self.name

    def setting(self, key: str) -> str:
        """Empty if unknown. A config file leaves out what is auto, and an evaluation's also what only training uses."""
        if key in self.settings:
            return show(self.settings[key])
        return "auto" if KEYS[key].optional and self.settings and self.status.get("state") != "evaluated" else ""

    @property
    def preference(self) -> str:
        """DPO or IPO, if the run's losses are those of pairs. Empty if they are cross-entropies."""
        has_pairs = "reward_margin" in self.metrics or "val_reward_margin" in self.validation
        return (self.setting("preference.kind") or KEYS["preference.kind"].default).upper() if has_pairs else ""

    @property
    def last_val_loss(self) -> float:
        losses = self.validation["val_loss"]
        return float(losses[-1]) if len(losses) else math.nan

    def last_spans(self) -> list[dict[str, float]]:
        """The loss by position at the newest validation."""
        steps = self.positions["step"]
        newest = np.flatnonzero(steps == steps[-1]) if len(steps) else ()
        return [{name: self.positions[name][index] for name in ("first", "last", "loss")} for index in newest]

    def samples(self, most: int) -> list[tuple[int, list[Sample]]]:
        """Of that many validations by step, spread evenly from the last to the first."""
        files = list(sample_files(self.folder).items())
        places = np.linspace(len(files) - 1, 0, min(most, len(files))).round().astype(int)
        return [(step, read_samples(path)) for step, path in (files[place] for place in places)]

    def last_scores(self) -> list[dict[str, Any]]:
        """The task, length and score of each row of tasks.csv; in a run, at its newest validation."""
        path = self.folder / TASKS
        rows = read_results(path)
        try:
            return [
                {"task": row["task"], "length": int(row["length"]), "score": float(row["score"])}
                for row in rows
                if row.get("step") == rows[-1].get("step")
            ]
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} lacks a task, length or score; restore it as it was written, with commas"
            ) from None


def read_records(folders: Sequence[Path]) -> list[Record]:
    """Each is named by as much of its path as tells it from the others. A folder of runs stands for all of them."""
    groups = [[path.resolve() for path in _runs_meant_by(folder)] for folder in folders]
    paths = list(dict.fromkeys(chain.from_iterable(groups)))
    shared = os.path.commonpath([path.parent for path in paths])
    read = {path: _read_record(path, str(path.relative_to(shared))) for path in paths}
    ordered = {record.name: record for group in groups for record in _by_settings([read[path] for path in group])}
    return _with_differences(list(ordered.values()))


def _runs_meant_by(folder: Path) -> list[Path]:
    if runs := _runs_in(folder, _LEVELS):
        return runs
    if not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} has no {METRICS} or {CONFIG}, and holds no run; "
            "give a run folder, a folder of runs, or the output of evaluate"
        )
    return [folder]


def _runs_in(folder: Path, levels: int) -> list[Path]:
    if not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():  # such as lost+found
        return []
    has_started = (folder / CONFIG).is_file() and (folder / STATUS).is_file()
    if has_started or (folder / METRICS).is_file() or (folder / EVAL).is_file():
        return [folder]
    inside = [path for path in folder.iterdir() if not path.name.startswith(".")] if levels else []
    return [run for path in sorted(inside, key=natural_key) for run in _runs_in(path, levels - 1)]


def _by_settings(records: list[Record]) -> list[Record]:
    known = {record.name: _known_settings(record) for record in records}
    keys = differing_keys(list(known.values()))
    return sorted(records, key=lambda record: [value_order(known[record.name].get(key, "")) for key in keys])


def _with_differences(records: list[Record]) -> list[Record]:
    """Runs that no setting tells apart also carry their folder's name."""
    names = names_by_settings([_known_settings(record) for record in records])
    uses = Counter(names)
    return [
        replace(record, differences=f"{name} ({record.name})" if name and uses[name] > 1 else name)
        for record, name in zip(records, names, strict=True)
    ]


def _known_settings(record: Record) -> dict[str, str]:
    shown = {key: record.setting(key) for key in KEYS} | {"backend": str(record.status.get("backend") or "")}
    if not (record.preference or record.settings.get("data.pairs")):  # or a run on text would be named as DPO
        shown = {key: value for key, value in shown.items() if not key.startswith("preference.")}
    return {key: value for key, value in shown.items() if value}


def _read_record(folder: Path, name: str) -> Record:
    return Record(
        name,
        read_config(str(folder / CONFIG)) if (folder / CONFIG).is_file() else {},
        current_status(folder),
        [event for event in read_events(folder) if isinstance(event, dict) and isinstance(event.get("step"), int)],
        Columns.read(folder / METRICS),
        Columns.read(folder / EVAL),
        Columns.read(folder / POSITIONS),
        folder,
    )

"""What a run folder says, read without its lock, so that the run may be in progress."""

import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from common.config.keys import Settings
from common.config.sources import read_config
from common.errors import InputError
from common.runs.run_folder import CONFIG, current_status, read_events
from common.runs.tables import EVAL, METRICS, POSITIONS, first_row, stream_rows

_CELLS_AT_ONCE = 2**13


class Columns(dict[str, np.ndarray]):
    """A CSV file as numbers. An empty cell is NaN, and so is a column that the file lacks."""

    @classmethod
    def read(cls, path: Path) -> "Columns":
        names = [name.strip() for name in first_row(path)] or ["step"]
        if "step" not in names:
            raise InputError(f"{path} has no column named step; restore it as the trainer wrote it, with commas")
        numbers = array("d")  # a million rows would take gigabytes as Python objects
        cells = chain.from_iterable(stream_rows(path))
        try:
            while block := list(islice(cells, _CELLS_AT_ONCE)):
                numbers.frombytes(_as_numbers(block).tobytes())
        except ValueError as error:
            raise InputError(f"{path} has a cell that is no number ({str(error)[:200]}); correct or empty it") from None
        return cls(zip(names, np.frombuffer(numbers).reshape(-1, len(names)).T, strict=True))

    def __missing__(self, name: str) -> np.ndarray:
        return np.full(len(self["step"]), math.nan)

    def finite(self, name: str) -> np.ndarray:
        return self[name][np.isfinite(self[name])]

    def median(self, name: str) -> float:
        return float(np.median(values)) if len(values := self.finite(name)) else math.nan


def _as_numbers(cells: list[str]) -> np.ndarray:
    """Arrow parses floats several times as fast as Python."""
    import pyarrow as pa
    import pyarrow.compute as pc

    texts = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
    return pc.if_else(pc.equal(texts, ""), "nan", texts).cast(pa.float64()).to_numpy()


@dataclass(frozen=True)
class Record:
    name: str
    settings: Settings
    status: dict[str, Any]
    events: list[dict[str, Any]]
    metrics: Columns
    validation: Columns
    positions: Columns

    @property
    def last_val_loss(self) -> float:
        losses = self.validation["val_loss"]
        return float(losses[-1]) if len(losses) else math.nan

    def last_spans(self) -> list[dict[str, float]]:
        """The loss by position at the newest validation."""
        steps = self.positions["step"]
        newest = np.flatnonzero(steps == steps[-1]) if len(steps) else ()
        return [{name: self.positions[name][index] for name in ("first", "last", "loss")} for index in newest]


def read_records(folders: Sequence[Path]) -> list[Record]:
    """Each is named by as much of its path as tells it from the others."""
    for folder in folders:
        if not any((folder / name).is_file() for name in (METRICS, EVAL, CONFIG)):
            inside = sorted(path.parent for path in folder.glob(f"*/{CONFIG}"))
            remedy = f"try {inside[-1]}" if inside else "give a run folder, or the output of evaluate"
            raise InputError(f"{folder} has no {METRICS} or {CONFIG}; {remedy}")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    shared = os.path.commonpath([path.parent for path in paths])
    return [_read_record(path, str(path.relative_to(shared))) for path in paths]


def _read_record(folder: Path, name: str) -> Record:
    return Record(
        name,
        read_config(str(folder / CONFIG)) if (folder / CONFIG).is_file() else {},
        current_status(folder),
        [event for event in read_events(folder) if isinstance(event, dict) and isinstance(event.get("step"), int)],
        *(Columns.read(folder / table) for table in (METRICS, EVAL, POSITIONS)),
    )

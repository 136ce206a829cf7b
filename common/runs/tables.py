"""A run's CSV files: each step once, at full precision, flushed as it is written."""

import codecs
import csv
import io
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.files import encoding_of, read_text, unused_name, write_atomically
from common.wording import count_of

METRICS = "metrics.csv"
EVAL = "eval.csv"
POSITIONS = "loss_by_position.csv"
LAYERS = "layers.csv"
TASKS = "tasks.csv"
TABLES = (METRICS, EVAL, POSITIONS, LAYERS, TASKS)
_TAIL_BYTES = 2**16
_MAX_RESULTS_MB = 64
_STEP = re.compile(rb"\d{1,18}(?=,)")


def read_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows; a last line that a kill or a writer has left unfinished is not one."""
    names = first_row(path)
    return [dict(zip(names, cells, strict=True)) for cells in stream_rows(path)]


def read_results(path: Path) -> list[dict[str, str]]:
    """The whole rows of a small table that need have no steps, as those of `evaluate` do not."""
    if not path.is_file():
        return []
    text = read_text(path, _MAX_RESULTS_MB)
    return list(csv.DictReader(text[: text.rfind("\n")].splitlines()))  # the last line may be half written


def stream_rows(path: Path) -> Iterator[list[str]]:
    """The rows that have a step, each with a cell for every column."""
    if path.exists():
        with _open(path) as file:
            yield from _with_steps(next(_cells(file), []), file)


def last_row(path: Path) -> dict[str, str] | None:
    """Reads only the end of the file."""
    if not path.exists():
        return None
    names = first_row(path)
    with _open(path, max(0, path.stat().st_size - _TAIL_BYTES * max(1, len(names) // 256))) as file:
        file.readline()  # the header, or the cut end of a row
        rows = list(_with_steps(names, file))
    return dict(zip(names, rows[-1], strict=True)) if rows else None


def first_row(path: Path) -> list[str]:
    if not path.exists():
        return []
    with _open(path) as file:
        return next(_cells([file.readline().rstrip("\n") + "\n"]), [])


class Table:
    """People open these files and save them, even during a run. Whatever cannot be read then is kept in a copy."""

    def __init__(self, path: Path, warn: Callable[[str], None] = lambda _: None) -> None:
        self._path, self._warn = path, warn
        self._columns: list[str] = []
        self._stamp: tuple[int, ...] | None = None  # of the file as this object last left it

    def append(self, row: dict[str, Any]) -> None:
        self._take_over()
        if added := [name for name in row if name not in self._columns]:
            self._columns = self._columns + added
            self._rewrite(read_rows(self._path))
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._format([row]))
        self._stamp = self._stamp_now()

    def copy_from(self, step: int, name: str) -> None:
        """Writes the rows from that step on, if there are any, to a new file beside this one."""
        self._take_over()
        rows = [dict(zip(self._columns, row, strict=True)) for row in stream_rows(self._path) if int(row[0]) >= step]
        if rows:
            write_atomically(unused_name(self._path, name), self._format(rows, header=True))

    def drop_from(self, step: int) -> None:
        """Rows are in order, so this reads only the end of the file, however long the run has been."""
        self._take_over()
        if not self._path.exists():
            return
        with self._path.open("r+b") as file:
            end, span = file.seek(0, io.SEEK_END), _TAIL_BYTES
            while True:
                start = file.seek(max(0, end - span))
                *lines, _ = file.read().split(b"\n")
                keep = end
                # The first line is the header, or the cut end of a row.
                while len(lines) > 1 and int(lines[-1].partition(b",")[0]) >= step:
                    keep -= len(lines.pop()) + 1
                if len(lines) > 1 or start == 0:
                    file.truncate(keep)
                    break
                span *= 4
        self._stamp = self._stamp_now()

    def _take_over(self) -> None:
        """Afterwards the file is plain UTF-8, with a step at the start of each line, in order."""
        if self._stamp is not None and self._stamp == self._stamp_now():
            return
        self._columns = first_row(self._path)
        if not self._path.exists() or _finish_if_tidy(self._path):
            return
        copy = Path(shutil.copyfile(self._path, unused_name(self._path, f"as_found_{self._path.name}")))
        with _open(copy) as file:
            lines = [*(line.rstrip("\n") + "\n" for line in file)][1:]
        rows = [dict(zip(self._columns, cells, strict=True)) for cells in _with_steps(self._columns, lines)]
        self._columns = list(dict.fromkeys(["step", *self._columns])) if rows else []
        self._rewrite(sorted(rows, key=lambda row: int(row["step"])))
        self._warn(
            f"{self._path} is not as the trainer wrote it, with commas and in order; {len(rows):,} of its "
            f"{count_of(len(lines), 'row', ',')} could be read and stay in it, "
            f"and the whole file is kept as {copy.name}"
        )

    def _stamp_now(self) -> tuple[int, ...]:
        if not self._path.exists():
            return ()
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self._path, self._format(rows, header=True) if self._columns else "")

    def _format(self, rows: list[dict[str, Any]], header: bool = False) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()


def _finish_if_tidy(path: Path) -> bool:
    """Whether the file is as `Table` needs it. A last line with no end gets one if it is whole, and goes if not."""
    with path.open("r+b") as file:
        header = file.readline().removeprefix(codecs.BOM_UTF8)
        if not header:
            return True
        if not (header.startswith(b"step,") and header.endswith(b"\n")):
            return False
        commas, last = header.count(b","), 0
        for line in file:
            step = _STEP.match(line)
            is_whole = line.count(b",") == commas
            if not line.endswith(b"\n") and not is_whole and re.fullmatch(rb"[\d\0][^;\t]*", line):  # a kill cut it
                file.truncate(file.tell() - len(line))
                break
            if not step or int(step[0]) < last or line.count(b",") > commas:
                return False
            last = int(step[0])
            if not line.endswith(b"\n"):
                file.write(b"\n")
    return True


def _open(path: Path, start: int = 0) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    encoding = encoding_of(file.read(4))
    file.seek(start if encoding == "utf-8-sig" else 0)
    return io.TextIOWrapper(file, encoding, "replace")


def _cells(lines: Iterable[str]) -> Iterator[list[str]]:
    """Each finished line by itself, so that a stray quote cannot swallow the rest."""
    for line in lines:
        if line.endswith("\n"):
            text = line[:-1].replace("\0", "")
            is_quoted = '"' in text and len(text) < csv.field_size_limit()
            yield next(csv.reader([text])) if is_quoted else text.split(",") if text else []


def _with_steps(names: list[str], lines: Iterable[str]) -> Iterator[list[str]]:
    if "step" not in names:
        return
    place, width = names.index("step"), len(names)
    for cells in _cells(lines):
        cells += [""] * (width - len(cells))
        if len(cells) == width and cells[place].isdecimal():
            yield cells

"""A run's CSV files: each step once, at full precision, flushed as it is written."""

import csv
import io
from pathlib import Path
from typing import Any

from common.files import read_text, write_atomically

METRICS, EVAL, POSITIONS = TABLES = "metrics.csv", "eval.csv", "loss_by_position.csv"
_MAX_MB = 2048


def read_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows; a last line that a kill or a writer has left unfinished is not one."""
    if not path.exists():
        return []
    rows = csv.DictReader(read_text(path, _MAX_MB).replace("\0", "").split("\n")[:-1], restval="")
    return [row for row in rows if row.get("step", "").isdecimal() and None not in row]


def first_row(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return next(csv.reader([file.readline()]), [])


class Table:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = first_row(path)

    def append(self, row: dict[str, Any]) -> None:
        if added := [name for name in row if name not in self._columns]:
            rows = read_rows(self._path)
            self._columns += added
            write_atomically(self._path, self._format(rows, header=True))
        with self._path.open("a", newline="") as file:
            file.write(self._format([row]))

    def drop_from(self, step: int) -> None:
        """Rows are in order, so this reads only the end of the file, however long the run has been."""
        if not self._path.exists():
            return
        with self._path.open("r+b") as file:
            end, span = file.seek(0, io.SEEK_END), 2**16
            while True:
                start = file.seek(max(0, end - span))
                *lines, unfinished = file.read().split(b"\n")
                keep = end - len(unfinished)
                # The first line is the header, or the cut end of a row.
                while len(lines) > 1 and not _is_before(lines[-1], step):
                    keep -= len(lines.pop()) + 1
                if len(lines) > 1 or start == 0:
                    file.truncate(keep)
                    break
                span *= 4
        self._columns = self._columns if keep else []

    def _format(self, rows: list[dict[str, Any]], header: bool = False) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()


def _is_before(line: bytes, step: int) -> bool:
    number = line.partition(b",")[0].strip(b'"')
    return number.isdigit() and int(number) < step

"""Results as people get them: a table for the terminal, a CSV file, a figure, and a new folder to hold them."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from common.errors import InputError, printable
from common.files import claim_numbered_folder, write_outputs

RESULTS = Path("results")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, aligned so that it also reads well in a terminal."""
    cells = [[str(cell).replace("|", "/").replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_outputs({path: as_csv(rows)})


def new_figure(columns: int = 1, rows: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * columns, 3.6 * rows), dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns)


def results_folder(out: Path | None, command: str) -> Path:
    """`out`, or the next number under results/COMMAND. Earlier results are never overwritten."""
    try:
        if out is None:
            (RESULTS / command).mkdir(parents=True, exist_ok=True)
            return claim_numbered_folder(RESULTS / command)
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"--out={out} is not empty; give a new folder")
    except OSError as error:
        raise InputError(f"cannot make the folder {out or RESULTS}: {error.strerror}; give another --out") from None
    return out

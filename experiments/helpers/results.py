"""What an experiment leaves for its reader: a table, a CSV file and a chart."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.errors import printable
from common.files import write_outputs
from common.tools.display import new_figure, table, write_csv
from common.tools.report.drawing import as_png, colour_of
from experiments.helpers.harness import Row


def publish(stem: Path, text: str, rows: Sequence[Row], figure: Any = None) -> None:
    write_csv(stem.with_suffix(".csv"), rows)
    write_outputs({stem.with_suffix(".md"): text + "\n"})
    if figure:
        write_outputs({stem.with_suffix(".png"): as_png(figure)})
    print(printable(f"\n{text}\n\nwrote {stem}.md{', .png' if figure else ''} and .csv"))


def table_of(rows: Sequence[Row], columns: Mapping[str, str]) -> str:
    """`columns` are formats over a row's entries, by heading. A column that no row can fill is left out."""
    cells = {
        heading: [_cell(form, row) for row in rows] for heading, form in {**columns, "problem": "{problem}"}.items()
    }
    filled = {heading: column for heading, column in cells.items() if any(column)}
    return table(list(filled), zip(*filled.values(), strict=True))


def _cell(form: str, row: Row) -> str:
    with contextlib.suppress(KeyError):
        return form.format_map(row)
    return ""


def distinct(rows: Sequence[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def bar_chart(rows: Sequence[Row], group: str, series: str, value: str, label: str) -> Any:
    """A bar for each row. `group`, `series` and `value` name its entries."""
    groups, names = distinct(rows, group), distinct(rows, series)
    figure, axes = new_figure()
    for index, name in enumerate(names):
        mine, height = [row for row in rows if row[series] == name], 0.8 / len(names)
        places = [groups.index(row[group]) - 0.4 + (index + 0.5) * height for row in mine]
        axes.barh(places, [row[value] for row in mine], height, color=colour_of(index), label=name)
    axes.set_yticks(range(len(groups)), groups, fontsize=7)
    axes.invert_yaxis()
    axes.set(xlabel=label, ylabel=group)
    figure.legend(loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return figure

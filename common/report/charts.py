"""The report's charts. Each run keeps one colour in all of them."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.backend.interface import PHASES
from common.display import new_figure
from common.errors import printable
from common.report.records import Columns, Record

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES = ("-", "--", "-.", ":")
_MARKS = {"resume": (":", "^"), "rollback": ("--", "X")}  # a line's style, and its marker on the axis
_MOST_POINTS = 500
_MOST_LETTERS = 40

# By file name: the title, and the column that is drawn against the steps, if one is.
CHARTS = {
    "loss": ("Training loss", "loss"),
    "validation": ("Validation loss", "val_loss"),
    "loss_by_position": ("Loss by position, at the last validation", None),
    "learning_rate": ("Learning rate", "lr"),
    "gradient_norm": ("Gradient norm, before clipping", "grad_norm"),
    "throughput": ("Tokens a second", "tokens_per_s"),
    "memory": ("Peak memory in MiB", "peak_mem_mb"),
    "phases": ("Phases of the median step", None),
}

Legend = dict[str, Any]  # label -> artist


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    png: bytes


def colour_of(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def draw_charts(records: Sequence[Record], x: str) -> Iterator[Chart]:
    """Those that have anything to show. `x` is step or tokens."""
    for name, (title, column) in CHARTS.items():
        figure, axes = new_figure()
        if column:
            legend = draw_curves(records, x, column, axes)
        else:
            legend = _phases(records, axes) if name == "phases" else _positions(records, axes)
        if not legend:
            continue
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
        labels = [_literal(label) for label in legend]
        columns = max(1, min(4, 64 // (8 + max(map(len, labels)))))
        figure.set_figheight(figure.get_figheight() + 0.18 * -(-len(labels) // columns))
        key = figure.legend(
            legend.values(), [""] * len(labels), loc="outside lower center", ncols=columns, frameon=False, fontsize=8
        )
        for text, label in zip(key.get_texts(), labels, strict=True):
            text.set_text(label)  # given at once, a name that starts with _ would be left out
        png = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page itself spells every name in full
            figure.savefig(png, format="png")
        yield Chart(name, title, png.getvalue())


def draw_positions(axes: Any, spans: Sequence[Mapping[str, Any]], **style: Any) -> Any:
    middles = [(float(span["first"]) + float(span["last"])) / 2 for span in spans]
    axes.set(xlabel="position in the sequence", ylabel="loss")
    axes.grid(alpha=0.25)
    return axes.plot(middles, [float(span["loss"]) for span in spans], marker="o", markersize=3, **style)[0]


def thin(x: np.ndarray, y: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """A long series as the place, mean, least and most of each stretch, so that no spike is averaged away."""
    starts = np.arange(0, len(x), width)
    sizes = np.diff(starts, append=len(x))
    means = (np.add.reduceat(values, starts) / sizes for values in (x, y))
    return *means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def _style(index: int) -> dict[str, Any]:
    return {"color": colour_of(index), "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)], "linewidth": 1.3}


def draw_curves(records: Sequence[Record], x: str, column: str, axes: Any) -> Legend:
    legend: Legend = {}
    marks: Legend = {}
    is_validation = column == "val_loss"
    tables = [record.validation if is_validation else record.metrics for record in records]
    # One width for all, or a short run would look noisier than a long one.
    width = math.ceil(max(len(rows["step"]) for rows in tables) / _MOST_POINTS)
    for index, (record, rows) in enumerate(zip(records, tables, strict=True)):
        places = _after_updates(record.metrics, x, rows["step"]) if is_validation else rows[x]
        if not (known := np.isfinite(places) & np.isfinite(rows[column])).any():
            continue
        places, mean, least, most = thin(places[known], rows[column][known], width)
        marker = "o" if is_validation or len(places) == 1 else ""
        (legend[record.name],) = axes.plot(places, mean, marker=marker, markersize=3, **_style(index))
        axes.fill_between(places, least, most, color=colour_of(index), alpha=0.2, linewidth=0)
        marks |= _mark_events(axes, record, x, colour_of(index))
    axes.set_xlabel(x)
    axes.grid(alpha=0.25)
    axes.locator_params(axis="x", integer=True, nbins=7)
    if legend and column == "grad_norm" and 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")  # or one spike would flatten the rest
    if column in ("lr", "tokens_per_s", "peak_mem_mb"):
        axes.set_ylim(0, 1.08 * max(axes.dataLim.y1, 0) or 1)
    return legend | marks


def _after_updates(metrics: Columns, x: str, steps: np.ndarray) -> np.ndarray:
    """Where on the x axis a run stood after that many updates. A row's `tokens` includes its own step."""
    if x == "step":
        return steps
    done, tokens = metrics["step"] + 1, metrics["tokens"]
    if not len(done):
        return np.full(len(steps), np.nan)
    first_batch = tokens[1] - tokens[0] if len(done) > 1 else tokens[0] / done[0]
    return np.interp(steps, np.append(done[0] - 1, done), np.append(tokens[0] - first_batch, tokens))


def _mark_events(axes: Any, record: Record, x: str, colour: str) -> Legend:
    from matplotlib.lines import Line2D

    legend = {}
    for kind, (dashes, marker) in _MARKS.items():
        style: dict[str, Any] = {"linestyle": dashes, "linewidth": 0.9, "marker": marker, "markersize": 6}
        steps = np.array([event["step"] for event in record.events if event.get("kind") == kind])
        for place in _after_updates(record.metrics, x, steps):
            axes.axvline(place, color=colour, markevery=[0], clip_on=False, **style)
            legend[f"at a {kind}"] = Line2D([], [], color="grey", **style)
    return legend


def _positions(records: Sequence[Record], axes: Any) -> Legend:
    spans = {index: record.last_spans() for index, record in enumerate(records)}
    return {records[index].name: draw_positions(axes, its, **_style(index)) for index, its in spans.items() if its}


def _phases(records: Sequence[Record], axes: Any) -> Legend:
    """JAX's step is one program, so it has no phases but the data's."""
    from matplotlib import colormaps

    if not (timed := [record for record in records if len(record.metrics.finite("step_s"))]):
        return {}
    legend, places, left = {}, range(len(timed)), np.zeros(len(timed))
    for phase, colour in zip(PHASES, colormaps["Set2"](range(len(PHASES))), strict=True):
        if (widths := np.nan_to_num([record.metrics.median(f"{phase}_ms") for record in timed])).any():
            legend[phase] = axes.barh(places, widths, 0.6, left, color=colour)
            left = left + widths
    rest = (np.array([1e3 * record.metrics.median("step_s") for record in timed]) - left).clip(min=0)
    legend["not split"] = axes.barh(places, rest, 0.6, left, color="#d0d0d0")
    axes.set_yticks(places, [_literal(record.name, 20) for record in timed], fontsize=8)
    axes.set(xlabel="milliseconds", ylim=(max(len(timed), 2) - 0.4, -0.6))
    return legend


def _literal(name: str, most: int = _MOST_LETTERS) -> str:
    """Matplotlib would read `$...$` as a formula."""
    name = printable(name).replace("\n", " ")
    return (name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}").replace("$", r"\$")

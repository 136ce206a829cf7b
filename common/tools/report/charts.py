"""The report's charts. Each run keeps one colour in all of them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from common.ruler.scoring import mean_by_length, tasks_at_every_length
from common.runs.tables import LAYERS
from common.step.backend import PHASES
from common.tools.display import new_figure
from common.tools.report.drawing import MOST_NAMED, Legend, add_legend, as_png, colour_of, curve_style, literal
from common.tools.report.layers import draw_layers, read_layers
from common.tools.report.records import Columns, Record

_MARKS = {"resume": (":", "^"), "rollback": ("--", "X")}  # a line's style, and its marker on the axis
_MOST_POINTS = 500
MOST_WITH_LAYERS = 8

# By file name: the title, and the column that is drawn against the steps, if one is.
CHARTS = {
    "loss": ("Training loss", "loss"),
    "validation": ("Validation loss", "val_loss"),
    "loss_by_position": ("Loss by position, at the last validation", None),
    "tasks": ("Mean score on the tasks that all runs have", None),
    "learning_rate": ("Learning rate", "lr"),
    "gradient_norm": ("Gradient norm, before clipping", "grad_norm"),
    "throughput": ("Tokens a second", "tokens_per_s"),
    "memory": ("Peak memory in MiB", "peak_mem_mb"),
    "phases": ("Phases of the median step", None),
}
# By column, for runs on pairs.
_REWARDS = {
    "reward_margin": "Reward margin",
    "val_reward_margin": "Validation reward margin",
    "reward_accuracy": "Reward accuracy",
    "val_reward_accuracy": "Validation reward accuracy",
    "reward_chosen": "Reward of the chosen answers",
    "val_reward_chosen": "Validation reward of the chosen answers",
    "reward_rejected": "Reward of the rejected answers",
    "val_reward_rejected": "Validation reward of the rejected answers",
}
_TERMS = {"distill_loss": "Distillation loss: weight · T² · KL"}
_NOT_A_SOURCE = ("step", "val_loss", "val_ppl", "tokens", *_REWARDS)


class Subject(NamedTuple):
    """What a chart shows."""

    name: str
    title: str
    column: str | None
    is_validation: bool = False  # the column is in eval.csv
    preference: str | None = None  # draw only the runs whose `Record.preference` this is
    is_difference: bool = False  # each run's column less the first run's


class _Curve(NamedTuple):
    places: np.ndarray  # on the x axis
    values: np.ndarray


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    png: bytes
    is_wide: bool = False


def draw_charts(records: Sequence[Record], x: str) -> Iterator[Chart]:
    """Those that have anything to show. `x` is step or tokens. Each has a name of its own that is fit for a file."""
    taken: set[str] = set()
    for chart in (*_charts_of_all_runs(records, x), *_charts_of_layers(records)):
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", chart.name)[:80]
        name, number = stem, 1
        while name.lower() in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name.lower())
        yield replace(chart, name=name)


def _subjects(records: Sequence[Record]) -> Iterator[Subject]:
    loss, validation, *others = (Subject(name, *chart, name == "validation") for name, chart in CHARTS.items())
    yield from _with_difference(loss, records)
    for term in dict.fromkeys(column for record in records for column in record.metrics):
        if term.endswith("loss") and term != "loss":
            yield Subject(term, _TERMS.get(term, f"Loss term: {term}"), term)
    yield from _with_difference(validation, records)
    for source in dict.fromkeys(column for record in records for column in record.validation):
        if source not in _NOT_A_SOURCE:
            label = source.removeprefix("val_loss/")
            yield from _by_objective(Subject(f"validation_{label}", f"Validation loss: {label}", source, True), records)
    on_pairs = [record for record in records if record.preference]
    for column, title in _REWARDS.items():
        subject = Subject(column, title, column, column.startswith("val_"))
        yield from [subject] if column.endswith("accuracy") else _by_objective(subject, on_pairs)
    yield from others


def _with_difference(subject: Subject, records: Sequence[Record]) -> Iterator[Subject]:
    name, title = f"{subject.name}_difference", f"Difference in {subject.title.lower()}"
    yield from _by_objective(subject, records)
    yield from _by_objective(subject._replace(name=name, title=title, is_difference=True), records)


def _by_objective(subject: Subject, records: Sequence[Record]) -> Iterator[Subject]:
    """A cross-entropy, DPO's figures and IPO's are on different scales, so they share no axis."""
    kinds = sorted({record.preference for record in records})
    for kind in kinds:
        name = f"{subject.name}_{kind.lower()}" if kind and len(kinds) > 1 else subject.name
        title = subject.title if kinds == [""] else f"{subject.title} ({kind or 'cross-entropy'})"
        yield subject._replace(name=name, title=title, preference=kind)


def _charts_of_all_runs(records: Sequence[Record], x: str) -> Iterator[Chart]:
    for subject in _subjects(records):
        figure, axes = new_figure()
        if subject.column:
            legend = (_draw_differences if subject.is_difference else draw_curves)(records, x, subject, axes)
        else:
            legend = {"phases": _phases, "loss_by_position": _positions, "tasks": _tasks}[subject.name](records, axes)
        if legend:
            axes.set_title(literal(subject.title, 48))
            axes.spines[["top", "right"]].set_visible(False)
            add_legend(figure, legend)
            yield Chart(subject.name, subject.title, as_png(figure))


def with_layers(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if (record.folder / LAYERS).is_file()]


def _charts_of_layers(records: Sequence[Record]) -> Iterator[Chart]:
    for record in with_layers(records)[:MOST_WITH_LAYERS]:
        if layers := read_layers(record.folder / LAYERS):
            name = "layers" if len(records) == 1 else f"layers_{record.name}"
            title = f"Norms by parameter: {record.label}"
            yield Chart(name, title, as_png(draw_layers(layers, title)), is_wide=True)


def draw_positions(axes: Any, spans: Sequence[Mapping[str, Any]], **style: Any) -> Any:
    middles = [(float(span["first"]) + float(span["last"])) / 2 for span in spans]
    axes.set(xlabel="position in the sequence", ylabel="loss")
    axes.grid(alpha=0.25)
    style = {"marker": "o", "markersize": 3} | style
    return axes.plot(middles, [float(span["loss"]) for span in spans], **style)[0]


def thin(x: np.ndarray, y: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """A long series as the place, mean, least and most of each stretch, so that no spike is averaged away."""
    starts = np.arange(0, len(x), width)
    sizes = np.diff(starts, append=len(x))
    means = (np.add.reduceat(values, starts) / sizes for values in (x, y))
    return *means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def _style(records: Sequence[Record], index: int, points: int) -> dict[str, Any]:
    """Where the backends meet in one report, JAX is dashed."""
    backends = [record.status.get("backend") for record in records]
    return curve_style(index, len(records), points, dashed=backends[index] == "jax" and "torch" in backends)


def draw_curves(records: Sequence[Record], x: str, subject: Subject, axes: Any) -> Legend:
    if not (curves := _curves(records, x, subject)):
        return {}
    legend, column = _plot(axes, records, x, curves), subject.column
    for index in curves:
        legend |= _mark_events(axes, records[index], x, colour_of(index))
    if column == "grad_norm" and 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")  # or one spike would flatten the rest
    if column in ("lr", "tokens_per_s", "peak_mem_mb"):
        axes.set_ylim(0, 1.08 * max(axes.dataLim.y1, 0) or 1)
    if column in _REWARDS:
        is_accuracy = column.endswith("accuracy")
        axes.axhline(0.5 if is_accuracy else 0, color="grey", linewidth=0.8, zorder=1)  # no preference either way
        if is_accuracy:
            axes.set_ylim(-0.04, 1.04)
    return legend


def _draw_differences(records: Sequence[Record], x: str, subject: Subject, axes: Any) -> Legend:
    """Each run less the first that has the column, at the places that both have. Nothing is interpolated."""
    if not (curves := _curves(records, x, subject)):
        return {}
    first = min(curves)
    baseline = curves.pop(first)
    differences = {}
    for index, curve in curves.items():
        places, own, baselines = np.intersect1d(curve.places, baseline.places, return_indices=True)
        if len(places):
            differences[index] = _Curve(places, curve.values[own] - baseline.values[baselines])
    if not differences:
        return {}
    legend = {f"baseline: {records[first].label}": axes.axhline(0, color=colour_of(first), linewidth=0.8)}
    axes.set_ylabel("run minus baseline")
    axes.yaxis.set_major_formatter("{x:.3g}")  # a shared factor, such as 1e-7, would stand in the title's way
    return legend | _plot(axes, records, x, differences)


def _curves(records: Sequence[Record], x: str, subject: Subject) -> dict[int, _Curve]:
    """The finite points of each run that has any, by the run's index."""
    assert subject.column is not None
    curves = {}
    for index, record in enumerate(records):
        rows = record.validation if subject.is_validation else record.metrics
        places = _after_updates(record.metrics, x, rows["step"]) if subject.is_validation else rows[x]
        known = np.isfinite(places) & np.isfinite(rows[subject.column])
        if subject.preference in (None, record.preference) and known.any():
            curves[index] = _Curve(places[known], rows[subject.column][known])
    return curves


def _plot(axes: Any, records: Sequence[Record], x: str, curves: dict[int, _Curve]) -> Legend:
    # One width for all, or a short run would look noisier than a long one.
    width = math.ceil(max(len(curve.places) for curve in curves.values()) / _MOST_POINTS)
    legend = {}
    for index, curve in curves.items():
        places, mean, least, most = thin(curve.places, curve.values, width)
        (legend[records[index].label],) = axes.plot(places, mean, **_style(records, index, len(places)))
        axes.fill_between(places, least, most, color=colour_of(index), alpha=0.2, linewidth=0)
    axes.set_xlabel(x)
    axes.grid(alpha=0.25)
    axes.locator_params(axis="x", integer=True, nbins=7)
    return legend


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
    legend = {}
    for index, record in enumerate(records):
        if spans := record.last_spans():
            legend[record.label] = draw_positions(axes, spans, **_style(records, index, len(spans)))
    return legend


def _tasks(records: Sequence[Record], axes: Any) -> Legend:
    scores = [record.last_scores() for record in records]
    asked = [tasks_at_every_length(rows) for rows in scores if rows]
    legend = {}
    lengths: set[int] = set()
    for index, (record, rows) in enumerate(zip(records, scores, strict=True)):
        if means := mean_by_length([row for row in rows if all(row["task"] in tasks for tasks in asked)]):
            style = _style(records, index, len(means))
            (legend[record.label],) = axes.plot(list(means), list(means.values()), **style)
            lengths |= means.keys()
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(lengths), [f"{length:,}" for length in sorted(lengths)])
    axes.set(xlabel="length in tokens", ylim=(-0.04, 1.04))
    axes.grid(alpha=0.25)
    return legend


def _phases(records: Sequence[Record], axes: Any) -> Legend:
    """JAX's step is one program, so it has no phases but the data's."""
    from matplotlib import colormaps

    if not (timed := [record for record in records if len(record.metrics.finite("step_s"))]):
        return {}
    if len(timed) > MOST_NAMED:
        axes.set_ylabel(f"the first {MOST_NAMED} of {len(timed)} runs")
        timed = timed[:MOST_NAMED]
    axes.figure.set_figheight(max(axes.figure.get_figheight(), 1 + 0.18 * len(timed)))
    legend, places, left = {}, range(len(timed)), np.zeros(len(timed))
    for phase, colour in zip(PHASES, colormaps["Set2"](range(len(PHASES))), strict=True):
        if (widths := np.nan_to_num([record.metrics.median(f"{phase}_ms") for record in timed])).any():
            legend[phase] = axes.barh(places, widths, 0.6, left, color=colour)
            left = left + widths
    rest = (np.array([1e3 * record.metrics.median("step_s") for record in timed]) - left).clip(min=0)
    legend["not split"] = axes.barh(places, rest, 0.6, left, color="#d0d0d0")
    axes.set_yticks(places, [literal(record.label, 36) for record in timed], fontsize=8)
    axes.set(xlabel="milliseconds", ylim=(max(len(timed), 2) - 0.4, -0.6))
    return legend

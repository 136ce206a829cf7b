"""Splits a traced window's time between matmuls, attention, other compute, exposed communication and idleness."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from common.wording import count_of

Activity = Literal["attention", "matmul", "other", "communication"]
_COMPUTE: tuple[Activity, ...] = ("attention", "matmul", "other")
_LABELS = {"other": "other compute", "communication": "exposed communication"}
_LONGEST = 25


class Span(NamedTuple):
    """One kernel on a GPU, or one operation on a CPU. Times are in microseconds."""

    name: str
    activity: Activity
    start: float
    end: float


def summarize(spans: Iterable[Span], steps: int) -> dict[str, Any]:
    """Every moment counts once. Communication counts only while nothing computes, which is when it costs time."""
    spans = list(spans)
    edges = sorted(edge for span in spans for edge in ((span.start, 1, span.activity), (span.end, -1, span.activity)))
    totals = dict.fromkeys((*_COMPUTE, "communication", "idle"), 0.0)
    running: Counter[str] = Counter()
    last = edges[0][0] if edges else 0.0
    for moment, change, activity in edges:
        computing = sum(running[name] for name in _COMPUTE)
        if computing:
            for name in _COMPUTE:
                totals[name] += (moment - last) * running[name] / computing
        else:
            totals["communication" if running["communication"] else "idle"] += moment - last
        running[activity] += change
        last = moment
    by_name: dict[str, float] = defaultdict(float)
    for span in spans:
        by_name[span.name] += span.end - span.start
    longest = sorted(by_name.items(), key=lambda item: -item[1])[:_LONGEST]
    return {
        "steps": steps,
        "ms_a_step": {name: total / 1e3 / steps for name, total in totals.items()},
        "longest_ms_a_step": {name: total / 1e3 / steps for name, total in longest},
    }


def describe(summary: dict[str, Any]) -> str:
    times = summary["ms_a_step"]
    whole = sum(times.values())
    if not whole:
        return "the profiler saw no work on the device"
    shares = ", ".join(f"{_LABELS.get(name, name)} {ms / whole:.0%}" for name, ms in times.items())
    return f"profile of {count_of(summary['steps'], 'step')}, {whole:,.0f} ms each: {shares}"

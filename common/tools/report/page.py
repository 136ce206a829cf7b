"""The report as one HTML file, with no script and nothing to fetch. `_tag` escapes all text."""

import base64
import html
import math
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from common.config.keys import KEYS
from common.errors import printable
from common.tools.report.charts import CHARTS, MOST_WITH_LAYERS, Chart, with_layers
from common.tools.report.drawing import colour_of
from common.tools.report.records import Record
from common.training.console import duration
from common.wording import count_of

_MOST_EVENTS = 200
_MOST_PROMPTS, _MOST_VALIDATIONS, _MOST_CHARACTERS = 20, 5, 2000
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="twinring report">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1400px; margin: auto;
       padding: 1em 1.5em 3em }
h1 { font-size: 1.5em; margin-bottom: 0; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 1.8em }
p { color: #5a6372; margin-top: .3em }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #e2e5ea;
         max-width: 48em; overflow-wrap: break-word }
i { display: inline-block; width: .75em; height: .75em; border-radius: 2px; margin-right: .45em }
figure { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1em;
         align-items: start; margin: 2em 0 0 }
img { width: 100% }
img.wide { grid-column: 1 / -1 }
pre { font: 13px/1.4 ui-monospace, monospace; margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
blockquote { margin: 1.5em 0 .5em; padding: .5em .8em; background: #f3f5f8 }
summary { cursor: pointer; margin-top: 1.2em }
</style>"""


class _Markup(str):
    """Already HTML."""


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'content="twinring report"' in file.read(1000)


def charts_of(report: Path) -> list[str]:
    """The names of the PNG files that were written with that page. A page that names none had those in `CHARTS`."""
    return re.findall(r'<img id="(\w+)"', report.read_text(encoding="utf-8", errors="replace")) or list(CHARTS)


def render_page(records: Sequence[Record], charts: Sequence[Chart]) -> str:
    title = "Twinring: " + (
        ", ".join(record.name for record in records) if len(records) < 4 else f"{len(records)} runs"
    )
    names = [
        _Markup(f'<i style="background:{colour_of(index)}"></i>{_tag("span", record.name)}')
        for index, record in enumerate(records)
    ]
    summaries = [_summary(record) for record in records]
    columns = [column for column in summaries[0] if any(summary[column] for summary in summaries)]
    rows = [(name, *(summary[column] for column in columns)) for name, summary in zip(names, summaries, strict=True)]
    body = [
        _tag("h1", title),
        _tag("p", f"As of {time.strftime('%Y-%m-%d %H:%M %Z')}. Speeds are medians over the steps."),
        _table(("run", *columns), rows),
        _tag("figure", *map(_image, charts)) if charts else _tag("p", "No step has finished yet."),
        *_layers_left_out(records),
        *_samples(records, names),
        *_configs(records, names),
        *_events(records, names),
    ]
    return f"{_HEAD}{_tag('title', title)}</head>\n{_tag('body', *body)}</html>\n"


def _summary(record: Record) -> dict[str, str]:
    metrics, status = record.metrics, record.status

    def figure(values: Iterable[float], form: str) -> str:
        return next((format(value, form) for value in values), "")

    def typical(column: str, form: str) -> str:
        return "" if math.isnan(value := metrics.median(column)) else format(value, form)

    done = figure(metrics["step"][-1:] + 1, ",.0f") or str(status.get("step", 0))
    planned = record.settings.get("train.steps")
    return {
        "differs in": record.differences,
        "backend": str(status.get("backend") or ""),
        "state": str(status.get("state") or ""),
        "steps": f"{done} of {planned:,}" if planned else done,
        "tokens": figure(metrics.finite("tokens")[-1:], ",.0f"),
        "objective": record.preference,
        "last loss": figure(metrics["loss"][-1:], ".4f"),
        "validation loss": figure(record.validation["val_loss"][-1:], ".4f"),
        "validation margin": figure(record.validation.finite("val_reward_margin")[-1:], ".4f"),
        "validation accuracy": figure(record.validation.finite("val_reward_accuracy")[-1:], ".1%"),
        "tokens/s": typical("tokens_per_s", ",.0f"),
        "MFU": typical("mfu", ".1%"),
        "peak MiB": figure(np.sort(metrics.finite("peak_mem_mb"))[-1:], ",.0f"),
        "time in steps": duration(seconds) if (seconds := metrics.finite("step_s").sum()) else "",
    }


def _layers_left_out(records: Sequence[Record]) -> Iterable[_Markup]:
    if (count := len(with_layers(records))) > MOST_WITH_LAYERS:
        yield _tag(
            "p", f"Norms by parameter: the first {MOST_WITH_LAYERS} of {count} runs. Report on fewer for others."
        )


def _samples(records: Sequence[Record], names: Sequence[_Markup]) -> Iterable[_Markup]:
    """Under each prompt, every run's answers, the newest first."""
    by_prompt: dict[str, list[tuple[object, ...]]] = {}
    for name, record in zip(names, records, strict=True):
        for step, samples in record.samples(_MOST_VALIDATIONS):
            for sample in samples[:_MOST_PROMPTS]:
                row = name, f"{step:,}", _tag("pre", sample.answer), "an end token" if sample.ended else "the limit"
                by_prompt.setdefault(sample.prompt, []).append(row)
    if by_prompt:
        yield _tag("h2", "Samples")
        yield _tag(
            "p", f"Up to {_MOST_PROMPTS} prompts and {_MOST_VALIDATIONS} validations of a run; its folder has all."
        )
    for prompt, rows in by_prompt.items():
        shown = prompt if len(prompt) <= _MOST_CHARACTERS else "\u2026" + prompt[-_MOST_CHARACTERS:]
        yield _tag("blockquote", _tag("pre", shown))
        yield _table(("run", "step", "answer", "stopped by"), rows)


def _configs(records: Sequence[Record], names: Sequence[_Markup]) -> Iterable[_Markup]:
    given = [key for key in KEYS if any(key in record.settings for record in records)]
    values = {key: [record.setting(key) for record in records] for key in given}
    kinds = {key: set(filter(None, shown)) for key, shown in values.items()}
    if len(records) > 1:
        different = [(key, *shown) for key, shown in values.items() if len(kinds[key]) > 1]
        yield _tag("h2", "Differences between the configs")
        yield _table(("key", *names), different) if different else _tag("p", "None.")
    same = [(key, *shown) for key, shown in kinds.items() if len(shown) == 1]
    yield _tag(
        "details",
        _tag("summary", "The config" if len(records) == 1 else "What they share"),
        _table(("key", "value"), same),
    )


def _events(records: Sequence[Record], names: Sequence[_Markup]) -> Iterable[_Markup]:
    rows: list[tuple[object, ...]] = []
    for name, record in zip(names, records, strict=True):
        status = record.status
        events = [event for event in record.events if event.get("kind") not in ("save", "fresh")]
        if status.get("parent"):
            rows.append((name, "", "source", status["parent"]))
        if len(events) > _MOST_EVENTS:
            rows.append((name, "", "", f"events.jsonl has {count_of(len(events) - _MOST_EVENTS, 'earlier event')}"))
        rows += [(name, event["step"], event.get("kind"), event.get("text")) for event in events[-_MOST_EVENTS:]]
        if status.get("state") == "failed":
            rows.append((name, "", "failure", status.get("reason")))
    if rows:
        yield _tag("h2", "Events")
        yield _table(("run", "step", "kind", "what happened"), rows)


def _image(chart: Chart) -> _Markup:
    source = f"data:image/png;base64,{base64.b64encode(chart.png).decode()}"
    width = ' class="wide"' if chart.is_wide else ""
    return _Markup(f'<img id="{html.escape(chart.name)}"{width} alt="{html.escape(chart.title)}" src="{source}">')


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> _Markup:
    lines = [_tag("tr", *(_tag("th", cell) for cell in header))]
    lines += [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("section", _tag("table", *lines))


def _tag(name: str, *content: object) -> _Markup:
    inner = "".join(part if isinstance(part, _Markup) else html.escape(printable(str(part))) for part in content)
    return _Markup(f"<{name}>{inner}</{name}>")

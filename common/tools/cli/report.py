"""Chart one run, or several overlaid, as one self-contained HTML page and as PNGs. A run may be in progress."""

from collections.abc import Sequence
from pathlib import Path

from common.config.flags import ToolParser
from common.errors import InputError, printable
from common.files import write_outputs, writing
from common.tools.display import RESULTS
from common.tools.report.charts import CHARTS, draw_charts
from common.tools.report.page import charts_of, is_report, render_page
from common.tools.report.records import read_records
from common.wording import count_of

PAGE = "report.html"
USUAL_OUT = RESULTS / "report"
AXES = ("step", "tokens")


def run(arguments: list[str]) -> None:
    parser = ToolParser("twinring report", __doc__)
    parser.flag("runs", Path, help="a run, a folder of runs, or the output of evaluate", nargs="+", metavar="RUN")
    parser.flag("--out", Path, USUAL_OUT, "a folder")
    parser.flag("--x", AXES, "step", "the horizontal axis")
    options = parser.options(arguments)
    page, charts = write_report(options.runs, options.out, options.x)
    beside = f", and {count_of(charts, 'PNG file')} beside it" if charts else "; there is nothing to chart yet"
    print(printable(f"wrote {page}{beside}"))


def write_report(runs: Sequence[Path], out: Path, axis: str) -> tuple[Path, int]:
    """Returns the page, and the number of its charts."""
    records = read_records(runs)
    charts = list(draw_charts(records, axis))
    pictures = {out / f"{chart.name}.png": chart.png for chart in charts}
    with writing(f"in --out={out}"):
        out.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_charts(out, [chart.name for chart in charts])
        write_outputs({out / PAGE: render_page(records, charts), **pictures})
        for path in earlier - pictures.keys():
            path.unlink(missing_ok=True)
    return out / PAGE, len(charts)


def _earlier_charts(out: Path, charts: list[str]) -> set[Path]:
    """An earlier report is replaced whole, so that no chart of other runs stays. Nothing else is."""
    page = out / PAGE
    if page.exists() and is_report(page):
        earlier = [f"{name}.png" for name in charts_of(page)]
        needed = [f"{name}.png" for name in charts]
    else:
        earlier = []
        needed = [PAGE, *(f"{name}.png" for name in (*CHARTS, *charts))]
    if taken := [name for name in needed if name not in earlier and (out / name).exists()]:
        raise InputError(f"--out={out} has a {taken[0]} that is not from a report; give another folder")
    return {out / name for name in earlier}

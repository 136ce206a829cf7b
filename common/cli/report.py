"""Chart one run, or several overlaid, as one self-contained HTML page and as PNGs. A run may be in progress."""

import argparse
from pathlib import Path

from common.display import RESULTS
from common.errors import InputError, printable
from common.files import write_atomically
from common.report.charts import draw_charts
from common.report.page import render_page
from common.report.records import read_records

PAGE = "report.html"


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="twinring report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or the output of evaluate")
    parser.add_argument("--out", type=Path, default=RESULTS / "report", help="a folder (%(default)s)")
    parser.add_argument("--x", choices=("step", "tokens"), default="step", help="the horizontal axis")
    options = parser.parse_args(arguments)
    records, out = read_records(options.runs), options.out
    charts = list(draw_charts(records, options.x))
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not (out / PAGE).exists() and (taken := [c.name for c in charts if (out / f"{c.name}.png").exists()]):
            raise InputError(f"--out={out} has a {taken[0]}.png that is not from a report; give another folder")
        write_atomically(out / PAGE, render_page(records, charts))
        for chart in charts:
            (out / f"{chart.name}.png").write_bytes(chart.png)
    except OSError as error:
        raise InputError(f"cannot write in --out={out}: {error.strerror}; give another folder") from None
    print(
        printable(f"wrote {out / PAGE}, and beside it: {', '.join(f'{c.name}.png' for c in charts) or 'no chart yet'}")
    )

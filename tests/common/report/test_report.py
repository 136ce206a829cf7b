import base64
import json
from html.parser import HTMLParser

import pytest

from common.cli.report import run
from common.display import new_figure
from common.errors import InputError
from common.report.charts import CHARTS, draw_curves
from common.report.page import render_page
from common.report.records import read_records
from tests.support import train

METRICS = "step,loss,tokens\n0,5.0,100\n1,4.0,200\n2,3.5,300\n"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.rows, self._in_cell = set(), [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        if self._in_cell:
            self.rows[-1][-1] += text


def make_run(folder, metrics=METRICS, config="", events=(), **status):
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_bytes(metrics if isinstance(metrics, bytes) else metrics.encode())
    (folder / "config.toml").write_text(config)
    (folder / "status.json").write_text(json.dumps(status))
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


def page_of(*folders):
    return Page(render_page(read_records(folders), []))


@pytest.mark.slow
def test_a_resumed_run_gives_every_chart_in_one_page_that_needs_no_other_file(tmp_path):
    for stop in (3, None):
        train("torch", tmp_path / "run", {"data.val": "builtin:stdlib-val", "eval.every": 2, "train.stop_at": stop})
    run([str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    page = Page((tmp_path / "out/report.html").read_text())
    pictures = [(tmp_path / "out" / f"{name}.png").read_bytes() for name in CHARTS]
    assert [base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in page.links] == pictures
    assert page.rows[1][:5] == ["run", "torch", "finished", "6 of 6", "768"]
    assert ["run", "3", "resume", "training from step 3"] in page.rows

    run([str(make_run(tmp_path / "other")), "--out", str(tmp_path / "out")])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.html", "loss.png"}


@pytest.mark.slow
def test_names_and_values_stay_text(tmp_path):
    odd = '<img src=x onerror="go()">$\\nope{$ & 東'
    events = [{"kind": "rollback", "step": 1, "text": "<script>go()</script>"}]
    folder = make_run(tmp_path / odd, config="data.train = '</td><b>'", events=events, state="failed", reason=odd)
    run([str(folder), "--out", str(tmp_path / "out")])
    page = Page((tmp_path / "out/report.html").read_text())
    assert not page.tags & {"script", "b"} and len(page.links) == 1
    assert ["data.train", "</td><b>"] in page.rows and [odd, "", "failure", odd] in page.rows


def test_only_keys_that_differ_are_set_side_by_side(tmp_path):
    first = make_run(tmp_path / "a/run", config="rope.factor = 2\nrun.seed = 1\nparallel.dp = 2\ntrain.steps = 3")
    second = make_run(tmp_path / "b/run", config="rope.factor = 4\nrun.seed = 1\ntrain.steps = 3")
    scored = make_run(tmp_path / "scored", config="rope.factor = 4", state="evaluated")
    assert page_of(first, second, scored).rows[4:] == [
        ["key", "a/run", "b/run", "scored"],
        ["rope.factor", "2.0", "4.0", "4.0"],
        ["parallel.dp", "2", "auto", ""],
        ["key", "value"],
        ["run.seed", "1"],
        ["train.steps", "3"],
    ]


@pytest.mark.parametrize(
    "metrics",
    [METRICS + "3,3.", METRICS.replace("\n", "\r\n").encode("utf-8-sig"), METRICS.encode("utf-16")],
    ids=["row in progress", "saved on Windows", "UTF-16"],
)
def test_the_whole_rows_are_read(tmp_path, metrics):
    assert page_of(make_run(tmp_path / "run", metrics)).rows[1] == ["run", "3", "300", "3.5000"]


@pytest.mark.parametrize(
    ("old", "new", "message"), [(",", ";", "no column named step"), ("300", '"3,000"', "no number .*3,000")]
)
def test_a_table_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_records([make_run(tmp_path / "run", METRICS.replace(old, new))])


def test_a_run_before_its_first_step_has_a_page(tmp_path):
    run([str(make_run(tmp_path / "run", "", state="running")), "--out", str(tmp_path / "out")])
    assert "No step has finished yet" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("x", "places", "marks"), [("step", [0, 2], [1, 2]), ("tokens", [100, 300], [100, 200])])
def test_resumes_and_rollbacks_are_marked_and_a_skipped_step_is_left_out(tmp_path, x, places, marks):
    events = [{"kind": kind, "step": step} for step, kind in enumerate(("save", "resume", "rollback"))]
    records = read_records([make_run(tmp_path / "run", METRICS.replace("4.0", "nan"), events=events)])
    _, axes = new_figure()
    assert list(draw_curves(records, x, "loss", axes)) == ["run", "at a resume", "at a rollback"]
    curve, *lines = axes.lines
    assert curve.get_xydata().T.tolist() == [places, [5, 3.5]]
    assert [line.get_xdata()[0] for line in lines] == marks


def test_a_long_curve_is_thinned_and_keeps_its_spike(tmp_path):
    metrics = "step,loss\n" + "".join(f"{step},{50 if step == 777 else 2}\n" for step in range(10_001))
    _, axes = new_figure()
    draw_curves(read_records([make_run(tmp_path / "run", metrics)]), "step", "loss", axes)
    assert len(axes.lines[0].get_xdata()) <= 500 and (axes.dataLim.y0, axes.dataLim.y1) == (2, 50)


def test_a_folder_of_runs_is_refused_with_one_of_them(tmp_path):
    with pytest.raises(InputError, match=f"try {make_run(tmp_path / '0001')}"):
        read_records([tmp_path])


@pytest.mark.parametrize("name", ["report.html", "memory.png"])
def test_a_users_own_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not from a report"):
        run([str(make_run(tmp_path / "run", "")), "--out", str(tmp_path)])
    assert (tmp_path / name).read_text() == "mine"

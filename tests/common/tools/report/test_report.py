import base64
import io
import json
from html.parser import HTMLParser

import pytest
from matplotlib.colors import to_rgba
from matplotlib.image import imread

from common.errors import InputError
from common.tools.cli.report import run
from common.tools.display import new_figure
from common.tools.report.charts import CHARTS, Subject, draw_charts, draw_curves
from common.tools.report.drawing import as_png
from common.tools.report.page import render_page
from common.tools.report.records import read_records
from tests.support import train

METRICS = "step,loss,tokens\n0,5.0,100\n1,4.0,200\n2,3.5,300\n"
LOSS = Subject("loss", "Training loss", "loss")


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
    (tmp_path / "run/tasks.csv").write_text("step,task,length,score\n6,vt,32,0.5\n")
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
    assert list(draw_curves(records, x, LOSS, axes)) == ["run", "at a resume", "at a rollback"]
    curve, *lines = axes.lines
    assert curve.get_xydata().T.tolist() == [places, [5, 3.5]]
    assert [line.get_xdata()[0] for line in lines] == marks


def test_a_long_curve_is_thinned_and_keeps_its_spike(tmp_path):
    metrics = "step,loss\n" + "".join(f"{step},{50 if step == 777 else 2}\n" for step in range(10_001))
    _, axes = new_figure()
    draw_curves(read_records([make_run(tmp_path / "run", metrics)]), "step", LOSS, axes)
    assert len(axes.lines[0].get_xdata()) <= 500 and (axes.dataLim.y0, axes.dataLim.y1) == (2, 50)


def test_a_folder_of_runs_gives_each_run_named_and_ordered_by_its_settings(tmp_path):
    for name, rate, data in (("0001", 1e-3, "b"), ("0002", 5e-5, "b"), ("sweep/x", 1e-3, "a"), ("sweep/y", 1e-3, "a")):
        make_run(tmp_path / name, config=f"schedule.max_lr = {rate}\ndata.train = '/data/{data}'\nrun.seed = 1")
    (tmp_path / "config.toml").write_text("run.seed = 1")  # the user's own, which makes no run of this folder
    assert [row[:2] for row in page_of(tmp_path, tmp_path / "0001").rows[:5]] == [
        ["run", "differs in"],
        ["sweep/x", "data.train=a, max_lr=0.001 (sweep/x)"],
        ["sweep/y", "data.train=a, max_lr=0.001 (sweep/y)"],
        ["0002", "data.train=b, max_lr=5e-05"],
        ["0001", "data.train=b, max_lr=0.001"],
    ]


def test_of_many_keys_that_differ_a_name_has_those_that_tell_the_runs_apart(tmp_path):
    for size, seed in ((64, 0), (64, 1), (128, 0)):
        model = "".join(f"model.{key} = {size}\n" for key in ("d_model", "n_heads", "ffn_hidden"))
        make_run(tmp_path / f"{size}_{seed}", config=f"{model}run.seed = {seed}")
    labels = [record.label for record in read_records([tmp_path])]
    assert labels == ["run.seed=0, d_model=64", "run.seed=0, d_model=128", "run.seed=1, d_model=64"]


@pytest.mark.parametrize(("x", "points"), [("step", [[0, 0.5], [2, -1]]), ("tokens", [[200, 1.5]])])
def test_a_comparison_draws_each_run_less_the_first_where_both_have_a_loss(tmp_path, monkeypatch, x, points):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", "step,loss,tokens\n0,5.5,200\n1,nan,400\n2,2.5,600\n3,2.0,800\n")
    make_run(tmp_path / "later", "step,loss,tokens\n9,1.0,1000\n")
    for name, loss in (("b", 3), ("later", 2.75)):
        (tmp_path / name / "eval.csv").write_text(f"step,val_loss\n4,{loss}\n")
    monkeypatch.setattr("common.tools.report.charts.as_png", lambda figure: figure.axes[0].lines)
    drawn = {chart.name: chart.png for chart in draw_charts(read_records([tmp_path]), x)}
    assert [line.get_xydata().tolist() for line in drawn["loss_difference"][1:]] == [points]
    if x == "step":
        assert drawn["validation_difference"][1].get_xydata().tolist() == [[4, -0.25]]


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        read_records([tmp_path])


def test_each_loss_term_and_validation_source_has_a_chart_that_the_next_report_removes(tmp_path):
    folder = make_run(tmp_path / "run", "step,z_loss\n0,0.5\n")
    (folder / "eval.csv").write_text("step,val_ppl,tokens,val_loss/../$a,val_loss/*/$a\n1,9,64,2.5,3.5\n")
    _, axes = new_figure()
    draw_curves(read_records([folder]), "step", Subject("", "", "val_loss/*/$a", is_validation=True), axes)
    assert axes.lines[0].get_xydata().tolist() == [[1, 3.5]]

    out = tmp_path / "out"
    run([str(folder), "--out", str(out)])
    assert {path.stem for path in out.glob("*.png")} == {"z_loss", "validation__a", "validation__a_2"}
    (out / "layers.png").write_text("mine")
    run([str(make_run(tmp_path / "empty", "")), "--out", str(out)])
    assert {path.name for path in out.iterdir()} == {"report.html", "layers.png"}


def make_run_on_pairs(folder, kind):
    metrics = "step,loss,pairs,reward_margin,reward_accuracy\n0,0.7,4,0,0\n1,0.6,4,0.25,0.75\n"
    make_run(folder, metrics, f"preference.kind = '{kind}'")
    (folder / "eval.csv").write_text(
        "step,val_loss,val_ppl,val_reward_margin,val_reward_accuracy,val_reward_chosen\n2,0.65,9,0.125,0.6,0.1\n"
    )
    return folder


def test_a_run_on_pairs_shows_its_margin_and_accuracy_and_names_its_loss(tmp_path):
    folder = make_run_on_pairs(tmp_path / "run", "dpo")
    assert {chart.name: chart.title for chart in draw_charts(read_records([folder]), "step")} == {
        "loss": "Training loss (DPO)",
        "validation": "Validation loss (DPO)",
        "reward_margin": "Reward margin (DPO)",
        "val_reward_margin": "Validation reward margin (DPO)",
        "reward_accuracy": "Reward accuracy",
        "val_reward_accuracy": "Validation reward accuracy",
        "val_reward_chosen": "Validation reward of the chosen answers (DPO)",
    }
    summary = dict(zip(*page_of(folder).rows[:2], strict=True))
    assert [summary[name] for name in ("objective", "validation margin", "validation accuracy")] == [
        "DPO",
        "0.1250",
        "60.0%",
    ]


def test_runs_with_different_objectives_share_an_axis_only_for_the_accuracy(tmp_path, monkeypatch):
    make_run(tmp_path / "distilled", "step,loss,distill_loss\n0,5.0,0.5\n", "preference.kind = 'dpo'")
    for kind in ("dpo", "ipo"):
        make_run_on_pairs(tmp_path / kind, kind)

    def first_values(figure):
        return [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_color() != "grey"]

    monkeypatch.setattr("common.tools.report.charts.as_png", first_values)
    drawn = {chart.name: chart.png for chart in draw_charts(read_records([tmp_path]), "step")}
    assert [drawn[name] for name in ("loss", "distill_loss", "loss_dpo", "loss_ipo")] == [[5], [0.5], [0.7], [0.7]]
    assert drawn["val_reward_margin_ipo"] == [0.125] and drawn["val_reward_accuracy"] == [0.6, 0.6]
    assert {record.label for record in read_records([tmp_path])} == {
        "distilled",
        "preference.kind=dpo",
        "preference.kind=ipo",
    }


@pytest.mark.parametrize("backends", [("torch", "jax"), ("jax", "torch")])
def test_neither_backend_hides_the_others_identical_curve(tmp_path, backends):
    metrics = "step,loss\n" + "".join(f"{step},{5 - step / 100}\n" for step in range(200))
    folders = [make_run(tmp_path / backend, metrics, backend=backend) for backend in backends]
    figure, axes = new_figure()
    draw_curves(read_records(folders), "step", LOSS, axes)
    pixels = imread(io.BytesIO(as_png(figure)))
    for line in axes.lines:
        has_its_colour = (abs(pixels - to_rgba(line.get_color())) < 0.15).all(axis=-1)
        assert has_its_colour.any(axis=0).mean() > 0.25  # of the picture's width


@pytest.mark.parametrize("name", ["report.html", "memory.png"])
def test_a_users_own_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not from a report"):
        run([str(make_run(tmp_path / "run", "")), "--out", str(tmp_path)])
    assert (tmp_path / name).read_text() == "mine"

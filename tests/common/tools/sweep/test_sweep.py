"""`twinring sweep`, with the NumPy backend in the place of PyTorch's."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from common.config.sources import read_config
from common.errors import InputError
from common.runs.lock import RunLock
from common.runs.run_folder import read_events
from common.tools.cli.sweep import run
from common.tools.sweep.chart import draw_sweep
from common.tools.sweep.results import Result
from experiments.helpers.harness import flags
from tests.support import ROOT, TINY, column, environment, python_path

pytestmark = pytest.mark.slow
OUT = "it's $(touch hacked); a sweep"
RATES = ["--vary", "schedule.max_lr"]
# The file `fail` makes the trainer refuse a seed, as it would a device that is missing.
TRAINER = """
import pathlib, runpy
from common.errors import InputError
from common.training import main

def prepare_run(request, *more, real=main.prepare_run):
    if pathlib.Path("fail").exists() and request.settings["run.seed"] == 0:
        raise InputError("=no such device")
    return real(request, *more)

main.prepare_run = prepare_run
runpy.run_module("tests.numpy_impl.train", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    (tmp_path / "stand_in/torch_impl").mkdir(parents=True)
    (tmp_path / "stand_in/torch_impl/__init__.py").touch()
    (tmp_path / "stand_in/torch_impl/train.py").write_text(TRAINER)
    monkeypatch.syspath_prepend(tmp_path / "stand_in")
    monkeypatch.chdir(tmp_path)
    for name in ("tokens.npy", "a,b.npy"):
        np.save(name, np.arange(2000, dtype=np.uint16) % 200)


def arguments(*words):
    common = {name: value for name, value in (TINY | {"data.train": "tokens.npy"}).items() if name not in words}
    return ["--out", OUT, "--backend=torch", *flags(common), *words]


def sweep(*words):
    return run(arguments(*words))


def table(*names):
    with Path(OUT, "sweep.csv").open() as file:
        return [tuple(row[name] for name in names) for row in csv.DictReader(file)]


def starts(name):
    return [event["kind"] for event in read_events(Path(OUT, name)) if event["kind"] in ("fresh", "resume")]


def tasks(capsys, *words):
    """The run folders of the array that `--slurm` writes, and its script."""
    assert sweep(*words, "--slurm") == 0
    script = Path(OUT, capsys.readouterr().out.strip().rstrip("'").rpartition("/")[2])
    folders = [path for path in Path(OUT).glob("run_*") if path.name in script.read_text()]
    return sorted(folders, key=lambda path: script.read_text().index(path.name)), script


def test_a_failed_run_stops_no_other_and_a_grown_grid_trains_only_what_is_missing(capsys):
    Path("fail").touch()
    assert sweep("--vary", "run.seed", "0", "1") == 1
    assert table("run.seed", "state", "reason") == [("0", "failed", "'=no such device"), ("1", "finished", "")]
    assert "failed: =no such device" in capsys.readouterr().out

    Path("fail").unlink()
    assert sweep(*RATES, "0.003", "3e-3", "--vary", "run.seed", "1", "0") == 0  # the preset's rate, twice
    assert "finished: 1 of the grid's 2 runs" in capsys.readouterr().out
    for name, seed, state, loss in table("run", "run.seed", "state", "loss"):
        assert read_config(f"{OUT}/{name}/config.toml")["run.seed"] == int(seed)
        assert (state, starts(name), float(loss)) == ("finished", ["fresh"], column(Path(OUT, name))[5])
    assert Path(OUT, "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_saves_and_starts_no_more_and_the_same_command_resumes(capsys):
    words = ["--train.steps=100000", "--vary", "run.seed", "0", "1", *RATES, "0.01"]
    variables = environment(PYTHONPATH=python_path(Path("stand_in").absolute(), ROOT))
    command = [sys.executable, "-m", "twinring", "sweep", *arguments(*words)]
    with Path("log").open("w") as log:
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, process_group=0)
    while process.poll() is None and not list(Path(OUT).glob("*/metrics.csv")):
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.wait(60) == 0 and "--vary is given twice" not in Path("log").read_text()
    (name, state, steps), second = table("run", "state", "steps")
    assert (state, second[1]) == ("stopped", "waiting")

    assert sweep("--train.steps=100000", *RATES, "0.01", f"--train.stop_at={int(steps) + 2}") == 0
    assert starts(name) == ["fresh", "resume"]
    assert column(Path(OUT, name), "step") == list(range(int(steps) + 2))


def test_an_array_task_trains_its_own_point_with_lists_and_commas_as_typed(capsys):
    lists = ["--vary", "data.train", "a,b.npy", '["a,b.npy", "tokens.npy"]', "--vary", "profile.ranks", "0,1"]
    (first, second), script = tasks(capsys, *lists)
    assert {"#SBATCH --array=0-1", "#SBATCH --requeue"} <= set(script.read_text().splitlines())
    stand_ins = {"srun": 'while [ "$1" != python ]; do shift; done; exec "$@"', "scontrol": "true"}
    for name, body in stand_ins.items():
        Path("stand_in", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("stand_in", name).chmod(0o755)
    ours = Path("stand_in").absolute()
    programs = f"{ours}:{Path(sys.executable).parent}:{os.defpath}"
    variables = environment(PYTHONPATH=python_path(ours, ROOT), PATH=programs)
    variables |= {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    subprocess.run(["bash", script], env=variables, check=True, timeout=120)

    trained = read_config(str(second / "config.toml"))
    assert trained["data.train"] == (str(Path("a,b.npy").absolute()), str(Path("tokens.npy").absolute()))
    assert trained["profile.ranks"] == (0, 1) and not Path("hacked").exists()
    assert dict(table("run", "state")) == {first.name: "waiting", second.name: "finished"}
    assert tasks(capsys, *lists)[0] == [first]


def test_a_changed_config_gets_new_runs_and_the_table_keeps_the_earlier(capsys):
    (earlier,), script = tasks(capsys, *RATES, "0.01")
    (later,), other_script = tasks(capsys, *RATES, "0.01", "--train.steps=8")
    assert earlier != later and script != other_script
    assert run(["--out", OUT]) == 0
    assert table("run", "train.steps") == [(earlier.name, "6"), (later.name, "8")]


def test_a_run_that_another_sweep_holds_is_left_to_it(capsys, monkeypatch):
    monkeypatch.setattr("common.runs.lock.WAIT_S", 0)
    (folder,), _ = tasks(capsys, *RATES, "0.01")
    other_sweep = RunLock(folder / "sweep", print)
    assert sweep(*RATES, "0.01") == 0
    other_sweep.release()
    assert table("state") == [("running",)] and not (folder / "status.json").exists()


def test_every_branch_starts_from_the_checkpoint_that_was_newest_when_the_grid_was_checked():
    parent = ROOT / "tests/backends/format_1/run"
    start = [f"--checkpoint.init_from={parent}", "--data.train=tokens.npy", "--data.seq_len=32"]
    assert run(["--out", OUT, *start, "--vary", "run.seed", "1", "2", "--slurm"]) == 0
    requests = [read_config(str(path)) for path in Path(OUT).glob("*/sweep/request.toml")]
    assert [one["checkpoint.init_from"] for one in requests] == [str(parent / "checkpoints/step_000002")] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "data.seq_len", "32", "48"], "at data.seq_len=48: .*global_batch_tokens"),
        (["--vary", "data.train", "tokens.npy", "lost.npy"], "at data.train=lost.npy: "),
        ([*RATES, "1e-3,3e-3"], "must be a number; --vary takes its values with spaces"),
        (["--vary", "schedule.max_lr=1e-3", "3e-3"], "a key and then its values"),
        (["--vary", "lr", "1"], "unknown key lr"),
        ([*RATES, "1", *RATES, "2"], "given twice"),
        ([*RATES, "1", "--schedule.max_lr=2"], "both varied and set"),
        ([*RATES, "1", "--run.dir=here"], "drop run.dir"),
        ([*RATES, *"12345678910", "--vary", "run.seed", *map(str, range(91))], "1,001 points, and the limit is 1,000"),
        ([*RATES, "1", "--slurm=stand_in/torch_impl/train.py"], "no #SBATCH line"),
        ([], "nothing to vary"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(words, message):
    with pytest.raises(InputError, match=message):
        sweep(*words)
    assert not Path(OUT).exists()


def test_a_dry_run_lists_the_points_and_writes_nothing(capsys):
    assert sweep(*RATES, "0.1", "0.2", "--dry_run") == 0
    assert "2 waiting" in capsys.readouterr().out and not Path(OUT).exists()


@pytest.mark.parametrize(("name", "message"), [("sweep.csv", "not from a sweep"), ("status.json", "is a run folder")])
def test_a_folder_that_is_in_other_use_is_refused(name, message):
    Path(OUT).mkdir()
    Path(OUT, name).write_text(json.dumps({}))
    with pytest.raises(InputError, match=message):
        sweep(*RATES, "0.1")


def test_runs_on_pairs_are_ranked_by_their_accuracy(capsys):
    sweep("--vary", "run.seed", "0", "1")
    (first,), (second,) = table("run")
    for name, figures in ((first, "0.6,0.75"), (second, "0.5,0.625")):
        Path(OUT, name, "eval.csv").write_text(f"step,val_loss,val_reward_accuracy\n2,{figures}\n")
    run(["--out", OUT])
    assert f"{first} has the highest validation reward accuracy" in capsys.readouterr().out
    assert table("val_reward_accuracy") == [("0.75",), ("0.625",)]


def test_the_chart_has_the_rates_across_and_a_curve_for_each_seed():
    losses = {("0", "0.01"): 3, ("0", "0.001"): 4, ("1", "0.01"): 5, ("1", "0.001"): 6}
    results = [
        Result("", {"run.seed": seed, "schedule.max_lr": rate}, "finished", "", 6, {"loss": loss})
        for (seed, rate), loss in losses.items()
    ]
    figure = draw_sweep(results, "loss")
    curves = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert curves == [[[0.001, 4], [0.01, 3]], [[0.001, 6], [0.01, 5]]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["run.seed=0", "run.seed=1"]

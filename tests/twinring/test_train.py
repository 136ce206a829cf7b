"""The loop's side of the interface needs no framework, so most of these run on the NumPy backend."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest

import twinring
from common.runs.run_folder import current_status
from tests.support import TINY, column, environment

pytestmark = pytest.mark.slow
SETTINGS = {name: value for name, value in TINY.items() if name != "config"} | {"run.dir": "run"}
ENDLESS = {"train.steps": 1_000_000, "checkpoint.every": 1_000_000}


@pytest.fixture(autouse=True)
def on_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("twinring._training.backend_named", lambda name: name or "tests.numpy")


def traces():
    me = psutil.Process()
    return [*map(signal.getsignal, signal.valid_signals())], threading.enumerate(), me.children(True), me.num_fds()


def test_rows_arrive_here_true_stops_the_run_and_nothing_is_left_behind(tmp_path, capsys):
    gc.collect()  # what earlier tests have left may hold files
    config, rows, before = twinring.load_config(None, SETTINGS | ENDLESS | {"parallel.cp": 2}), [], traces()
    first = twinring.train(config, on_step=lambda row: rows.append(row) or row["step"] == 3)
    assert (first.run_dir, first.state) == (tmp_path / "run", "stopped") and first.step > 3
    assert "for the calling program" in capsys.readouterr().out  # as a notebook would show it
    shorter = replace(config, train=replace(config.train, stop_at=first.step + 2))
    second = twinring.train(shorter, on_step=lambda row: rows.append(row) or 80, quiet=True)
    assert second.step == first.step + 2 and capsys.readouterr().out == "" and traces() == before
    for name in ("step", "loss", "tokens"):
        assert [row[name] for row in rows] == column("run", name)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_the_callback_is_raised_once_the_run_has_saved(tmp_path, error):
    def fail(row):
        raise error

    with pytest.raises(error):
        twinring.train(twinring.load_config(None, SETTINGS | ENDLESS), on_step=fail)
    status = current_status(tmp_path / "run")
    assert (status["state"], status["last_checkpoint"]) == ("stopped", len(column("run")))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_caller_that_is_ended_loses_no_step(tmp_path, number):
    program = f"""
import os, twinring, twinring._training as training
training.backend_named = lambda name: "tests.numpy"
config = twinring.load_config(None, {SETTINGS | ENDLESS})
twinring.train(config, on_step=lambda row: os.kill(os.getpid(), {int(number)}))
"""
    assert subprocess.run([sys.executable, "-c", program], env=environment(TMPDIR=tmp_path)).returncode == -number
    for _ in range(600):
        if (status := current_status(tmp_path / "run"))["state"] != "running":
            break
        time.sleep(0.05)
    assert (status["state"], status["last_checkpoint"]) == ("stopped", len(column("run")))


def test_a_branch_takes_from_its_checkpoint_all_that_was_not_asked_for():
    twinring.train(twinring.load_config("demo", SETTINGS | {"optim.beta2": 0.5, "train.stop_at": 2}))
    config = twinring.load_config(None, {"checkpoint.resume_from": "run", "run.dir": "branch"})
    assert (config.model.d_model, config.optim.beta2) == (32, 0.5)
    assert twinring.train(config).state == "finished" and column("branch", "step") == [2, 3, 4, 5]
    assert twinring.train(config) == twinring.train(config)  # and trains nothing


def test_bad_input_is_one_exception_wherever_it_is_found():
    with pytest.raises(twinring.InputError, match=r"did you mean train\.steps"):
        twinring.load_config("demo", {"train.stepz": 1})
    with pytest.raises(twinring.InputError, match="absent"):
        twinring.train(twinring.load_config(None, SETTINGS | {"data.train": "absent"}))
    assert not os.listdir()  # noqa: PTH208

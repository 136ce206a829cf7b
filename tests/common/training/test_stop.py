import signal
from types import SimpleNamespace

import pytest

from common.training import stop as stopping
from common.training.stop import END_TIME, TIME_LIMIT, StopRequests
from tests.jobs import ENDLESS, PAIR, finish, job, read, steps_done, under_srun
from tests.support import TINY, column


def test_a_stop_file_is_obeyed_once(tmp_path):
    (tmp_path / "STOP").touch()
    assert [StopRequests().reason(tmp_path, None, 1) for _ in range(2)] == ["the file STOP", None]


def test_a_run_stops_before_the_step_that_would_pass_its_time_limit():
    day_minutes, stop = 24 * 60, StopRequests()
    assert stop.reason(None, day_minutes, step_s=1) is None
    assert stop.reason(None, day_minutes, step_s=60 * day_minutes) == "train.max_minutes=1440"


@pytest.mark.parametrize(
    ("job_s", "step_s", "save_s", "steps"),
    [
        pytest.param(86_400, 2000, 0, 42, id="steps longer than the signal's notice"),
        pytest.param(86_400, 2000, 1500, 40, id="a slow save"),
        pytest.param(205, 10, 0, 17, id="a job shorter than that notice"),
        pytest.param(3000, 2000, 0, 1, id="room for one step"),
        pytest.param(0, 10, 0, 1, id="never no step at all"),
    ],
)
def test_a_job_stops_while_a_step_and_a_save_still_fit(job_s, step_s, save_s, steps, monkeypatch):
    clock = SimpleNamespace(time=lambda: 1000 + done * step_s, create_time=lambda: 1000)
    monkeypatch.setattr(stopping, "time", clock)
    monkeypatch.setattr(stopping, "psutil", SimpleNamespace(Process=lambda: clock))
    monkeypatch.setenv(END_TIME, str(1000 + job_s))
    stop, done = StopRequests(), 0
    while not (reason := stop.reason(None, None, step_s if done > 1 else 0, save_s)):
        done += 1
    assert (reason, done) == (TIME_LIMIT, steps)


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
@pytest.mark.parametrize(
    ("backend", "cause", "rank"),
    [("torch", "SIGTERM", 1), ("numpy", "SIGUSR1", 0), ("numpy", "the file STOP", None), ("jax", "SIGUSR1", 1)],
)
def test_word_to_one_rank_makes_all_save_on_the_same_step(backend, cause, rank, tmp_path):
    with job(backend, tmp_path, PAIR | ENDLESS, variables=under_srun) as ranks:
        ranks.wait_until(lambda: steps_done(tmp_path) > 2)
        if rank is None:
            (tmp_path / "STOP").touch()
        else:
            ranks.processes[rank].send_signal(signal.Signals[cause])
        assert ranks.statuses() == [0, 0], ranks.log()
    status, steps = read(tmp_path, "status.json"), steps_done(tmp_path)
    assert (status["state"], status["reason"], status["last_checkpoint"]) == ("stopped", cause, steps)
    assert read(tmp_path, f"checkpoints/step_{steps:06d}/manifest.json")["state"]["step"] == steps


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_a_run_that_met_its_time_limit_goes_on_as_if_unbroken(tmp_path):
    finish("numpy", tmp_path / "whole", TINY)
    assert "for train.max_minutes" in finish("numpy", tmp_path / "broken", TINY | {"train.max_minutes": 1e-6})
    finish("numpy", tmp_path / "broken", TINY | {"train.max_minutes": 60})
    assert column(tmp_path / "broken") == column(tmp_path / "whole")

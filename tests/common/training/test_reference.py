"""The reference of preference tuning through stops, branches and moves. The NumPy backend trains, and really scores."""

import math
import shutil
import tomllib
from functools import partial

import pytest

from common.checkpoints.reference import REFERENCE
from common.runs.run_folder import read_events
from common.training.stop import StopRequests
from tests.chats import write_records
from tests.support import column, run_forked, train
from twinring import load_config

pytestmark = pytest.mark.slow
twinring = partial(run_forked, "twinring")


def prepared(prefix, numbers):
    records = [{"prompt": f"{n:03} is it so? Do tell: ", "chosen": "y", "rejected": "no"} for n in numbers]
    twinring(
        "prepare", write_records(prefix.with_suffix(".jsonl"), records), "--chat", "--out", prefix, "--tokenizer=bytes"
    )
    return prefix


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A window holds one pair, and a step four."""
    folder = tmp_path_factory.mktemp("pairs")
    return {"data.train": prepared(folder / "train", range(100)), "data.val": prepared(folder / "val", range(100, 103))}


@pytest.fixture
def job(shards, tmp_path):
    train("numpy", tmp_path / "base", {"train.steps": 3})
    return shards | {"checkpoint.init_from": tmp_path / "base", "schedule.kind": "constant", "eval.every": 2}


def scored(run):
    """The pairs, at each start that had any to score."""
    events = (event["text"] for event in read_events(run) if event["kind"] == "reference")
    return [int(text.split()[3]) // 2 for text in events]


def margins(run):
    return dict(zip(column(run, "step", "eval.csv"), column(run, "val_reward_margin", "eval.csv"), strict=True))


def test_it_is_scored_once_and_travels_with_every_checkpoint(job, tmp_path):
    job |= {"train.steps": 14}
    train("numpy", tmp_path / "whole", job)
    train("numpy", tmp_path / "run", job | {"train.stop_at": 4})
    twinring("export", tmp_path / "run", tmp_path / "portable", "--with_optimizer")
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "run" / REFERENCE).unlink()
    train("numpy", tmp_path / "run", job | {"train.steps": 30, "data.seq_len": 32})
    train("numpy", tmp_path / "branch", job | {"checkpoint.resume_from": tmp_path / "portable"})
    assert scored(tmp_path / "run") == [103]
    assert scored(tmp_path / "branch") == []
    assert column(tmp_path / "whole", "val_loss", "eval.csv")[0] == pytest.approx(math.log(2))
    assert margins(tmp_path / "run")[14] == margins(tmp_path / "branch")[14] == margins(tmp_path / "whole")[14] != 0


def test_a_short_run_scores_only_its_own_pairs_and_a_longer_one_goes_back_to_the_first_weights(job, shards, tmp_path):
    other_val = {"data.val": prepared(tmp_path / "other", range(200, 202)), "train.steps": 8}
    train("numpy", tmp_path / "whole", job | other_val)
    train("numpy", tmp_path / "run", job | {"train.steps": 4})
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "checkpoint.base" in train("numpy", tmp_path / "run", job | other_val, status=2)
    train("numpy", tmp_path / "another", {"train.steps": 3, "run.seed": 1})
    refusal = train("numpy", tmp_path / "run", job | other_val | {"checkpoint.base": tmp_path / "another"}, status=2)
    assert "have changed" in refusal
    train("numpy", tmp_path / "run", job | other_val | {"checkpoint.base": tmp_path / "moved"})
    assert scored(tmp_path / "run") == [16 + 3, 16 + 2]
    assert column(tmp_path / "run") == column(tmp_path / "whole")
    assert margins(tmp_path / "run")[8] == margins(tmp_path / "whole")[8]


def test_a_plugin_meets_a_shared_prompt_only_if_that_was_asked_with_it_and_a_hybrid_never(job, tmp_path):
    def shares(source, settings):
        return load_config(source, {name: str(value) for name, value in settings.items()}).data.share_prompts

    train("numpy", tmp_path / "run", job | {"train.stop_at": 0})
    plugin, branch = {"run.plugins": tmp_path / "mixer.py"}, {"checkpoint.resume_from": tmp_path / "run"}
    assert shares(None, branch) and shares(None, branch | plugin | {"data.share_prompts": True})
    assert not (shares(None, job | plugin) or shares(None, branch | plugin))
    assert not shares(tmp_path / "run/config.toml", plugin)
    scratch = {"data.train": job["data.train"]}
    assert shares(None, scratch) and not shares(None, scratch | {"model.delta_layers": "1,0"})


def stop_at_the_third_question():
    answers = iter([None, None])
    StopRequests.reason = lambda *_: next(answers, "SIGTERM")


def test_a_start_that_is_stopped_while_it_scores_keeps_what_it_has(job, tmp_path):
    assert "SIGTERM" in train("numpy", tmp_path / "run", job, before=stop_at_the_third_question)
    train("numpy", tmp_path / "run", job)
    assert scored(tmp_path / "run") == [6, 21]
    assert margins(tmp_path / "run")[0] == pytest.approx(0, abs=1e-6)


def test_what_another_model_scored_in_this_folder_is_not_used(job, tmp_path):
    train("numpy", tmp_path / "run", job, before=stop_at_the_third_question)
    train("numpy", tmp_path / "another", {"train.steps": 3, "run.seed": 1})
    train("numpy", tmp_path / "run", job | {"checkpoint.init_from": tmp_path / "another"})
    assert scored(tmp_path / "run") == [6, 27]


def test_a_relative_start_that_is_gone_before_the_first_save_is_not_taken_for_a_hub_name(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    source = (tmp_path / "base").rename(tmp_path / "runs/a")
    job |= {"checkpoint.init_from": "runs/a", "train.steps": 4}
    train("numpy", tmp_path / "run", job, before=stop_at_the_third_question)
    source.rename(tmp_path / "moved")
    train("numpy", tmp_path / "run", job)
    other_val = {"data.val": prepared(tmp_path / "other", range(200, 202)), "train.steps": 8}
    train("numpy", tmp_path / "run", job | other_val | {"checkpoint.base": tmp_path / "moved"})
    assert scored(tmp_path / "run")[-1] == 2
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["checkpoint"]["init_from"] == str(source)


def test_a_run_that_turns_to_pairs_takes_its_own_weights_as_the_reference(shards, tmp_path):
    train("numpy", tmp_path / "run", {"train.stop_at": 3})
    train(
        "numpy",
        tmp_path / "run",
        shards | {"data.restart": True, "eval.every": 1, "schedule.max_lr": 0, "schedule.min_lr": 0},
    )
    assert scored(tmp_path / "run") == [103]
    assert margins(tmp_path / "run")[4] == pytest.approx(0, abs=1e-6)


def fail_at_step_three():
    from tests.numpy_impl.backend import NumpyBackend, StepResult

    step, calls = NumpyBackend.train_step, iter(range(100))
    NumpyBackend.train_step = lambda *given: (
        StepResult({"loss": math.nan}, 0, False) if next(calls) == 3 else step(*given)
    )


def test_a_rollback_scores_the_pairs_that_it_moves_on_to(job, tmp_path):
    job |= {"guard.max_skipped": 1, "checkpoint.every": 2, "schedule.max_lr": 0.01}
    train("numpy", tmp_path / "run", job, before=fail_at_step_three)
    assert scored(tmp_path / "run") == [24 + 3, 8]
    assert margins(tmp_path / "run")[4] != pytest.approx(0, abs=1e-4)  # the run's own weights are back
    assert column(tmp_path / "run")[2] < column(tmp_path / "run")[0]

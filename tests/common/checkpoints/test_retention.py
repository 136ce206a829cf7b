import shutil

import pytest

from common.checkpoints.catalog import list_checkpoints
from common.checkpoints.manifest import read_manifest
from tests.support import column, train

pytestmark = pytest.mark.slow


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_newest_the_milestones_and_the_weights_only_saves_stay(tmp_path):
    saving = {"checkpoint.every": 1, "checkpoint.keep": 2, "checkpoint.keep_every": 3, "checkpoint.weights_every": 4}
    train("numpy", tmp_path, saving | {"train.steps": 8})
    assert names(tmp_path / "checkpoints") == ["step_000003", "step_000006", "step_000007", "step_000008"]
    assert names(tmp_path / "weights_only") == ["step_000004", "step_000008"]
    assert names(tmp_path / "weights_only/step_000004") == ["manifest.json", "tokenizer", "weights"]


def test_the_best_outlives_retention_and_every_rank_agrees_on_it(tmp_path):
    overshoot = {"schedule.max_lr": 5, "schedule.warmup_steps": 6, "schedule.kind": "constant", "parallel.dp": 2}
    validating = {"data.val": "builtin:stdlib-val", "eval.every": 1, "eval.batches": 1}
    train("numpy", tmp_path, overshoot | validating | {"checkpoint.best": True, "checkpoint.keep": 1})
    losses = column(tmp_path, "val_loss", "eval.csv")
    best = 1 + losses.index(min(losses))
    assert best < 6
    assert names(tmp_path / "checkpoints") == ["best", f"step_{best:06d}", "step_000006"]
    assert read_manifest(tmp_path / "checkpoints/best").step == best


def test_only_what_the_run_itself_wrote_is_removed(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    saving = {"checkpoint.every": 2, "checkpoint.keep": 1}
    train("numpy", other, {"train.stop_at": 1})
    train("numpy", run, saving | {"train.stop_at": 2})
    shutil.copytree(other / "checkpoints/step_000001", run / "checkpoints/step_000001")
    (run / "checkpoints/step_000002/notes.txt").write_text("mine")
    train("numpy", run, saving)
    assert [path.name for path in list_checkpoints(run)] == ["step_000006", "step_000002", "step_000001"]


def test_every_zero_saves_nothing(tmp_path):
    train("numpy", tmp_path, {"checkpoint.every": 0})
    assert len(column(tmp_path)) == 6 and not list_checkpoints(tmp_path)

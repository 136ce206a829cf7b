"""What a second start makes of a stored run. The backend plays no part, so these use NumPy's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from common.checkpoints.manifest import read_manifest
from tests.support import column, run_forked, run_module, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resume")]
LONGER = {"train.steps": 10, "schedule.warmup_steps": 3, "schedule.decay_fraction": 0.5, "checkpoint.every": 2}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    train("numpy", folder / "whole", LONGER)
    train("numpy", folder / "stopped", LONGER | {"train.stop_at": 4})
    return folder


@pytest.fixture
def run(stored, tmp_path):
    """With checkpoints 2 and 4."""
    return Path(shutil.copytree(stored / "stopped", tmp_path / "run"))


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def branch(run, folder, *arguments, status=0):
    arguments = (f"--checkpoint.resume_from={run}", f"--run.dir={folder}", *arguments)
    return run_forked("tests.numpy_impl.train", *arguments, status=status)


def test_stops_inside_warm_up_and_decay_change_nothing(stored, tmp_path):
    for stop_at in (1, 7, "none"):
        train("numpy", tmp_path, LONGER | {"train.stop_at": stop_at})
    for name in ("step", "loss", "lr", "grad_norm", "tokens"):
        assert column(tmp_path, name) == column(stored / "whole", name)
    assert "trained nothing" in train("numpy", tmp_path, LONGER)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {"missing": Path.unlink, "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]), "altered": flip_a_bit}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["moments/__0_0.distcp", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_set_aside(stored, run, name, damage):
    DAMAGE[damage](run / "checkpoints/step_000004" / name)
    assert f"step_000004/{name}" in train("numpy", run, LONGER)
    assert (run / "checkpoints/damaged_step_000004/weights").is_dir()
    assert column(run) == column(stored / "whole")


def test_without_a_sound_checkpoint_only_an_explicit_request_drops_the_moments(stored, run, tmp_path):
    for path in run.glob("checkpoints/*/moments/__0_0.distcp"):
        path.unlink()
    before = content(run)
    assert "--checkpoint.reset_optimizer" in train("numpy", run, LONGER, status=2)
    assert "moments/__0_0.distcp is missing" in run_module("common", "inspect", run, status=2)
    assert "expect the loss to jump" in branch(run, tmp_path / "reset", "--checkpoint.reset_optimizer")
    assert column(tmp_path / "reset")[0] == column(stored / "whole")[4]
    assert column(tmp_path / "reset")[1] != column(stored / "whole")[5]
    assert content(run) == before


def test_a_run_that_has_lost_its_checkpoints_does_not_start_over(run):
    shutil.rmtree(run / "checkpoints")
    assert "had a checkpoint at step 4" in train("numpy", run, LONGER, status=2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.ffn_hidden": 64}, "model.ffn_hidden=64, but the weights"),
        ({"data.train": "builtin:stdlib-val"}, "add --data.restart"),
        ({"checkpoint.init_from": "Qwen/Qwen3-0.6B"}, "started without checkpoint.init_from"),
    ],
)
def test_a_refused_resume_changes_nothing(run, change, words):
    before = content(run)
    assert words in train("numpy", run, LONGER | change, status=2)
    assert content(run) == before


def test_changed_settings_are_listed_and_changed_past_rates_are_warned_of(run):
    printed = train("numpy", run, LONGER | {"schedule.max_lr": 1e-3})
    assert "schedule.max_lr: 0.003 -> 0.001" in printed and "the schedule has changed for past steps" in printed


def test_new_data_restarts_once_though_the_command_is_repeated(run, tmp_path):
    np.save(tmp_path / "new.npy", np.random.default_rng(0).integers(0, 256, 5000, dtype=np.uint16))
    restart = LONGER | {"data.train": tmp_path / "new.npy", "data.restart": True}
    requeued = shutil.copytree(run, tmp_path / "requeued")
    train("numpy", run, restart)
    assert "from its beginning" in train("numpy", requeued, restart | {"train.stop_at": 6})
    assert "from its beginning" not in train("numpy", requeued, restart)
    assert column(requeued) == column(run)


def test_one_command_extends_the_context_and_leaves_the_parent_alone(run, tmp_path):
    before, child = content(run), tmp_path / "longer"
    extension = ["--data.seq_len=64", "--rope.scaling=yarn", "--rope.factor=2", "--rope.original_context=32"]
    extension += ["--schedule.rewarmup_steps=2", "--schedule.rewarmup_peak=0.5", "--data.val=builtin:stdlib-val"]
    assert "data.seq_len: 32 -> 64" in branch(run, child, *extension, "--train.stop_at=5")
    branch(run, child, *extension)
    rates = column(child, "lr")
    assert [*rates[:2], rates[-1]] == pytest.approx([7.5e-4, 1.5e-3, 3e-4])
    assert column(child, "step", "eval.csv") == [4, 10]
    assert read_manifest(child / "checkpoints/step_000010").parent == str(run / "checkpoints/step_000004")
    assert content(run) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(run):
    path = run / "checkpoints/step_000004/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "format version 99" in train("numpy", run, LONGER, status=2)
    assert path.exists()


def test_inspect_verifies_a_run_without_either_framework(run, tmp_path):
    for name in ("torch", "jax"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    printed = run_module("common", "inspect", run, cwd=tmp_path)
    assert printed.count("all checksums match") == 2 and "step 4 of 10" in printed

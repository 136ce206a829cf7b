"""The expected losses come from an undisturbed run on data from which the bad stretch was cut."""

import math
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from common.checkpoints.catalog import list_checkpoints
from common.runs.run_folder import read_events
from experiments.helpers.harness import flags
from tests.jobs import PAIR, finish, read
from tests.saboteur import POISON, at_step, nan_on_poison
from tests.stored_models import save_llama
from tests.support import TINY, column, run_forked

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jobs")]
BATCH = TINY["train.global_batch_tokens"]


def data(path, poisoned=(), noisy=(), without=()):
    """Batches that differ but are easy to learn. All begin with one token, so any can follow any."""
    generator = np.random.default_rng(0)
    batches = generator.integers(0, 3, (40, BATCH)).astype(np.uint16)
    batches[list(noisy)] = generator.integers(3, 256, (len(noisy), BATCH))
    batches[list(poisoned), 5], batches[:, 0] = POISON, 0
    np.save(path, np.delete(batches, list(without), axis=0).ravel())
    return {"data.train": path, "data.shuffle": False, "train.steps": 8, "checkpoint.every": 2}


def events(run, kind):
    return [event["step"] for event in read_events(run) if event["kind"] == kind]


@pytest.mark.parametrize("backend", ["torch", pytest.param("jax", marks=pytest.mark.thorough)])
def test_nan_on_one_rank_is_skipped_by_all_and_a_run_of_them_is_rolled_back(backend, tmp_path):
    settings, run = PAIR | {"schedule.kind": "constant", "schedule.warmup_steps": 0}, tmp_path / "run"
    bad = data(tmp_path / "bad.npy", poisoned=[1, 5, 6, 7])
    log = finish(backend, run, settings | bad, sabotage={1: "nan_on_poison"})
    assert (events(run, "skip"), events(run, "rollback")) == ([1, 5, 6, 7], [4]), log
    clean = data(tmp_path / "clean.npy", without=[1, 4, 5, 6, 7]) | {"train.steps": 7, "checkpoint.every": 0}
    finish(backend, tmp_path / "clean", settings | clean)
    losses = column(run)
    assert math.isnan(losses.pop(1))
    assert losses == column(tmp_path / "clean")


def test_a_spike_is_rolled_back_in_the_same_way_with_or_without_a_stop_between(tmp_path):
    easy = {"train.steps": 16, "schedule.max_lr": 0.03, "checkpoint.every": 4}
    settings = TINY | data(tmp_path / "bad.npy", noisy=[13]) | easy | {"guard.spike_ratio": 2, "guard.spike_window": 5}
    finish("numpy", tmp_path / "run", settings)
    finish("numpy", tmp_path / "stopped", settings | {"train.stop_at": 12})
    finish("numpy", tmp_path / "stopped", settings)
    finish("numpy", tmp_path / "clean", TINY | data(tmp_path / "clean.npy", without=[12, 13]) | easy)
    assert events(tmp_path / "run", "rollback") == [12]
    assert column(tmp_path / "run") == column(tmp_path / "stopped") == column(tmp_path / "clean")


@pytest.mark.parametrize(("every", "poisoned", "target"), [(0, [2, 3, 4], 0), (4, [2, 3, 4], 0), (1, [4, 5, 6], 5)])
def test_with_no_earlier_save_it_returns_to_the_start_only_if_that_is_near(every, poisoned, target, tmp_path):
    settings = TINY | data(tmp_path / "bad.npy", poisoned) | {"checkpoint.every": every}
    finish("numpy", tmp_path / "run", settings, sabotage={0: "nan_on_poison"})
    assert events(tmp_path / "run", "rollback") == [target]
    assert column(tmp_path / "run", "step") == list(range(8))
    assert all(map(math.isfinite, column(tmp_path / "run")[target:]))


def test_a_run_gives_up_after_its_last_rollback_and_says_so_once(tmp_path):
    run, settings = tmp_path / "run", PAIR | data(tmp_path / "bad.npy", range(3, 40)) | {"guard.max_rollbacks": 2}
    log = finish("numpy", run, settings, status=1, sabotage={1: "nan_on_poison"})
    assert log.count("guard.max_rollbacks=2 is used up") == 1 and "Traceback" not in log
    assert len(events(run, "rollback")) == 2 and list_checkpoints(run)
    assert read(run, "status.json")["state"] == "failed" and not (run / "hang_report.json").exists()


def change_the_embedding(file):
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + 1
    save_file(tensors, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)


def poison_and_change(file):
    nan_on_poison()
    at_step(1, partial(change_the_embedding, file))


@pytest.mark.parametrize("every", [0, 2], ids=["to the start", "to a checkpoint"])
def test_a_rollback_refuses_frozen_weights_that_have_changed_meanwhile(every, tmp_path):
    save_llama(base := tmp_path / "base")
    settings = {name: value for name, value in TINY.items() if not name.startswith(("config", "model."))}
    settings |= data(tmp_path / "bad.npy", [3, 4, 5]) | {"checkpoint.every": every, "run.dir": tmp_path / "run"}
    settings |= {"checkpoint.init_from": base, "train.freeze": "embed"}
    harm = partial(poison_and_change, base / "model.safetensors")
    assert f"base {base} has changed" in run_forked("tests.numpy_impl.train", *flags(settings), status=2, before=harm)

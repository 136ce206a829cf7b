"""Through the commands, with two sources in which no two windows are alike."""

import json

import numpy as np
import pytest

from common.config.build import load_config
from common.errors import InputError
from tests.support import column, run_forked, train

pytestmark = pytest.mark.slow
PHASES = [{"step": 2, "weights": [1, 3]}, {"step": 4, "global_batch_tokens": 256, "weights": [0, 1]}]


@pytest.fixture
def mixture(tmp_path):
    generator = np.random.default_rng(0)
    for name, low in (("low", 0), ("high", 128)):
        np.save(tmp_path / f"{name}.npy", generator.integers(low, low + 128, 30 * 32 + 1).astype(np.uint16))
    return {"data.train": json.dumps([f"{tmp_path}/low.npy", f"{tmp_path}/high.npy"]), "data.weights": "3,1"}


def high_rows_by_step(run):
    steps = []
    for step in range(6):
        run_forked("common", "batch", run, f"--step={step}", f"--out={run / 'batch.npz'}")
        steps.append(np.load(run / "batch.npz")["inputs"])
    rows = np.concatenate(steps)
    assert len(np.unique(rows, axis=0)) == len(rows), "a window repeats"
    return [(int((rows[:, 0] >= 128).sum()), len(rows)) for rows in steps]


def test_phases_change_the_mixture_and_the_batch_wherever_the_run_stops(mixture, tmp_path):
    settings = mixture | {"train.phases": json.dumps(PHASES)}
    printed = train("numpy", tmp_path / "whole", settings)
    assert "steps 4 to 5: 100.0%, 512 tokens, 0.533 epochs" in printed and "1,024 tokens in all" in printed
    assert "steps 2 to 3: 25.0%, 64 tokens, 0.0667 epochs" in train(
        "numpy", tmp_path / "no", settings | {"dry_run": True}
    )
    for stop in (2, 3, 5, "none"):
        train("numpy", tmp_path / "run", settings | {"train.stop_at": stop})
    assert column(tmp_path / "run") == column(tmp_path / "whole")
    assert column(tmp_path / "run", "tokens") == [128, 256, 384, 512, 768, 1024]
    assert high_rows_by_step(tmp_path / "run") == [(1, 4), (1, 4), (3, 4), (3, 4), (8, 8), (8, 8)]
    assert load_config(str(tmp_path / "run/config.toml")).train.phases[1]["weights"] == (0, 1)


def test_new_weights_at_a_resume_go_on_in_every_source(mixture, tmp_path):
    train("numpy", tmp_path / "run", mixture | {"train.stop_at": 2})
    printed = train("numpy", tmp_path / "run", mixture | {"data.weights": "1,3", "train.stop_at": 4})
    assert "every source goes on from where it was" in printed
    train("numpy", tmp_path / "run", mixture | {"data.weights": "1,1"})
    assert high_rows_by_step(tmp_path / "run") == [(1, 4), (1, 4), (3, 4), (3, 4), (2, 4), (2, 4)]


def test_epochs_count_the_phases_batches(mixture, tmp_path):
    flags = [f"--{name}={value}" for name, value in mixture.items()]
    phases = '--train.phases=[{"step": 5, "global_batch_tokens": 256}]'
    sizes = ["--data.seq_len=32", "--train.global_batch_tokens=128", "--schedule.warmup_steps=0", "--data.val=none"]
    printed = run_forked("tests.numpy_impl.train", *flags, *sizes, phases, "--train.epochs=1", "--dry_run")
    assert "over 10 steps" in printed  # 5 x 4 + 5 x 8 windows


@pytest.mark.parametrize(
    ("phases", "words"),
    [
        ('[{"step": 3}]', "must be a list, each a table"),
        ("[{step: 3}]", "must be a list, each a table"),
        ("[" * 100_000, "must be a list, each a table"),
        ('[{"step": 3, "lr": 1}]', "has lr; a phase takes only"),
        ('[{"step": -1, "weights": [1, 1]}]', "step=-1 must be at least 0"),
        ('[{"step": 3, "weights": [1]}]', "1 weight at step 3, and data.weights has 2"),
        ('[{"step": 3, "weights": [0, 0]}]', "are all 0"),
        ('[{"step": 3, "global_batch_tokens": 3000}]', "try 2048 or 4096"),
        ('[{"step": 3, "weights": [1, 2]}, {"step": 3, "weights": [2, 1]}]', "by rising step"),
    ],
    ids=range(9),
)
def test_a_bad_phase_is_refused_with_its_cause(phases, words):
    with pytest.raises(InputError, match=words):
        load_config(None, {"data.weights": "1,1", "train.phases": phases})

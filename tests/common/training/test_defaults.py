"""What the user leaves unsaid follows from the run, and a stored run keeps it. On the NumPy backend."""

import json
import shutil
import tomllib

import numpy as np
import pytest

import twinring
from common.checkpoints.catalog import list_checkpoints, step_of
from common.runs.run_folder import read_events
from experiments.helpers.harness import flags
from tests.chats import chat_tokenizer, turns, write_records
from tests.stored_models import save_llama
from tests.support import TINY, column, run_forked, train

SMALL = {"run.device": "cpu", "data.seq_len": 32}


def start(run, settings, status=0):
    """With no preset, and so with the defaults."""
    return run_forked("tests.numpy_impl.train", *flags(SMALL | {"run.dir": run} | settings), status=status)


def recorded(run):
    sections = tomllib.loads((run / "config.toml").read_text())
    return {f"{section}.{name}": value for section, keys in sections.items() for name, value in keys.items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_llama(folder)
    chat_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def chats(base, tmp_path_factory):
    """Seven conversations, each of which fills a window of 32, and has an answer of 7 tokens and its end."""
    folder = tmp_path_factory.mktemp("chats")
    records = write_records(folder / "in.jsonl", [{"messages": turns("Hi", f"At {n}:00")} for n in range(7)])
    run_forked("common", "prepare", records, "--chat", f"--tokenizer={base}", f"--out={folder / 'data'}", "--workers=1")
    return folder / "data"


def tokens_with_a_spike(path, steps, spike):
    tokens = np.full(steps * 128 + 1, 7, np.uint16)
    tokens[spike * 128 : (spike + 1) * 128] = np.random.default_rng(0).integers(0, 256, 128)
    np.save(path, tokens)
    return {"data.train": path, "data.shuffle": False, "guard.spike_ratio": 1.5, "guard.spike_window": 3}


@pytest.mark.parametrize(
    ("asked", "rate"),
    [({}, 2e-5), ({"lora.rank": 4}, 2e-4), ({"schedule.max_lr": 1e-3}, 1e-3), ({"checkpoint.init_from": None}, 6e-4)],
)
def test_the_rate_follows_where_the_run_starts(base, tmp_path, asked, rate):
    (tmp_path / "empty.toml").touch()
    config = twinring.load_config(tmp_path / "empty.toml", {"checkpoint.init_from": str(base)} | asked)
    assert config.schedule.max_lr == rate


@pytest.mark.parametrize(("stated", "taken"), [(0.02, 0.02), (0.9, 0.01)])
def test_the_balance_weight_is_the_sources_unless_it_would_outweigh_the_loss(tmp_path, stated, taken):
    save_llama(tmp_path, "Mixtral", num_local_experts=2, router_aux_loss_coef=stated)
    assert twinring.load_config(None, {"checkpoint.init_from": str(tmp_path)}).loss.balance_weight == taken


@pytest.mark.parametrize(
    ("name", "asked", "batch", "warmup"),
    [
        (None, {"data.seq_len": 131072, "parallel.cp": 8}, 131072, 100),
        (None, {"data.seq_len": 3000, "parallel.dp": 4, "train.steps": 22}, 72000, 2),
        ("demo", {"train.steps": 8, "data.seq_len": 1024}, 4096, 0),
        ("demo", {"train.steps": 20}, 2048, 10),
        ("llama_1b_stage1_16k", {"train.steps": 50}, 524288, 5),
    ],
)
def test_the_batch_and_the_warm_up_follow_the_run(base, name, asked, batch, warmup):
    config = twinring.load_config(name, asked | ({} if name else {"checkpoint.init_from": str(base)}))
    assert (config.train.global_batch_tokens, config.schedule.warmup_steps) == (batch, warmup)


@pytest.mark.parametrize(
    ("asked", "remedy"),
    [
        ({"train.steps": 8, "schedule.warmup_steps": 10}, "--schedule.warmup_steps=0"),
        ({"data.seq_len": 1024, "train.global_batch_tokens": 2048}, "try 4096"),
        ({"parallel.dp": 4}, "try 4096"),
    ],
)
def test_what_the_user_says_stands_and_a_mesh_never_changes_a_presets_batch(asked, remedy):
    with pytest.raises(twinring.InputError, match=remedy):
        twinring.load_config("demo", asked)


@pytest.mark.slow
def test_a_preset_that_gave_way_does_not_return_at_a_resume(tmp_path):
    short = {"config": "demo", "data.seq_len": 1024, "train.steps": 3, "parallel.cp": 1, "data.val": "none"}
    start(tmp_path, short | {"train.stop_at": 1})
    assert "warning" not in start(tmp_path, short | {"train.steps": 40, "train.stop_at": 2, "schedule.decay_steps": 1})
    assert (recorded(tmp_path)["train.global_batch_tokens"], recorded(tmp_path)["schedule.warmup_steps"]) == (4096, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "by_step"), [({}, [8] * 21), ({"train.global_batch_tokens": 256}, [64, 64, 40])])
def test_conversations_get_three_epochs_and_not_a_target_more(base, chats, tmp_path, batch, by_step):
    job = {"checkpoint.init_from": base, "data.train": chats} | batch
    assert f"over {len(by_step)} steps" in start(tmp_path / "run", job | {"dry_run": True})
    assert "reads 3 epochs" in start(tmp_path / "run", job)
    assert column(tmp_path / "run", "target_tokens") == by_step
    start(tmp_path / "run", job | {"train.epochs": 4})
    assert sum(column(tmp_path / "run", "target_tokens")) == 4 * 7 * 8


@pytest.mark.slow
def test_epochs_come_to_the_same_run_after_a_rollback_and_a_resume(tmp_path):
    job = tokens_with_a_spike(tmp_path / "tokens.npy", 20, 9) | {"train.epochs": 0.99, "checkpoint.every": 4}
    job = {name: value for name, value in (TINY | job).items() if name != "train.steps"} | {"schedule.max_lr": 0.05}
    start(tmp_path / "unbroken", job)
    start(tmp_path / "run", job | {"train.stop_at": 14})
    start(tmp_path / "run", job)
    assert [event["step"] for event in read_events(tmp_path / "run") if event["kind"] == "rollback"] == [8]
    assert column(tmp_path / "run", "target_tokens") == [128] * 19 + [96]
    assert column(tmp_path / "run") == column(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_fresh_order_does_not_begin_the_epochs_again(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1025, dtype=np.uint16) % 256)
    job = {name: value for name, value in TINY.items() if name != "train.steps"}
    job |= {"data.train": tmp_path / "tokens.npy", "train.epochs": 1}
    start(tmp_path / "run", job | {"train.stop_at": 3})
    assert "fresh order" in start(tmp_path / "run", job | {"data.seq_len": 64})
    assert sum(column(tmp_path / "run", "target_tokens")) == 1024


@pytest.mark.slow
def test_validation_scores_the_same_text_at_any_batch_unless_asked_for_batches(tmp_path):
    save_llama(tmp_path / "base")
    job = {"checkpoint.init_from": tmp_path / "base", "data.train": "builtin:stdlib", "data.val_fraction": 0.001}
    losses = []
    for number, more in enumerate([{"train.global_batch_tokens": 64}, {"train.global_batch_tokens": 256}] * 2):
        by_batches = {"eval.batches": 1} if number > 1 else {}
        start(tmp_path / str(number), job | {"train.steps": 1} | more | by_batches)
        losses.append(column(tmp_path / str(number), "val_loss", "eval.csv")[0])
    assert losses[0] == losses[1] and len(set(losses)) == 3 and recorded(tmp_path / "0")["eval.tokens"] == 262_144


@pytest.mark.slow
def test_other_validation_text_begins_a_new_best_and_keeps_the_old(tmp_path):
    """Even under the same name."""
    val, run = tmp_path / "val.npy", tmp_path / "run"
    job = {"data.val": val, "checkpoint.best": True, "eval.every": 1, "checkpoint.every": 1, "checkpoint.keep": 1}
    np.save(val, np.random.default_rng(0).integers(128, 256, 200).astype(np.uint16))
    train("numpy", run, job | {"train.stop_at": 3})
    best = 1 + int(np.argmin(column(run, "val_loss", "eval.csv")))
    np.save(val, np.full(200, ord(" "), np.uint16))
    train("numpy", run, job)
    assert [step_of(path) for path in list_checkpoints(run)] == [6, best]
    assert (run / "checkpoints/best").resolve().name == "step_000006"


@pytest.mark.slow
def test_a_lora_run_holds_its_base_through_a_branch_a_rename_and_a_rollback(tmp_path):
    train("numpy", tmp_path / "base", {"train.stop_at": 2})
    lora = {"checkpoint.init_from": tmp_path / "base", "lora.rank": 2, "checkpoint.every": 2, "schedule.max_lr": 1e-4}
    train("torch", tmp_path / "lora", lora | {"train.stop_at": 2})
    shutil.rmtree(tmp_path / "base")
    train("numpy", tmp_path / "base", {"train.stop_at": 2, "run.seed": 1})  # other weights under the same name
    (tmp_path / "lora").rename(tmp_path / "renamed")
    train("torch", tmp_path / "branch", {"checkpoint.resume_from": tmp_path / "renamed", "train.stop_at": 3})
    shutil.rmtree(tmp_path / "renamed")
    run = (tmp_path / "branch").rename(tmp_path / "last")
    spike = tokens_with_a_spike(tmp_path / "tokens.npy", 20, 6) | {"data.restart": True, "train.steps": 12}
    train("torch", run, spike | {"schedule.max_lr": 0.1, "guard.spike_ratio": 1.02})
    assert "rollback" in {event["kind"] for event in read_events(run)}
    run_forked("common", "export", run, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 32


@pytest.mark.slow
def test_lora_on_random_weights_a_phase_out_of_reach_and_a_damaged_start_are_refused(tmp_path):
    assert "would freeze random weights" in train("numpy", tmp_path / "run", {"lora.rank": 2}, status=2)
    late = {"train.phases": '[{"step": 6, "global_batch_tokens": 256}]'}
    assert "never reach" in train("numpy", tmp_path / "run", late, status=2)
    train("numpy", tmp_path / "parent", {"checkpoint.every": 2, "train.stop_at": 4})
    newest, older = list_checkpoints(tmp_path / "parent")
    (newest / "manifest.json").write_text("{")
    for key in ("checkpoint.init_from", "checkpoint.resume_from"):
        assert f"--{key}={older}" in train("numpy", tmp_path / "run", {key: tmp_path / "parent"}, status=2)
    assert not (tmp_path / "run").exists()

import csv
import shutil
from itertools import product

import numpy as np
import pytest

from common.data.tokenizer import ByteTokenizer
from common.errors import InputError
from common.step.backend import BACKENDS
from common.tools.evaluation.arguments import parse_evaluation
from common.tools.evaluation.passkey import build_prompt, draw_keys
from tests.stored_models import save_llama, token_losses, with_yarn
from tests.support import column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stored_models")]
TOKENS = np.random.default_rng(0).integers(0, 256, 3 * 384 + 40, dtype=np.uint16)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    np.save(folder / "val.npy", TOKENS)
    return folder, save_llama(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    train("torch", folder, {"data.val_fraction": 0.01, "data.document_mask": True, "eval.position_bins": 4})
    return folder


def windows(length, count):
    return [TOKENS[index * length : (index + 1) * length + 1] for index in range(count)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_on_a_ring_past_the_trained_length_with_yarn_the_scores_are_those_of_transformers(backend, llama, tmp_path):
    folder, _ = llama
    text = run_forked(
        f"{backend}_impl.evaluate",
        folder,
        "--out",
        tmp_path,
        "--data.val",
        folder / "val.npy",
        "--parallel.cp=2",
        "--rope.scaling=yarn",
        "--rope.factor=12",
        "--lengths=160,384",
        "--depths=0,1",
        "--trials=2",
        "--train.micro-batch-size=2",
        "--eval.position_bins=384",
    )
    oracle = with_yarn(folder, 12.0)
    expected = token_losses(oracle, windows(384, 3))
    assert column(tmp_path, "loss", "loss_by_position.csv") == pytest.approx(expected.mean(axis=0), abs=2e-4)
    assert column(tmp_path, "val_loss", "eval.csv") == pytest.approx([expected.mean()], abs=1e-5)
    assert column(tmp_path, "val_ppl", "eval.csv") == pytest.approx([np.exp(expected.mean())], rel=1e-4)
    assert text.count("on 3 windows of 384 tokens") == 1

    # Two prompts of 160 share a row there; here each stands alone.
    answer_losses = []
    for length, depth in product((160, 384), (0, 1)):
        rows = [build_prompt(ByteTokenizer(), length, depth, key)[0] for key in draw_keys(0, 2)]
        answer_losses.append(token_losses(oracle, rows)[:, -len("12345") :].sum(axis=1).mean())
    assert column(tmp_path, "answer_loss", "passkey.csv") == pytest.approx(answer_losses, abs=2e-3)
    assert all((tmp_path / f"{name}.png").read_bytes()[1:4] == b"PNG" for name in ("passkey", "loss_by_position"))


def test_a_run_scores_as_its_own_last_validation_did(run, tmp_path):
    run_forked("torch_impl.evaluate", run, "--out", tmp_path)
    for name, table in (("val_loss", "eval.csv"), ("loss", "loss_by_position.csv"), ("last", "loss_by_position.csv")):
        assert column(tmp_path, name, table) == pytest.approx(column(run, name, table), abs=1e-6)
    with (run / "loss_by_position.csv").open() as file:
        assert [(row["step"], row["first"]) for row in csv.DictReader(file)] == [("6", f"{n}") for n in (0, 8, 16, 24)]


def test_a_damaged_checkpoint_is_refused_and_leaves_no_results(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    weights = max((copy / "checkpoints/step_000006/weights").iterdir(), key=lambda path: path.stat().st_size)
    weights.write_bytes(weights.read_bytes()[::-1])
    text = run_forked("torch_impl.evaluate", copy, "--out", tmp_path / "out", status=2)
    assert weights.name in text and not (tmp_path / "out").exists()


def test_earlier_results_are_never_overwritten(run, tmp_path):
    (tmp_path / "eval.csv").write_text("mine")
    assert "is not empty" in run_forked("torch_impl.evaluate", run, "--out", tmp_path, status=2)
    assert (tmp_path / "eval.csv").read_text() == "mine"


def test_a_model_whose_loss_is_not_finite_is_a_fault(llama, tmp_path):
    model = save_llama(tmp_path / "broken")
    model.lm_head.weight.data[0, 0] = np.nan
    model.save_pretrained(tmp_path / "broken")
    arguments = (tmp_path / "broken", "--data.val", llama[0] / "val.npy", "--windows=1", "--out", tmp_path / "out")
    assert "NaN or infinity in lm_head" in run_forked("torch_impl.evaluate", *arguments, status=2)
    model.lm_head.weight.data[0] = 3e38  # finite, but its logit is not
    model.save_pretrained(tmp_path / "broken")
    assert "not finite" in run_forked("torch_impl.evaluate", *arguments, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --data.val=SHARDS, --tasks or --passkey"),
        (["--passkey"], "a length of 32 is too short; try --lengths=256"),
        (["--lengths=512", "--data.seq_len=256"], "past data.seq_len=256"),
        (["--lengths="], "--lengths is empty"),
        (["--depths=50"], "--depths=50 must be at most 1"),
        (["--tasks=piqa", "--trials=2"], "give --limit"),
        (["--tasks=piqa", "--chat"], "has no chat template"),
        (["--tasks=vt", "--lengths=1024", "--limit=2"], "are for lm-evaluation-harness"),
        (["--tasks=niah_single_2", "--lengths=1024"], "give a text file as --haystack"),
        (["--tasks=vt", "--lengths=1024", "--haystack=nowhere.txt"], "nowhere.txt"),
        (["--tasks=vt"], "a length of 32 is too short"),
        (["--tasks=vt", "--lengths=1024", "--chat"], "has no chat template"),
        (["--passkey", "--lengths=256", "--chat"], "add --tasks=all"),
        (["--windows=0"], "--windows=0 must be at least 1"),
        (["--rope.factor=4"], "add --rope.scaling=yarn"),
        (["--rope.thetta=4"], "did you mean rope.theta"),
        (["--optim.beta1=0.5"], "optim.beta1 does not apply here"),
        (["--data.val_fraction=0.1"], "this is no run"),
    ],
)
def test_a_bad_argument_names_its_remedy(llama, arguments, message):
    with pytest.raises(InputError, match=message):
        parse_evaluation("evaluate", [str(llama[0]), *arguments])

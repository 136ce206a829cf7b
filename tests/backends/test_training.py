"""What a user sees of a run. The arithmetic is held against an oracle in tests/parity."""

import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from common.profiling.events import read_events
from common.runs.run_folder import read_status
from common.runs.tables import read_rows
from experiments.helpers.harness import flags
from tests.jobs import PAIR, finish
from tests.support import TINY, column, run_forked, train

pytestmark = pytest.mark.slow
COLUMNS = "step loss lr grad_norm tokens step_s tokens_per_s tflops_per_gpu mfu peak_mem_mb reserved_mem_mb"


def test_a_run_learns_and_fills_a_numbered_folder(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = TINY | {"train.steps": 40, "data.val": "builtin:stdlib-val", "eval.every": 25}
    printed = run_forked(f"{backend}_impl.train", *flags(settings))
    run = tmp_path / "runs/0001"
    rows = read_rows(run / "metrics.csv")
    assert list(rows[0])[:11] == COLUMNS.split() and printed.count("tokens/s") == len(rows) == 40
    assert float(rows[0]["loss"]) == pytest.approx(math.log(272), abs=0.1)
    assert rows[-1]["mfu"] == "" and float(rows[-1]["tflops_per_gpu"]) > 0 and rows[-1]["tokens"] == "5120"
    steps, losses, perplexities = (column(run, name, "eval.csv") for name in ("step", "val_loss", "val_ppl"))
    assert steps == [25, 40] and losses[1] < losses[0] < math.log(272) - 1
    assert perplexities == pytest.approx([math.exp(loss) for loss in losses])
    assert read_status(run)["state"] == "finished"


@pytest.mark.thorough
def test_a_profile_splits_the_chosen_steps_by_activity(backend, tmp_path):
    settings = {"profile.start": 2, "profile.steps": 2, "profile.ranks": 0, "parallel.cp": 2, "checkpoint.every": 0}
    printed = train(backend, tmp_path, settings | {"run.peak_tflops": 0.5})
    (folder,) = (tmp_path / "profile").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["steps"] == 2 and all(summary["ms_a_step"][name] > 0 for name in ("matmul", "attention", "other"))
    assert "exposed communication" in printed and list(folder.glob("memory.*"))
    names = {event.get("name") for event in read_events(folder / "trace.json.gz")}
    assert backend == "jax" or {"forward", "layer 1", "ring hop 1"} <= names
    assert column(tmp_path, "mfu") == [2 * rate for rate in column(tmp_path, "tflops_per_gpu")]


def run_out_of_memory(backend):
    import jax.numpy as jnp
    import torch

    from jax_impl.backend import JaxBackend
    from torch_impl.backend import TorchBackend

    kind, ones = {"torch": (TorchBackend, torch.ones), "jax": (JaxBackend, jnp.ones)}[backend]
    kind.train_step = lambda *_: ones((2**25, 2**25)).sum().item()


def test_running_out_of_memory_ends_with_advice(backend, tmp_path):
    printed = train(backend, tmp_path, status=1, before=partial(run_out_of_memory, backend))
    assert "error: out of memory" in printed and "needs an estimated" in printed and "Traceback" not in printed
    assert read_status(tmp_path)["state"] == "failed"


@pytest.fixture
def short_documents(tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(0, 12, 2000, dtype=np.uint16))
    return {"data.train": tmp_path / "tokens.npy", "data.document_mask": True, "data.eod_id": 0, "checkpoint.every": 0}


@pytest.mark.thorough
def test_compiled_blocks_train_as_eager_ones_do(tmp_path, short_documents):
    settings = short_documents | {"speed.recompute": "selective", "model.qk_norm": False, "speed.mlp_chunk_tokens": 16}
    for compiled in (False, True):
        train("torch", tmp_path / str(compiled), settings | {"speed.compile": compiled})
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "True", name) == pytest.approx(column(tmp_path / "False", name), rel=1e-5)


def refuse_to_compile_after_the_first_step():
    import jax

    from jax_impl.backend import JaxBackend

    step = JaxBackend.train_step

    def first(self, *arguments):
        JaxBackend.train_step = jax.no_tracing(True)(step)
        return step(self, *arguments)

    JaxBackend.train_step = first


def test_new_documents_compile_nothing_in_jax(tmp_path, short_documents):
    train("jax", tmp_path, short_documents, before=refuse_to_compile_after_the_first_step)
    assert len(column(tmp_path)) == 6


@pytest.fixture
def uneven_documents(tmp_path):
    dice = np.random.default_rng(0)
    tokens = dice.integers(1, 12, 8000, dtype=np.uint16)
    ends = dice.lognormal(2.5, 1.2, 1000).astype(int).cumsum()
    tokens[ends[ends < len(tokens)]] = 0
    np.save(tmp_path / "uneven.npy", tokens)
    data = {"data.train": tmp_path / "uneven.npy", "data.val": tmp_path / "uneven.npy", "data.eod_id": 0}
    shape = {"data.seq_len": 128, "train.global_batch_tokens": 512, "parallel.cp": 2, "checkpoint.every": 0}
    return data | shape | {"data.document_mask": True, "eval.batches": 1}


@pytest.mark.parametrize("window", [0, pytest.param(12, marks=pytest.mark.thorough)])
def test_balanced_documents_change_the_imbalance_and_not_the_run(backend, tmp_path, uneven_documents, window):
    before = refuse_to_compile_after_the_first_step if backend == "jax" else None
    job = uneven_documents | {"model.windows": (window, 0)}
    train(backend, tmp_path / "headtail", job | {"parallel.load_balance": "headtail"}, before=before)
    train(backend, tmp_path / "documents", job, before=before)
    for name, table in (("loss", "metrics.csv"), ("grad_norm", "metrics.csv"), ("loss", "loss_by_position.csv")):
        plain, even = (column(tmp_path / balance, name, table) for balance in ("headtail", "documents"))
        assert even == pytest.approx(plain, rel=1e-5)
    plain, even = (column(tmp_path / balance, "attention_imbalance") for balance in ("headtail", "documents"))
    assert 1 <= min(even) <= max(even) <= 1.05 and max(plain) > 1.15


@pytest.mark.thorough
def test_the_loop_deals_sequences_to_the_data_parallel_ranks_by_cost(tmp_path):
    """Rows of one document and rows of eight, in an order that would give one rank all the long ones."""
    long, short = np.ones(32, np.uint16), np.arange(1, 33, dtype=np.uint16) % 4
    np.save(tmp_path / "rows.npy", np.tile([*long[1:], 0, *short], 50).astype(np.uint16))
    data = {"data.train": tmp_path / "rows.npy", "data.eod_id": 0, "data.document_mask": True, "data.shuffle": False}
    job = data | {"parallel.dp": 2, "train.micro_batch_size": 1, "checkpoint.every": 0}
    for balance, expected in (("headtail", 528 / ((528 + 80) / 2)), ("documents", 1)):
        train("torch", tmp_path / balance, job | {"parallel.load_balance": balance})
        assert column(tmp_path / balance, "attention_imbalance") == pytest.approx([expected] * 6)
    assert column(tmp_path / "documents") == pytest.approx(column(tmp_path / "headtail"), rel=1e-5)


@pytest.mark.xdist_group("jobs")
@pytest.mark.thorough
def test_compiled_fsdp_with_selective_recompute_trains_as_eager_zero1_does(tmp_path, uneven_documents):
    """In bf16, where the ring's sums are compiled too; with an fp32 head, which FSDP hands out uncast."""
    job = PAIR | uneven_documents | {"data.val": "none", "precision.compute": "bf16", "precision.bf16_layers": "qkv"}
    tuned = {"parallel.sharding": "fsdp", "speed.recompute": "selective", "speed.compile": True}
    tuned |= {"parallel.load_balance": "documents"}
    finish("torch", tmp_path / "tuned", job | tuned, sabotage=dict.fromkeys((0, 1), "nothing_new_after_the_first_step"))
    finish("torch", tmp_path / "plain", job)
    for name, tolerance in (("loss", 1e-4), ("grad_norm", 2**-8)):
        assert column(tmp_path / "tuned", name) == pytest.approx(column(tmp_path / "plain", name), rel=tolerance)


@pytest.mark.xdist_group("jobs")
def test_a_ring_of_four_sends_one_message_a_hop_from_three_buffers(tmp_path):
    job = PAIR | {"parallel.cp": 4, "train.steps": 3, "checkpoint.every": 0, "precision.compute": "bf16"}
    finish("torch", tmp_path, job, sabotage={0: "nothing_new_after_the_first_step"})
    assert len(column(tmp_path)) == 3


def test_a_run_in_fp8_says_so_and_is_evaluated_as_it_was_validated(backend, tmp_path):
    settings = {"precision.fp8_layers": "qkv,wo,mlp,head", "data.val": "builtin:stdlib-val", "eval.batches": 1}
    assert "FP8 products in qkv, wo, mlp, head" in train(backend, tmp_path / "run", settings)
    validated = column(tmp_path / "run", "val_loss", "eval.csv")
    for name, flag in (("fp8", []), ("plain", ["--precision.fp8_layers=none"])):
        run_forked(f"{backend}_impl.evaluate", tmp_path / "run", f"--out={tmp_path / name}", *flag)
    in_fp8, plain = (column(tmp_path / name, "val_loss", "eval.csv") for name in ("fp8", "plain"))
    assert in_fp8 == pytest.approx(validated, rel=1e-6) and 1e-6 < abs(plain[0] / in_fp8[0] - 1) < 1e-2


def pose_as_an_a100():
    import jax
    import torch

    name = "NVIDIA A100-SXM4-80GB"
    torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda _: None
    torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda: name, lambda: (8, 0)
    jax.local_devices = lambda: [SimpleNamespace(platform="gpu", device_kind=name, compute_capability="8.0")]


def test_a_card_without_fp8_is_refused(backend, tmp_path):
    settings = {"run.device": "cuda", "precision.fp8_layers": "mlp"}
    printed = train(backend, tmp_path, settings, status=2, before=pose_as_an_a100)
    assert "this is NVIDIA A100-SXM4-80GB; use --precision.fp8_layers=none" in printed and "Traceback" not in printed


def count_half_of_the_targets():
    """Of the first row only, so that the second micro-batch has none."""
    from common.data.loader import Loader
    from tests.saboteur import wrap

    def batch(original, loader, step):
        whole = original(loader, step)
        counted = np.zeros_like(whole.tokens[:, 1:], bool)
        counted[0, :16] = True
        return replace(whole, counted=counted)

    wrap(Loader, "batch", batch)


def test_targets_that_do_not_count_change_neither_the_loss_nor_the_gradient(backend, tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(0, 256, 2000, dtype=np.uint16))
    data = {"data.train": tmp_path / "tokens.npy", "data.shuffle": False, "train.stop_at": 1}
    train(backend, tmp_path / "masked", data, before=count_half_of_the_targets)
    alone = {"data.seq_len": 16, "train.micro_batch_size": 1, "train.global_batch_tokens": 16}
    train("torch", tmp_path / "alone", data | alone)
    for name in ("loss", "grad_norm", "target_tokens"):
        assert column(tmp_path / "masked", name) == pytest.approx(column(tmp_path / "alone", name), rel=1e-5)

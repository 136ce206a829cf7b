"""What a user sees of a run. The arithmetic is held against an oracle in tests/parity."""

import json
import math
from functools import partial

import numpy as np
import pytest

from common.profiling.events import read_events
from common.training.run_folder import read_status
from common.training.tables import read_rows
from experiments.harness import flags
from tests.support import TINY, column, run_module, train

pytestmark = pytest.mark.slow
COLUMNS = "step loss lr grad_norm tokens step_s tokens_per_s tflops_per_gpu mfu peak_mem_mb reserved_mem_mb"


def test_a_run_learns_and_fills_a_numbered_folder(backend, tmp_path):
    settings = TINY | {"train.steps": 40, "data.val": "builtin:stdlib-val", "eval.every": 25}
    printed = run_module(f"{backend}_impl.train", *flags(settings), cwd=tmp_path)
    run = tmp_path / "runs/0001"
    rows = read_rows(run / "metrics.csv")
    assert list(rows[0])[:11] == COLUMNS.split() and printed.count("tokens/s") == len(rows) == 40
    assert float(rows[0]["loss"]) == pytest.approx(math.log(272), abs=0.1)
    assert rows[-1]["mfu"] == "" and float(rows[-1]["tflops_per_gpu"]) > 0 and rows[-1]["tokens"] == "5120"
    steps, losses, perplexities = (column(run, name, "eval.csv") for name in ("step", "val_loss", "val_ppl"))
    assert steps == [25, 40] and losses[1] < losses[0] < math.log(272) - 1
    assert perplexities == pytest.approx([math.exp(loss) for loss in losses])
    assert read_status(run)["state"] == "finished"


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

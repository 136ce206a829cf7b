"""Each backend's windowed attention against the plain formula, on a ring within one device; and a plugin's windows."""

from dataclasses import replace

import pytest
import torch

from common.config.schema import ModelConfig
from common.kernels.check import errors, make_case, plain_attention
from jax_impl.attention.kernels import choice as in_jax
from jax_impl.attention.kernels.tiled import Tiled
from tests.backends.golden import DOCUMENTS, job_in
from tests.support import column, train
from torch_impl.attention.kernels import choice as in_torch

MODEL = ModelConfig(n_heads=4, n_kv_heads=2, head_dim=8)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("cp", "balance"), [(1, "headtail"), (2, "headtail"), (4, "headtail"), (3, "none"), (3, "documents")]
)
def test_pytorch_with_windows_from_one_key_to_more_than_the_sequence(cp, balance, masked):
    ring = (cp, balance != "none", balance == "documents")
    for window in (1, 2, 4, 6, 7, 8, 12, 13, 20, 33, 47, 60):
        case = replace(make_case(MODEL, masked, length=48), window=window)
        found = in_torch.run_case(in_torch.FusedCpu(), case, torch.device("cpu"), torch.float64, *ring)
        for ours, plain in zip(found, plain_attention(case), strict=True):
            assert abs(ours - plain).max() < 1e-12, window


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cp", "window", "masked", "by_documents"),
    [(1, 7, True, False), (2, 4, False, True), (2, 11, True, True), (2, 14, True, False)],
)
def test_jax_with_tiles_smaller_than_the_window(cp, window, masked, by_documents):
    case = replace(make_case(MODEL, masked, length=48), window=window)
    found = in_jax.run_case(Tiled(4), case, "float32", cp, by_documents=by_documents)
    assert max(errors(found, plain_attention(case)).values()) < 1e-5


OWN_WINDOW = """
def block(Block):
    class Changed(Block):
        def attention(self, x, context):
            def attend(q, k, v, window, sinks=None):
                return context.attend(q, k, v, {window}, sinks)

            return super().attention(x, context._replace(attend=attend))

    return Changed

torch_block = jax_block = block
"""
RING = {"parallel.cp": 2, "model.n_layers": 1, "train.steps": 2, "schedule.warmup_steps": 0}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("of_kind", "asked"), [(7, 0), (0, 5)])
def test_a_plugin_may_ask_for_a_window_that_no_layer_has(backend, of_kind, asked, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_WINDOW.format(window=asked))
    job = job_in(tmp_path, RING)
    train("torch", tmp_path / "stock", job | {"model.windows": (asked,)})
    train(backend, tmp_path / "plugin", job | {"model.windows": (of_kind,), "run.plugins": tmp_path / "mine.py"})
    assert column(tmp_path / "plugin") == pytest.approx(column(tmp_path / "stock"), rel=1e-9)


@pytest.mark.slow
def test_a_window_that_the_balance_of_documents_did_not_plan_for_is_refused(backend, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_WINDOW.format(window=5))
    job = job_in(tmp_path, RING | DOCUMENTS | {"parallel.load_balance": "documents"})
    said = train(backend, tmp_path / "run", job | {"run.plugins": tmp_path / "mine.py"}, status=2)
    assert "a window of 5" in said and "parallel.load_balance=headtail" in said

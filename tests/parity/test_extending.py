"""Follows docs/extending.md."""

import json
import math
import re
import shlex

import pytest

from experiments.helpers.harness import flags
from tests.backends.golden import MANUALS_HOOKS, MANUALS_PLUGIN
from tests.support import ROOT, TINY, column, run_forked, run_module

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("extending")]
PAGE = (ROOT / "docs/extending.md").read_text()
PARITY, IN_TORCH, IN_JAX = map(shlex.split, re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines())
SMALLER = flags({name: value for name, value in TINY.items() if name not in ("config", "run.device", "data.val")})


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "relu2.py").write_text(MANUALS_PLUGIN)


@pytest.mark.thorough
def test_parity_compares_the_changed_backends_with_each_other_and_says_so(tmp_path):
    mesh = ["--parallel.cp=2", "--parallel.sharding=fsdp", "--model.n_layers=3"]
    (tmp_path / "relu2.py").write_text(MANUALS_PLUGIN + MANUALS_HOOKS)
    said = run_module(*PARITY[2:], *SMALLER, *mesh, timeout=1200)
    assert "the oracle does not run the plugin relu2" in said
    findings = json.loads((tmp_path / "results/parity/parity.json").read_text())["findings"]
    passed = {(f["level"], f["tensor"], f["against"]) for f in findings if f["status"] == "passed"}
    assert passed >= {
        ("rope", "rotated", "jax"),
        ("ring", "dq", "oracle"),
        ("block", "layers.1.mlp", "jax"),
        ("gradients", "z_loss", "jax"),
        ("gradients", "layers.1.up", "torch"),
        ("handover", "layers.1.up", "torch"),
        ("handover", "layers.2.gate_up", "jax"),
    }
    assert (tmp_path / "results/parity/parity.png").read_bytes().startswith(b"\x89PNG")


def test_the_changed_model_resumes_across_backends_and_only_the_export_refuses(tmp_path):
    more = [*SMALLER, "--train.steps=10", "--data.val=none"]
    for command in (IN_TORCH, IN_JAX):
        run_forked(*command, *more)
    run_forked(*IN_TORCH, *more, "--train.stop_at=8", "--run.dir=whole", "--speed.recompute=selective")
    folder = tmp_path / "runs/relu2"
    assert column(folder, "step") == list(range(8)) and column(folder) == pytest.approx(column("whole"), rel=1e-5)
    z_losses = column(folder, "z_loss")
    assert z_losses[0] == pytest.approx(1e-4 * math.log(272) ** 2, rel=0.01)  # near-uniform logits over 272 tokens
    assert len(z_losses) == 8 and min(z_losses) > 0
    assert "the plugin relu2" in run_forked("twinring", "export", folder, "exported", status=2)
    assert not (tmp_path / "exported").exists()
    greedy = [folder, "--run.plugins=relu2.py", "--temperature=0", "--prompt=def", "--max_new_tokens=6"]
    texts = [run_forked("twinring", "generate", f"--backend={name}", *greedy) for name in ("torch", "jax")]
    assert texts[0].partition("[6 tokens")[0] == texts[1].partition("[6 tokens")[0] and "[6 tokens" in texts[0]


def test_a_key_added_to_the_source_marks_the_model_as_no_llama():
    from dataclasses import dataclass

    from common.config.schema import ModelConfig, RopeConfig
    from common.errors import InputError
    from common.model.families import beyond_transformers, to_hf_config

    @dataclass(frozen=True)
    class Changed(ModelConfig):
        mlp: str = "swiglu"

    assert beyond_transformers(Changed()) is None
    with pytest.raises(InputError, match=r"cannot represent model\.mlp=relu2"):
        to_hf_config(Changed(mlp="relu2"), RopeConfig(), 8)

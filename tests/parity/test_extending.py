"""Follows docs/extending.md in a copy of the source."""

import json
import math
import re
import shlex
import shutil

import pytest

from experiments.helpers.harness import flags
from tests.support import ROOT, TINY, column, run_module

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("extending")]
PAGE = (ROOT / "docs/extending.md").read_text()
PARITY, IN_TORCH, IN_JAX, EXPORT = (shlex.split(line)[2:] for line in re.findall(r"^python -m .*$", PAGE, re.MULTILINE))
SMALLER = flags({name: value for name, value in TINY.items() if name not in ("config", "run.device", "data.val")})


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    copy = tmp_path_factory.mktemp("changed")
    for package in ("common", "configs", "torch_impl", "jax_impl", "parity_tests"):
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", PAGE, re.DOTALL):
        before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != mark) for mark in "+-")
        source = (copy / name).read_text()
        assert source.count(before) == 1, f"docs/extending.md quotes lines that {name} no longer has"
        (copy / name).write_text(source.replace(before, after))
    return copy


def test_parity_compares_the_changed_backends_with_each_other_and_says_so(changed):
    said = run_module(*PARITY, *SMALLER, cwd=changed, timeout=1200, PYTHONPATH=changed)
    assert "transformers cannot represent model.mlp=relu2" in said
    findings = json.loads((changed / "results/parity/parity.json").read_text())["findings"]
    passed = {(f["rung"], f["tensor"], f["against"]) for f in findings if f["status"] == "passed"}
    assert passed >= {
        ("ring", "dq", "oracle"),
        ("block", "layers.1.mlp", "jax"),
        ("gradients", "z_loss", "jax"),
        ("gradients", "layers.0.up", "torch"),
        ("handover", "layers.0.up", "torch"),
        ("handover", "layers.0.up", "jax"),
    }
    assert (changed / "results/parity/parity.png").read_bytes().startswith(b"\x89PNG")


def test_the_changed_model_resumes_across_backends_and_only_the_export_refuses(changed):
    for command in (IN_TORCH, IN_JAX):
        run_module(*command, *SMALLER, "--train.steps=10", "--data.val=none", cwd=changed, PYTHONPATH=changed)
    folder = changed / "runs/relu2"
    assert column(folder, "step") == list(range(8))
    z_losses = column(folder, "z_loss")
    assert z_losses[0] == pytest.approx(1e-4 * math.log(272) ** 2, rel=0.01)  # near-uniform logits over 272 tokens
    assert len(z_losses) == 8 and min(z_losses) > 0
    assert "model.mlp=relu2" in run_module(*EXPORT, status=2, cwd=changed, PYTHONPATH=changed)
    assert not (changed / "exported").exists()

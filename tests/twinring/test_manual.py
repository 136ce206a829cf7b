"""Runs the examples of docs/python.md, in order."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
TRAIN, TOOLS, IN_TRANSFORMERS, IN_JAX = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
CHECK_TOOLS = """
import sys
assert not {"torch", "jax"} & set(sys.modules)
assert result.state == "stopped" or result.step == 20
assert best.overrides["parallel.dp"] * best.overrides["parallel.cp"] == 8 and best.memory_gb < 80
assert 1 < scores.loss < 5.6 and scores.by_position[-1]["last"] == 511 and (folder / "config.json").exists()
assert shards.with_suffix(".bin").stat().st_size == 2 * 5001 and "runs/first" in page.read_text()
asked = twinring.generate(result.run_dir, ["def ", "import"], backend="jax", max_new_tokens=20, temperature=0)
assert len(text) > 5 and asked[0] == text and len(asked) == 2
"""
CHECK_TRANSFORMERS = """
plain = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
wanted = plain(tokens, labels=tokens).loss
wanted.backward()
torch.testing.assert_close(loss, wanted)
torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (model, plain)))
"""
CHECK_JAX = (
    "assert cp == 2; np.testing.assert_allclose(out, jax.nn.dot_product_attention(q, k, v, is_causal=True), atol=1e-5)"
)


def run(folder, source, *launcher):
    (folder / "ring.py").write_text(source)
    variables = environment(JAX_NUM_CPU_DEVICES=2)
    done = subprocess.run(
        [sys.executable, *launcher, "ring.py"], cwd=folder, env=variables, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_from_a_config_to_the_ring_in_a_transformers_model(tmp_path):
    (tmp_path / "book.txt").write_text("def ring(): return 1" * 250)
    run(tmp_path, TRAIN + TOOLS + CHECK_TOOLS)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    run(tmp_path, IN_TRANSFORMERS + CHECK_TRANSFORMERS, *torchrun, "--local-addr=127.0.0.1")


def test_the_ring_in_jax(tmp_path):
    run(tmp_path, IN_JAX + CHECK_JAX)

"""A built wheel, away from the checkout. Its dependencies are this environment's, so nothing is downloaded."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from experiments.helpers.harness import flags
from tests.support import ROOT, TINY, column

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]
PACKAGES = ("_twinring", "twinring", "common", "configs", "torch_impl", "jax_impl", "parity_tests", "experiments")
LEFT_OUT = {"torch": ("jax", "flax", "optax", "orbax", "transformers"), "jax": ("torch", "transformers")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", f"--target={site}", source], check=True)
    return site


def shell(script, folder, *python_path, status=0):
    programs = os.pathsep.join([str(python_path[-1] / "bin"), sys.executable.rpartition("/")[0], os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, python_path)), "PATH": programs}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("backend", "other"), [("torch", "jax"), ("jax", "torch")])
def test_either_backend_trains_without_the_other(installed, tmp_path, backend, other):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({LEFT_OUT[backend]}))")
    assert str(installed) in shell("python -c 'import configs; print(configs)'", tmp_path, tmp_path, installed)
    arguments = " ".join(flags(TINY))
    shell(f"python -m {backend}_impl.train {arguments}; twinring export runs/0001 out", tmp_path, tmp_path, installed)
    assert len(column(tmp_path / "runs/0001")) == 6 and (tmp_path / "out/model.safetensors").exists()
    printed = shell(f"python -m {other}_impl.train {arguments}", tmp_path, tmp_path, installed, status=2)
    assert f"{other} is not installed" in printed


@pytest.mark.thorough
def test_the_walk_works_in_an_empty_folder(installed, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    words = np.random.default_rng(0).choice(["the", "ring", "turns", "twice", "and", "agrees"], (600, 60))
    (tmp_path / "fineweb").mkdir()
    pq.write_table(pa.table({"text": [" ".join(row) for row in words]}), tmp_path / "fineweb/000_00000.parquet")
    page = (ROOT / "docs/walk.md").read_text()
    on_a_cpu = page[page.index("## 1.") : page.index("## On GPUs")]
    printed = shell("\n".join(re.findall(r"```sh\n(.*?)```", on_a_cpu, re.DOTALL)), tmp_path, installed)
    losses = column(tmp_path / "runs/short") + column(tmp_path / "runs/long")
    assert len(losses) == 60 and losses[-1] < losses[0] / 2
    assert (tmp_path / "model/model.safetensors").exists() and "warning" not in printed.replace("warning: data", "")

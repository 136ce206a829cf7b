"""A built wheel, away from the checkout, and the manual's guides on it.

Its dependencies are this environment's. tests/test_fresh_install.py installs those too.
"""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from common.hub import MODEL_FILES, TOKENIZER_FILES, NotServed, download
from experiments.helpers.harness import flags
from tests.chats import chat_tokenizer, turns, write_records
from tests.stored_models import save_llama
from tests.support import ROOT, TINY, column, copy_source, python_path

pytestmark = pytest.mark.slow
LEFT_OUT = {"torch": ("jax", "optax", "orbax", "transformers"), "jax": ("torch", "transformers")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    copy_source(source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", f"--target={site}", source], check=True)
    return site


def shell(script, folder, *libraries, status=0):
    programs = os.pathsep.join([str(libraries[-1] / "bin"), sys.executable.rpartition("/")[0], os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": python_path(*libraries), "PATH": programs}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, text=True, capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("backend", "other"), [("torch", "jax"), ("jax", "torch")])
@pytest.mark.thorough
def test_either_backend_trains_without_the_other(installed, tmp_path, backend, other):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({LEFT_OUT[backend]}))")
    assert str(installed) in shell("python -c 'import configs; print(configs)'", tmp_path, tmp_path, installed)
    arguments = " ".join(flags(TINY))
    shell(f"python -m {backend}_impl.train {arguments}; twinring export runs/0001 out", tmp_path, tmp_path, installed)
    assert len(column(tmp_path / "runs/0001")) == 6 and (tmp_path / "out/model.safetensors").exists()
    printed = shell(f"python -m {other}_impl.train {arguments}", tmp_path, tmp_path, installed, status=2)
    assert f"{other} is not installed" in printed


def download_or_skip(name, files):
    try:
        download(name, files)
    except NotServed as reason:
        pytest.skip(f"{name} cannot be had here: {reason}")


def follow(guide, folder, installed):
    """Runs the page's commands, as far as they need no GPU. Returns what they printed."""
    page = (ROOT / "docs" / guide).read_text().partition("## On GPUs")[0]
    return shell("\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)), folder, installed)


@pytest.mark.thorough
def test_each_command_of_the_readme_as_it_is_written(installed, tmp_path):
    """What would take a GPU's days gets one more flag, which ends it early. tests/experiments runs `make demo`."""
    page = (ROOT / "README.md").read_text()
    download_or_skip(re.search(r"--tokenizer ([\w-]+/[\w-]+)", page)[1], TOKENIZER_FILES)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_llama(tmp_path / "MODEL", max_position_embeddings=32768, **sizes)
    chat_tokenizer(tmp_path / "MODEL")
    write_records(tmp_path / "chats.jsonl", [{"messages": turns("Who are you?", "Ringo.")}] * 8)
    (tmp_path / "TEACHER").symlink_to("MODEL")
    write_records(tmp_path / "pairs.jsonl", [{"prompt": turns("Who are you?"), "chosen": "Ringo.", "rejected": "No."}])
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/book.txt").write_text("The ring turns twice, and agrees. " * 5000)
    shell("twinring prepare corpus --out data/books --tokenizer MODEL", tmp_path, installed)
    endings = dict.fromkeys(("--config llama_1b", "--config dpo", "--config distill"), "--dry_run")
    endings |= {"twinring train": "--train.stop_at=0", "evaluate": "--trials 1"}
    commands = re.findall(r"`(twinring \w+ [^`]+)`", page)
    assert len(commands) == 10
    for command in commands:
        ending = next((flag for words, flag in endings.items() if words in command), "")
        shell(f"{command} {ending}", tmp_path, installed)
    exported = json.loads((tmp_path / "model/config.json").read_text())
    assert exported["rope_scaling"]["original_max_position_embeddings"] == 32768
    assert set(column(next(tmp_path.rglob("tasks.csv")).parent, "length", "tasks.csv")) == {8192, 32768}
    assert (tmp_path / "runs/0002/checkpoints/step_000000").is_dir()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert 0 < float(shell("python example.py 2> log", tmp_path, installed).split()[-1]) < 4


@pytest.mark.thorough
def test_the_guide_to_pre_training(installed, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    words = np.random.default_rng(0).choice(["the", "ring", "turns", "twice", "and", "agrees"], (600, 60))
    (tmp_path / "fineweb").mkdir()
    pq.write_table(pa.table({"text": [" ".join(row) for row in words]}), tmp_path / "fineweb/000_00000.parquet")
    printed = follow("pre-training.md", tmp_path, installed)
    losses = column(tmp_path / "runs/short") + column(tmp_path / "runs/long")
    assert len(losses) == 60 and losses[-1] < losses[0] / 2
    assert (tmp_path / "model/model.safetensors").exists() and "warning" not in printed.replace("warning: data", "")


@pytest.mark.thorough
def test_the_guides_to_a_longer_context_and_to_distillation(installed, tmp_path):
    follow("longer-context.md", tmp_path, installed)
    before, after = (column(tmp_path / name, "loss", "loss_by_position.csv") for name in ("before", "after"))
    assert before[-1] > before[0] + 0.1 and after[-1] < after[0] + 0.05 and after[-1] < before[-1] - 0.1
    exported = json.loads((tmp_path / "model/config.json").read_text())
    assert exported["max_position_embeddings"] == 256 and exported["rope_scaling"]["rope_type"] == "yarn"
    assert "warning" not in follow("distillation.md", tmp_path, installed).replace("warning: data", "")
    distances = column(tmp_path / "runs/taught", "distill_loss")
    assert 0 < np.mean(distances[-5:]) < 0.75 * distances[0]


@pytest.mark.thorough
def test_the_guide_to_preferences(installed, tmp_path):
    page = (ROOT / "docs/preferences.md").read_text()
    download_or_skip(re.search(r"twinring fetch (\S+)", page)[1], MODEL_FILES)
    follow("preferences.md", tmp_path, installed)
    losses, accuracies = (
        column(tmp_path / "runs/british", name, "eval.csv") for name in ("val_loss", "val_reward_accuracy")
    )
    assert (
        losses[0] == pytest.approx(np.log(2), abs=1e-4) and losses[-1] < losses[1] < losses[0] and accuracies[-1] > 0.8
    )
    (tmp_path / "lean.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    before, after = map(float, shell("python lean.py 2> lean.log", tmp_path, installed).split()[1::2])
    assert after > before + 0.1


@pytest.mark.thorough
def test_the_guide_to_comparing_the_backends(installed, tmp_path):
    follow("comparing.md", tmp_path, installed)
    assert json.loads((tmp_path / "parity/parity.json").read_text())["status"] == "passed"
    assert list((tmp_path / "compared").glob("*.png")) and len(column(tmp_path / "runs/both")) == 20


@pytest.mark.thorough
def test_the_recipes(installed, tmp_path):
    printed = follow("recipes.md", tmp_path, installed)
    assert printed.count("--parallel.dp=") > 1 and (tmp_path / "report/layers.png").exists()
    assert min(column(tmp_path / "runs/z", "z_loss")) > 0 and column(tmp_path / "runs/muon")[-1] < 4


@pytest.mark.thorough
def test_the_guide_to_fine_tuning(installed, tmp_path):
    page = (ROOT / "docs/fine-tuning.md").read_text()
    download_or_skip(re.search(r"twinring fetch (\S+)", page)[1], MODEL_FILES)
    printed = follow("fine-tuning.md", tmp_path, installed)
    assert "assistant\n\u27e6I am Ringo, a ring.<|im_end|>\u27e7" in printed and "\nI am Ringo, a ring.\n" in printed
    (tmp_path / "chat.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert shell("python chat.py 2> chat.log", tmp_path, installed).strip() == "I am Ringo, a ring."

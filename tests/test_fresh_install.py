"""The wheel as a user installs it: in a new environment outside the checkout, with no constraints and one backend."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard

from experiments.helpers.harness import flags
from tests.support import ROOT, TINY, column, copy_source

WORDS = ["the", "ring", "turns", "twice", "and", "agrees"]
TEXTS = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS, (200, 40))]
JOB = TINY | {"model.vocab_size": 320, "train.steps": 20, "schedule.max_lr": 0.01, "data.document_mask": True}
# The first two would hide what the wheel fails to ask for. The tests' XLA flags suit only this environment's jax.
LEFT_OUT = ("PYTHONPATH", "PIP_CONSTRAINT", "XLA_FLAGS")


def run(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name not in LEFT_OUT}
    done = subprocess.run(command, cwd=cwd, env=variables, text=True, capture_output=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_newest(python, wheel, extra):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", f"{wheel}[{extra}]")


def install_oldest(python, wheel, extra):
    """uv takes the oldest version only of what it is asked for directly, so it is given the ranges too."""
    ranges = ["--requirements", ROOT / "pyproject.toml", f"--extra={extra}", "--resolution=lowest-direct"]
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *ranges, wheel)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    copy_source(source)
    run(sys.executable, "-m", "build", "--wheel", source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture
def programs():
    """The `bin` of an empty environment. It grows to gigabytes, so it does not stay with pytest's other folders."""
    with tempfile.TemporaryDirectory(prefix="twinring_") as folder:
        venv.create(folder, symlinks=True)
        yield Path(folder, "bin")


def write_corpus(folder):
    """Half of the texts in each of the two formats that need a library."""
    folder.mkdir()
    pq.write_table(pa.table({"text": TEXTS[:100]}), folder / "a.parquet")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[100:])
    (folder / "b.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))


def write_tokenizer(file):
    """A byte-level BPE, as GPT-2's is, in which each of the words is one token."""
    tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    tokenizer.train_from_iterator(TEXTS, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(file))


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    "install",
    [
        pytest.param(install_newest, marks=pytest.mark.fresh_install, id="newest"),
        pytest.param(install_oldest, marks=pytest.mark.oldest_install, id="oldest"),
    ],
)
def test_a_fresh_install_takes_text_to_an_exported_model(wheel, programs, tmp_path, install, backend):
    def twinring(*arguments):
        return run(programs / "twinring", *arguments, cwd=tmp_path)

    install(programs / "python", wheel, backend)
    listed = run(sys.executable, "-m", "pip", "--python", programs / "python", "freeze")
    print(listed)  # a failure then shows which release is new
    installed = {line.partition("==")[0] for line in listed.splitlines()}
    assert installed & {"torch", "jax", "transformers"} == {backend}

    write_corpus(tmp_path / "corpus")
    write_tokenizer(tmp_path / "tokenizer.json")
    for tokenizer, name, lengths in [
        ("bytes", "bytes", [len(text) for text in TEXTS]),
        ("tokenizer.json", "words", [len(text.split()) for text in TEXTS]),
    ]:
        twinring("prepare", "corpus", f"--out=data/{name}", f"--tokenizer={tokenizer}", "--bos=none", "--eod=0")
        prepared = json.loads((tmp_path / f"data/{name}.twinring.json").read_text())
        assert prepared["tokens"] == sum(lengths) + len(TEXTS)

    job = flags(JOB | {"data.train": "data/words", "run.dir": "runs/words"})
    twinring("train", *job, "--train.stop_at=10")
    twinring("train", *job, "--parallel.cp=2")  # from the checkpoint, on two ranks
    losses = column(tmp_path / "runs/words")
    assert len(losses) == 20 and losses[-1] < 0.75 * losses[0]

    twinring("export", "runs/words", "model")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    assert len(exported.encode(TEXTS[0], add_special_tokens=False)) == len(TEXTS[0].split())
    assert (tmp_path / "model/model.safetensors").exists()

    twinring("report", "runs/words", "--out=report")
    assert list((tmp_path / "report").glob("*.png"))

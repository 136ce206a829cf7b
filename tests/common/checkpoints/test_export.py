"""Hugging Face folders, in and out, held against transformers."""

import json
import shutil

import numpy as np
import pytest

from common.checkpoints.hf_folder import hf_reader
from common.checkpoints.stored import open_weights
from common.config.build import assemble
from common.data.builtin import builtin_tokens
from common.errors import InputError
from tests.support import column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export")]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SHAPE |= {"intermediate_size": 48, "vocab_size": 272, "initializer_range": 0.3, "bos_token_id": 7, "eos_token_id": 9}
YARN = {"rope.scaling": "yarn", "rope.factor": 4, "rope.original_context": 16, "schedule.max_lr": 0.05}
ON_FIRST_WINDOWS = {"data.val": "builtin:stdlib-val", "eval.batches": 1}


def loss_in_transformers(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stream = torch.tensor(builtin_tokens("builtin:stdlib-val", 272)[:129].astype(np.int64))
    logits = model(stream[:-1].view(4, 32)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), stream[1:]).item()


def export(*arguments, status=0):
    return run_forked("common", "export", *arguments, status=status)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train("torch", folder, YARN | ON_FIRST_WINDOWS)
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tied Llama with llama3 RoPE, in bf16 and in several files."""
    import torch
    import transformers

    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, rope_parameters=rope)
    )
    model.generation_config.update(do_sample=True, temperature=0.6)
    folder = tmp_path_factory.mktemp("published")
    model.bfloat16().save_pretrained(folder, max_shard_size="20KB")
    return folder


@pytest.mark.parametrize(("flags", "tolerance"), [(["--max_file_mb=0.04"], 1e-6), (["--dtype=bf16"], 3e-3)])
def test_transformers_scores_an_export_as_training_did(run, tmp_path, flags, tolerance):
    export(run, tmp_path / "out", *flags)
    assert loss_in_transformers(tmp_path / "out") == pytest.approx(column(run, "val_loss", "eval.csv")[-1], tolerance)
    assert (len(list(tmp_path.glob("out/*.safetensors"))) > 1) == (tolerance == 1e-6)


def test_an_export_has_its_tokenizer_the_older_rope_layout_and_no_way_to_sample_padding(run, tmp_path):
    import transformers

    export(run, tmp_path)
    description = json.loads((tmp_path / "config.json").read_text())
    assert description["rope_scaling"]["rope_type"] == "yarn" and description["max_position_embeddings"] == 64
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("aé").input_ids == [97, 195, 169]
    assert transformers.GenerationConfig.from_pretrained(tmp_path).suppress_tokens == list(range(257, 272))


def test_an_export_overwrites_nothing(run, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert "is not empty" in export(run, tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_published_model_goes_in_and_comes_out_with_its_settings(backend, published, tmp_path):
    source = shutil.copytree(published, tmp_path / "source")
    settings = [f"--checkpoint.init_from={source}", f"--run.dir={tmp_path / 'run'}", "--run.device=cpu"]
    settings += ["--data.train=builtin:stdlib", "--data.val=builtin:stdlib-val", "--data.seq_len=32"]
    settings += ["--train.global_batch_tokens=128", "--train.steps=1", "--schedule.warmup_steps=0", "--eval.batches=1"]
    run_forked(f"{backend}_impl.train", *settings, "--schedule.max_lr=0.01")
    shutil.rmtree(source)
    export(tmp_path / "run", tmp_path / "out")
    expected = [loss_in_transformers(published), loss_in_transformers(tmp_path / "out")]
    assert column(tmp_path / "run", "val_loss", "eval.csv") == pytest.approx(expected, rel=1e-5)
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (generation["temperature"], generation["bos_token_id"], generation["eos_token_id"]) == (0.6, 7, [256, 9])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "cannot read .*model-00001"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "cannot read .*model-00001"),
        (lambda path: (path.parent / "model.safetensors.index.json").unlink(), "Pickled weights .* are never loaded"),
    ],
)
def test_a_spoilt_folder_is_refused_with_the_files_name(published, tmp_path, spoil, words):
    folder = shutil.copytree(published, tmp_path / "model")
    spoil(min(folder.glob("*.safetensors")))
    with pytest.raises(InputError, match=words):
        open_weights(str(folder), "init_from", None).reader(moments=False)


def test_tensors_that_the_config_has_no_place_for_are_refused(published):
    settings = open_weights(str(published), "init_from", None).settings
    with pytest.raises(InputError, match=r"holds model\.layers\.1\..*no place for"):
        hf_reader(published, assemble(settings | {"model.n_layers": 1}).model)

"""The model and the settings are the ones that the user gave, or the run says why not."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from common.data.builtin import builtin_tokens
from experiments.helpers.harness import flags
from tests.stored_models import save_llama, token_losses
from tests.support import TINY, column, run_forked, run_module, train
from tests.user_files import tune, twinring

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("init from")]
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LAYOUTS = {
    "both": lambda tensors: tensors | {HEAD: tensors[EMBEDDING].copy()},
    "the head alone": lambda tensors: {HEAD if name == EMBEDDING else name: x for name, x in tensors.items()},
    "from the base model": lambda tensors: {name.removeprefix("model."): x for name, x in tensors.items()},
    "a head with other late rows": lambda tensors: (
        tensors | {HEAD: np.r_[tensors[EMBEDDING][:100], -tensors[EMBEDDING][100:]]}
    ),
}


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_a_tied_model_gives_the_loss_of_transformers(layout, tmp_path):
    import transformers

    save_llama(base := tmp_path / "base", tie_word_embeddings=True)
    edit_weights(base, LAYOUTS[layout])
    stream = builtin_tokens("builtin:stdlib", 272)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    expected = token_losses(model, [stream[n : n + 33] for n in range(0, 128, 32)]).mean()
    said = tune(base, "builtin:stdlib", tmp_path / "run")
    assert column(tmp_path / "run") == pytest.approx([expected], rel=2e-5)
    assert ("the two stay untied" in said) == ("late rows" in layout) == (", untied" in said)


def spoil_a_weight(folder):
    def change(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] = np.nan
        return tensors

    edit_weights(folder, change)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_a_weight, "NaN or infinity in model.layers.1.mlp.down_proj.weight"),
        (lambda base: (base / "generation_config.json").write_text('{"top_k": 5,}'), "generation_config.json is not"),
        (lambda base: (base / "tokenizer_config.json").write_text("{"), "tokenizer_config.json is not valid"),
        (lambda base: (base / "tokenizer.json").write_text("{}"), "tokenizer.json is not a tokenizer"),
    ],
)
def test_all_of_init_from_is_checked_before_a_folder_is_made(spoil, words, tmp_path):
    save_llama(tmp_path / "base")
    spoil(tmp_path / "base")
    assert words in tune(tmp_path / "base", "builtin:stdlib", tmp_path / "run", status=2)
    assert not (tmp_path / "run").exists()


def test_plan_takes_the_shape_of_the_model_that_the_run_starts_from(tmp_path):
    sizes = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    sizes |= {"intermediate_size": 28672, "vocab_size": 128256, "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    assert "No layout fits" in twinring("plan", f"--checkpoint.init_from={tmp_path}", "--gpus=1")
    assert "but the weights in" in twinring("plan", "--config=demo", f"--checkpoint.init_from={tmp_path}", status=2)
    assert "does not exist" in twinring("plan", f"--checkpoint.init_from={tmp_path}/gone", status=2)
    assert "unchecked" in twinring("plan", "--config=llama_1b_32k", f"--checkpoint.init_from={tmp_path}/on_the_cluster")


def test_a_flag_that_is_given_twice_is_told_once_and_the_last_counts(tmp_path):
    twice = ["--train.steps", "9", *flags(TINY | {"parallel.cp": 2})]
    said = run_forked("torch_impl.train", *twice, f"--run.dir={tmp_path}")
    assert said.count("--train.steps is given twice: 6 replaces 9") == said.count("twice") == 1
    assert len(column(tmp_path)) == 6
    assert "--gpus is given twice" in twinring("plan", "--config=demo", "--gpus", "2", "--gpus=4")


def test_an_edit_of_a_runs_config_is_put_in_force_or_refused(tmp_path):
    train("numpy", tmp_path, {"train.stop_at": 2})
    assert "edited" not in train("numpy", tmp_path, {"train.stop_at": 3, "optim.eps": 1e-7})
    file = tmp_path / "config.toml"
    edited = file.read_text().replace("weight_decay = 0.1", "weight_decay = 0.25  # mine")
    file.write_text(edited)
    for stop_at in (3, 4):  # also where there is nothing to train
        said = train("numpy", tmp_path, {"train.stop_at": stop_at}, status=2)
        assert "edited to optim.weight_decay=0.25" in said and f"--config {file} --run.dir={tmp_path}" in said
    said = run_forked("tests.numpy_impl.train", f"--config={file}", f"--run.dir={tmp_path}", "--train.stop_at=4")
    assert "optim.weight_decay: 0.1 -> 0.25" in said and (tmp_path / "edited_config.toml").read_text() == edited
    file.write_text(file.read_text() + "# only a remark\n")
    assert "finished 6 steps" in train("numpy", tmp_path)


def test_a_configs_package_of_the_users_hides_no_preset(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/__init__.py").touch()
    assert "Twinring, torch backend" in run_module("torch_impl.train", "--dry_run", cwd=tmp_path)


def test_a_tilde_is_the_home_folder_in_every_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train("torch", "~/run", {"data.val": "builtin:stdlib-val", "eval.batches": 1})
    twinring("export", "~/run", "~/model")
    twinring("report", "~/run", "--out=~/report")
    run_forked("torch_impl.evaluate", "~/run", "--out=~/scores")
    assert "finished" in twinring("inspect", "~/run") and "finished" in twinring("diagnose", "~/run")
    assert list(tmp_path.iterdir()) == [home] and all((home / name).is_dir() for name in ("model", "report", "scores"))

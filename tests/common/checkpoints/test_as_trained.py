"""An export is the model that was trained, or is refused with a remedy that works."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import twinring
from common.checkpoints.manifest import Base, read_manifest, seal_files, write_manifest
from common.checkpoints.tokens import bind_tokenizer, end_tokens
from common.checkpoints.trained import Trained
from common.config.schema import DataConfig
from common.data.corpus import open_corpus
from common.errors import InputError
from common.tools.cli import export
from common.tools.evaluation.arguments import parse_evaluation
from common.tools.generation.main import run as generate
from common.training.questions import tasks_of
from tests.numpy_impl.engine import ENGINE
from tests.outputs import edit_json, files_limited_to, short_run, write_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export")]
NEWEST = "checkpoints/step_000002"


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """Trained at 48 tokens, on a base whose files all cut at 32."""
    base = write_model(tmp_path_factory.mktemp("lora") / "base")
    edit_json(base / "tokenizer_config.json", model_max_length=32)
    cut = {"direction": "Right", "max_length": 32, "strategy": "LongestFirst", "stride": 0}
    edit_json(base / "tokenizer.json", truncation=cut)
    edit_json(base / "generation_config.json", max_length=32, eos_token_id=[10])
    settings = {"checkpoint.init_from": base, "lora.rank": 2, "data.seq_len": 48, "train.global_batch_tokens": 96}
    return short_run(base.with_name("run"), settings)


@pytest.fixture
def run(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(lora, "run"))


def read(path):
    return json.loads(Path(path).read_text())


def reseal(run, settings=None, **changes):
    """As if the run had stored its newest checkpoint so."""
    manifest = read_manifest(run / NEWEST)
    (run / NEWEST / "manifest.json").unlink()
    changes |= {"config": manifest.config | (settings or {}), "files": seal_files(run / NEWEST)}
    write_manifest(run / NEWEST, replace(manifest, **changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope.scaling": "yarn", "rope.factor": 4.0, "rope.original_context": 32},
        {"rope.theta": 1e4},
        {"model.windows": [8]},
        {"model.norm_eps": 1e-3},
        {"model.tie_embeddings": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_an_adapter_is_refused_if_its_base_would_compute_otherwise(run, settings):
    reseal(run, settings | {"model.family": None})
    with pytest.raises(InputError, match=f"trained with {next(iter(settings))}=.*drop --adapter"):
        twinring.export(run, "out", adapter=True)
    assert not Path("out").exists()


def test_an_adapter_names_its_base_from_anywhere_and_minds_no_setting_without_effect(run, lora):
    reseal(run, {"rope.beta_fast": 8.0, "model.init_std": 0.1})
    shutil.copytree(lora.with_name("base"), "moved")
    export.run(["run", "out", "--adapter", "--checkpoint.base=moved"])
    assert read("out/adapter_config.json")["base_model_name_or_path"] == str(Path("moved").resolve())
    reseal(run, base=Base([], 0, read_manifest(run / NEWEST).base.digests))
    with pytest.raises(InputError, match="random weights"):
        twinring.export(run, "other", adapter=True)


def test_an_adapter_on_a_checkpoint_needs_an_export_of_it(lora, tmp_path):
    parent = short_run(tmp_path / "parent", {"checkpoint.init_from": lora.with_name("base")})
    run = short_run(tmp_path / "run", {"checkpoint.init_from": parent, "lora.rank": 2})
    shutil.rmtree(parent)
    with pytest.raises(InputError, match="PEFT cannot load") as refusal:
        twinring.export(run, tmp_path / "out", adapter=True)
    base = twinring.export(str(refusal.value).split("`twinring export ")[1].split()[0], tmp_path / "base")
    twinring.export(run, tmp_path / "out", adapter=True, base=base)
    assert read(tmp_path / "out/adapter_config.json")["base_model_name_or_path"] == str(base)


@pytest.mark.parametrize("adapter", [False, True])
def test_nothing_in_an_export_cuts_short_of_the_trained_length(run, adapter):
    from tokenizers import Tokenizer

    twinring.export(run, "out", adapter=adapter)
    assert read("out/tokenizer_config.json")["model_max_length"] == 48
    assert read("out/generation_config.json")["max_length"] == 48
    assert len(Tokenizer.from_file("out/tokenizer.json").encode("x" * 48).ids) == 48


def test_a_private_folder_stays_private_and_all_files_follow_the_umask(run):
    Path("out").mkdir(0o700)
    before = os.umask(0o027)
    try:
        twinring.export(run, "out", adapter=True)
    finally:
        os.umask(before)
    assert Path("out").stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_to_a_full_disk_leaves_nothing(run, adapter):
    with files_limited_to(4000), pytest.raises(InputError, match="cannot write out: File too large; free some space"):
        twinring.export(run, "out", adapter=adapter)
    assert list(Path().iterdir()) == [run]


def test_a_damaged_newest_checkpoint_is_refused_and_the_older_named(run):
    (run / NEWEST / "weights/__0_0.distcp").write_bytes(b"cut")
    for command in (lambda: twinring.export(run, "out"), lambda: generate(ENGINE, "generate", [str(run)])):
        with pytest.raises(InputError, match=r"is cut or altered.*give the older run/checkpoints/step_000001"):
            command()
    assert twinring.export(run / "checkpoints/step_000001", "out").is_dir()


@pytest.mark.parametrize("text", ['{"eos_token_id": 7,}', '{"eos_token_id": "</s>"}'])
def test_a_sealed_generation_config_that_cannot_be_read_is_refused_until_mended(run, text):
    (run / NEWEST / "source/generation_config.json").write_text(text)
    reseal(run)
    corpus = open_corpus(DataConfig(train=("builtin:stdlib",)), 272)
    for command in (
        lambda: twinring.export(run, "out"),
        lambda: generate(ENGINE, "generate", [str(run)]),
        lambda: parse_evaluation("evaluate", [str(run), "--tasks=vt", "--lengths=600"]),
        lambda: bind_tokenizer(corpus, Trained.open(str(run)).stored, False, print),
    ):
        with pytest.raises(InputError, match=r"save a corrected copy as run/mended/generation_config\.json"):
            command()
    (run / "mended").mkdir()
    edit_json(run / "mended/generation_config.json", eos_token_id=7)
    assert read(twinring.export(run, "out") / "generation_config.json")["eos_token_id"] == [256, 7]


def test_a_sealed_tokenizer_that_cannot_be_read_is_refused_until_one_is_given(run):
    (run / NEWEST / "source/tokenizer.json").write_text("{}")
    reseal(run)
    with pytest.raises(InputError, match="give --tokenizer"):
        twinring.export(run, "out")
    assert read(twinring.export(run, "out", tokenizer="bytes") / "tokenizer.json")["model"]["type"] == "BPE"


def test_new_data_is_refused_if_the_models_tokenizer_is_out_of_reach(run, tmp_path):
    for folder in ("source", "tokenizer"):
        shutil.rmtree(run / NEWEST / folder, ignore_errors=True)
    reseal(run, tokenizer=str(tmp_path / "gone/tokenizer.json"))
    stored = Trained.open(str(run)).stored
    own, new = (open_corpus(DataConfig(train=(name,)), 272) for name in ("builtin:stdlib", "builtin:stdlib-val"))
    with pytest.raises(InputError, match=r"cannot check the data.*--data\.allow_other_tokenizer"):
        bind_tokenizer(new, stored, False, print)
    assert bind_tokenizer(new, stored, True, print) is new.own_tokenizer()
    assert bind_tokenizer(own, stored, False, print) is own.own_tokenizer()


def test_a_runs_tasks_stop_where_evaluate_and_generate_do(lora):
    start, trained = Trained.open(str(lora.with_name("base"))), Trained.open(str(lora))
    config = trained.stored.manifest.saved_config()
    config = replace(config, data=replace(config.data, seq_len=600), eval=replace(config.eval, tasks=("vt",)))
    assert tasks_of(config, open_corpus(config.data, 272), start.stored).ends == [256, 10]
    assert parse_evaluation("evaluate", [str(lora), "--tasks=vt", "--lengths=600"]).tasks.ends == [256, 10]
    assert end_tokens(trained.stored, trained.tokenizer(None)) == [256, 10]

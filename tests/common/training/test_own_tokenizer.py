"""A run holds the tokenizer that made its data, and never trains a model on ids that it reads otherwise."""

import shutil

import pytest

from tests.stored_models import save_llama
from tests.support import column, run_forked, train
from tests.user_files import CLOSE, END, ONE_STEP, OPEN, TEXTS, prepare, read_json, tune, twinring, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tokenizers")]
TURNS = [f"{OPEN}{text}{CLOSE}" for text in TEXTS]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
OWN_DATA = ONE_STEP | {"data.eod_id": "auto"}


def base_model(folder, specials=(END,)):
    save_llama(folder)
    return write_tokenizer(folder, specials)


def exported(run):
    import transformers

    twinring("export", run, out := run.with_name("out"))
    return transformers.AutoTokenizer.from_pretrained(out), read_json(out / "generation_config.json")


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_shards_of_another_tokenizer_are_refused_before_a_folder_is_made(backend, tmp_path):
    data = prepare(tmp_path / "data", TEXTS, write_tokenizer(tmp_path / "other", reverse=True))
    said = tune(base_model(tmp_path / "base"), data, tmp_path / "run", status=2, backend=backend)
    assert "has another: id" in said and "--data.allow_other_tokenizer" in said and not (tmp_path / "run").exists()


def test_the_key_allows_it_for_one_start_and_the_export_follows_the_data(tmp_path):
    base, run = base_model(tmp_path / "base", (OPEN, END)), tmp_path / "run"
    data = prepare(
        tmp_path / "data", TEXTS, write_tokenizer(tmp_path / "other", (CLOSE, OPEN, END), True, eos_token=END)
    )
    assert "must learn those ids anew" in tune(base, data, run, {"data.allow_other_tokenizer": True})
    tokenizer, generation = exported(run)
    assert tokenizer.convert_tokens_to_ids("!") == 255 and generation["eos_token_id"] == 258
    back = {"data.restart": True, "train.steps": 2}
    assert "has another" in tune(base, prepare(tmp_path / "back", TEXTS, base), run, back, status=2)
    said = run_forked("torch_impl.evaluate", run, f"--data.val={tmp_path / 'back'}", status=2)
    assert "has another" in said


def test_only_the_ids_that_the_data_uses_count(tmp_path):
    base = base_model(tmp_path / "base", (END, OPEN, CLOSE))
    swapped = write_tokenizer(tmp_path / "swapped", (END, CLOSE, OPEN))
    tune(base, prepare(tmp_path / "plain", TEXTS, swapped), tmp_path / "run")
    late = prepare(tmp_path / "late", [*TEXTS, f"only here {OPEN}"], swapped)
    assert f"stands for '{OPEN}', which it reads as '{CLOSE}'" in tune(base, late, tmp_path / "refused", status=2)
    both = f'["{late}", "{prepare(tmp_path / "chat", TURNS, base)}"]'
    assert "different tokenizers" in train("torch", tmp_path / "both", OWN_DATA | {"data.train": both}, status=2)


def test_an_export_has_the_added_tokens_the_template_and_the_end_of_its_data(tmp_path):
    base = base_model(tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 256, "top_k": 7, "suppress_tokens": [5, 257, 258]}')
    extended = write_tokenizer(tmp_path / "extended", (END, OPEN, CLOSE), chat_template=TEMPLATE)
    tune(base, prepare(tmp_path / "data", TURNS, extended, f"--eod={CLOSE}"), tmp_path / "run")
    tokenizer, generation = exported(tmp_path / "run")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "!"}])["input_ids"] == [257, 0, 258]
    assert generation == {"eos_token_id": [258, 256], "top_k": 7, "suppress_tokens": [5, *range(259, 272)]}


def test_an_export_keeps_the_sources_own_files_if_they_made_the_data(tmp_path):
    base = base_model(tmp_path / "base")
    (base / "tokenizer.model").write_bytes(b"for other programs")
    tune(base, prepare(tmp_path / "data", TEXTS, base), tmp_path / "run")
    exported(tmp_path / "run")
    for name in ("tokenizer.model", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_preparing_again_changes_no_run(tmp_path):
    data = prepare(tmp_path / "data", TEXTS, write_tokenizer(tmp_path / "first"))
    train("torch", tmp_path / "run", OWN_DATA | {"data.train": data})
    prepare(data, TEXTS, write_tokenizer(tmp_path / "second", reverse=True), "--overwrite")
    assert exported(tmp_path / "run")[0].convert_tokens_to_ids("!") == 0
    shutil.copy(tmp_path / "first/tokenizer.json", tmp_path / "data.tokenizer")
    assert "is not the tokenizer that made" in train(
        "torch", tmp_path / "new", OWN_DATA | {"data.train": data}, status=2
    )


def test_a_token_without_a_row_stops_only_the_data_that_uses_it(tmp_path):
    base = base_model(tmp_path / "base", (END, *(f"<{number}>" for number in range(257, 273))))
    tune(base, prepare(tmp_path / "data", TEXTS, base), tmp_path / "run")
    assert len(exported(tmp_path / "run")[0]) == 273 and len(column(tmp_path / "run")) == 1
    assert "model.vocab_size=272" in tune(
        base, prepare(tmp_path / "bad", [*TEXTS, "<272>"], base), tmp_path / "b", status=2
    )


def test_a_checkpoint_of_format_1_takes_no_tokenizer_that_was_replaced(tmp_path):
    from dataclasses import replace

    from common.checkpoints.manifest import read_manifest, write_manifest

    data = prepare(tmp_path / "data", TEXTS, write_tokenizer(tmp_path / "first"))
    train("torch", tmp_path / "run", OWN_DATA | {"data.train": data})
    manifest = read_manifest(checkpoint := tmp_path / "run/checkpoints/step_000001")
    shutil.rmtree(checkpoint / "tokenizer")
    files = {name: entry for name, entry in manifest.files.items() if not name.startswith("tokenizer/")}
    write_manifest(checkpoint, replace(manifest, files=files, shard_samples=[]))
    assert exported(tmp_path / "run")[0].convert_tokens_to_ids("!") == 0
    prepare(data, TEXTS, write_tokenizer(tmp_path / "second", reverse=True), "--overwrite")
    assert "was replaced since" in twinring("export", checkpoint, tmp_path / "later")
    assert not (tmp_path / "later/tokenizer.json").exists()

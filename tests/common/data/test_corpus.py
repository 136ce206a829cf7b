import shutil
from pathlib import Path

import pytest

from common.config.build import load_config
from common.config.schema import DataConfig
from common.data.corpus import absolute_patterns, open_corpus
from common.data.tokenizer import load_tokenizer
from common.errors import InputError
from common.training.data_banner import describe_corpus


def opened(*train, vocab_size=1000, **settings):
    return open_corpus(DataConfig(train=tuple(map(str, train)), **{"seq_len": 10} | settings), vocab_size)


@pytest.fixture
def pair(write_shard):
    return write_shard("a", range(101)), write_shard("b", range(401))


@pytest.fixture
def words(tmp_path, run_prepare, write_corpus, write_tokenizer):
    """The prefix of shards made with a tokenizer of six tokens, whose end token is 2."""
    run_prepare(write_corpus("in.jsonl", ["a b c"] * 9), "--tokenizer", write_tokenizer(), out="made/out")
    return tmp_path / "made/out"


def test_the_banner_gives_the_epochs_of_each_source(pair):
    first, second = describe_corpus(opened(*pair, weights=(3, 1)), 10, planned_tokens=400)
    assert "75.0%" in first and first.endswith("101 tokens; the run reads 3 epochs, so it repeats")
    assert "25.0%" in second and second.endswith("401 tokens; the run reads 0.25 epochs")


def test_the_fingerprint_changes_with_the_weights_and_the_held_out_part(pair):
    settings = [{}, {"weights": (1, 1)}, {"weights": (3, 1)}, {"val_fraction": 0.2}, {"val_fraction": 0.3}]
    assert len({opened(*pair, **each).fingerprint for each in settings}) == len(settings)


def test_the_fingerprint_ignores_the_weights_scale_and_the_context_length(pair):
    scaled = opened(*pair, weights=(0.75, 0.25), val_fraction=0.3, seq_len=20)
    assert opened(*pair, weights=(3, 1), val_fraction=0.3).fingerprint == scaled.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": (1,)}, "one weight for each source"),
        ({"val": ("x",), "val_fraction": 0.1}, "both set"),
        ({"val_fraction": 0.01}, "each part needs 11"),
        ({"seq_len": 502}, "holds 502 tokens.*needs 503"),
        ({"document_mask": True}, "needs data.eod_id"),
    ],
)
def test_settings_that_the_data_cannot_serve_are_refused(pair, settings, message):
    with pytest.raises(InputError, match=message):
        opened(*pair, **settings)


def test_a_shard_that_is_named_in_both_keys_is_scored_with_a_warning(pair, tmp_path):
    assert "b.npy of data.val" in describe_corpus(opened(*pair, val=(str(pair[1]),)), 10, 1)[-1]
    assert "leaves out b.npy (in data.val)" in describe_corpus(opened(tmp_path, val=(str(pair[1]),)), 10, 1)[-1]
    assert not opened(pair[0], val=(str(pair[1]),)).warnings


def test_prepared_shards_bring_their_tokenizer_along_when_moved(words, tmp_path):
    shutil.rmtree(tmp_path / "words")
    corpus = opened(words.parent.rename(tmp_path / "moved"), document_mask=True)
    assert corpus.eod_id == 2
    assert load_tokenizer(corpus.tokenizer).encode("c a") == [5, 3]


@pytest.mark.parametrize(("settings", "message"), [({"vocab_size": 5}, "has 6 tokens"), ({"eod_id": 1}, "end with 2")])
def test_a_mismatch_with_the_recorded_tokenizer_is_refused(words, settings, message):
    with pytest.raises(InputError, match=message):
        opened(words, **settings)


def test_shards_of_two_tokenizers_do_not_mix(words, run_prepare, tmp_path):
    run_prepare(tmp_path / "in.jsonl")
    with pytest.raises(InputError, match="same --tokenizer"):
        opened(words, val=(str(tmp_path / "out"),))


def test_a_tokenizer_with_other_meanings_for_the_ids_clashes(words, write_tokenizer):
    corpus = opened(words)
    assert corpus.clash_with(load_tokenizer(write_tokenizer("same"))) is None
    clash = corpus.clash_with(load_tokenizer(write_tokenizer("other", words=("c", "b", "a"))))
    assert "stands for 'a', which it reads as 'c'" in clash


@pytest.mark.parametrize(
    "damage",
    [lambda out: out.with_suffix(".idx").unlink(), lambda out: out.with_suffix(".twinring.json").write_text("{}")],
)
def test_prepared_shards_with_a_lost_or_damaged_companion_are_refused(words, damage):
    damage(words)
    with pytest.raises(InputError, match=r"out\.(idx|twinring\.json)"):
        opened(words)


def test_the_built_in_corpus_is_bytes():
    corpus = opened("builtin:stdlib", val=("builtin:stdlib-val",))
    assert (corpus.tokenizer, corpus.eod_id, bool(corpus.val)) == ("bytes", 256, True)


def test_paths_become_absolute_and_built_in_names_stay():
    assert absolute_patterns(["a/*.bin", "builtin:stdlib"]) == (f"{Path.cwd()}/a/*.bin", "builtin:stdlib")


def test_the_fineweb_preset_reads_ten_billion_gpt2_tokens():
    config = load_config("fineweb_10bt")
    assert (config.model.vocab_size, config.data.eod_id) == (50304, 50256)
    assert config.train.steps * config.train.global_batch_tokens == pytest.approx(1e10, rel=1e-3)

"""Shards hold the ids that `transformers` gives, wherever a tokenizer's files name their special tokens."""

import json

import pytest

from common.errors import InputError
from tests.user_files import CLOSE, END, OPEN, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tokenizers")]
TEXT = f"a {OPEN}user [PAD] b {CLOSE} <tool> c"
SPECIAL = {"special": True, "normalized": False}
NUMBERED = {"256": {"content": END} | SPECIAL, "257": {"content": OPEN, "lstrip": True} | SPECIAL}
NUMBERED |= {"258": {"content": "<tool>", "special": False, "rstrip": True}}
BOTH = {"specials": (END, OPEN)}
CASES = {
    "only in the config": {"added_tokens_decoder": NUMBERED},
    "other traits in the config": BOTH | {"added_tokens_decoder": NUMBERED},
    "only named": {"pad_token": "[PAD]", "bos_token": OPEN, "additional_special_tokens": [CLOSE]},
    "named by a role of its own": {"extra_special_tokens": {"tool_token": "<tool>"}},
    "an end that is only named": {"eos_token": CLOSE},
    "an ordinary token as padding": {"pad_token": "b"},
    "begin, end and padding differ": BOTH | {"template": f"{OPEN} $A", "bos_token": OPEN, "pad_token": "[PAD]"},
    "all three are one": {"template": f"{END} $A", "bos_token": END, "pad_token": END},
    "the end pads": {"pad_token": END},
    "the begin pads": BOTH | {"template": f"{OPEN} $A", "bos_token": OPEN, "pad_token": OPEN},
    "a begin that is never added": BOTH | {"bos_token": OPEN},
    "add_bos_token against the file": BOTH | {"template": f"{OPEN} $A", "bos_token": OPEN, "add_bos_token": False},
    "it appends its own end": BOTH | {"template": f"{OPEN} $A {END}", "bos_token": OPEN},
}


def assert_ids_of_transformers(folder, run_prepare, corpus):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs(TEXT).input_ids
    expected = ids if ids[-1] == theirs.eos_token_id else [*ids, theirs.eos_token_id]
    assert run_prepare(corpus, f"--tokenizer={folder}") == expected
    copy = transformers.AutoTokenizer.from_pretrained(corpus.with_name("out.tokenizer"))
    assert (copy(TEXT).input_ids, copy.eos_token_id, copy.pad_token_id) == (
        ids,
        theirs.eos_token_id,
        theirs.pad_token_id,
    )


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_those_of_transformers(case, tmp_path, run_prepare, write_corpus):
    folder = write_tokenizer(tmp_path / "tokenizer", **CASES[case])
    assert_ids_of_transformers(folder, run_prepare, write_corpus("a.jsonl", [TEXT]))


def test_the_older_files_of_added_tokens_count_too(tmp_path, run_prepare, write_corpus):
    folder = write_tokenizer(tmp_path / "tokenizer")
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": 257, CLOSE: 258}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": CLOSE}, "pad_token": "[PAD]"}))
    assert_ids_of_transformers(folder, run_prepare, write_corpus("a.jsonl", [TEXT]))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"added_tokens_decoder": {"300": {"content": OPEN}}}, "the id 300, but .* 257"),
        ({"added_tokens_decoder": ["x"]}, "not as transformers writes them"),
        (BOTH | {"template": f"{OPEN} {END} $A"}, "more than one token"),
        ({"specials": ()}, "names no end token"),
    ],
)
def test_what_cannot_be_followed_is_refused(settings, words, tmp_path, run_prepare, write_corpus):
    with pytest.raises(InputError, match=words):
        run_prepare(write_corpus("a.jsonl", [TEXT]), f"--tokenizer={write_tokenizer(tmp_path / 't', **settings)}")


def test_a_begin_token_given_by_flag_goes_into_the_copy(tmp_path, run_prepare, write_corpus):
    import transformers

    folder = write_tokenizer(tmp_path / "t", **BOTH, bos_token=OPEN, add_bos_token=True)
    corpus = write_corpus("a.jsonl", ["a"])
    with pytest.raises(InputError, match="give --bos 257 if the model was trained with it, or --bos none"):
        run_prepare(corpus, f"--tokenizer={folder}")
    assert run_prepare(corpus, f"--tokenizer={folder}", "--bos=none", out="plain") == [64, 256]
    ids = run_prepare(corpus, f"--tokenizer={folder}", "--bos=257")
    assert (
        ids
        == [257, 64, 256]
        == [*transformers.AutoTokenizer.from_pretrained(tmp_path / "out.tokenizer")("a").input_ids, 256]
    )

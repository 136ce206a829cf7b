import numpy as np
import pytest

from common.errors import InputError


@pytest.mark.parametrize(
    ("template", "flags", "expected", "told"),
    [
        (None, [], [3, 4, 2, 5, 2], "bos: none; eod: 2 '</s>'"),
        ("<s> $A </s>", [], [1, 3, 4, 2, 1, 5, 2], "bos: 1 '<s>'; eod: 2 '</s>'"),
        ("<s> $A", ["--bos=none", "--eod=0"], [3, 4, 0, 5, 0], "bos: none; eod: 0 '<unk>'"),
        (None, ["--bos=</s>", "--eod=none"], [2, 3, 4, 2, 5], "bos: 2 '</s>'; eod: none"),
    ],
)
def test_documents_are_framed_as_told(
    run_prepare, write_corpus, write_tokenizer, capsys, template, flags, expected, told
):
    corpus = write_corpus("a.jsonl", ["a b", " ", "c"])
    assert run_prepare(corpus, "--tokenizer", write_tokenizer(template=template), *flags) == expected
    assert told in capsys.readouterr().out


def test_special_tokens_that_a_text_spells_are_not_doubled(run_prepare, write_corpus, write_tokenizer):
    arguments = write_corpus("a.jsonl", ["<s> a </s>"]), "--tokenizer", write_tokenizer(template="<s> $A </s>")
    assert run_prepare(*arguments) == [1, 3, 2]
    assert run_prepare(*arguments, "--literal_specials", out="literal") == [1, 0, 0, 0, 3, 0, 0, 0, 2]


def test_a_tokenizer_without_an_end_token_must_be_told_one(run_prepare, write_corpus, write_tokenizer):
    with pytest.raises(InputError, match="--eod"):
        run_prepare(write_corpus("a.jsonl", ["a"]), "--tokenizer", write_tokenizer(special=["<unk>"]))


def test_a_large_vocabulary_is_stored_as_int32(run_prepare, write_corpus, write_tokenizer, tmp_path):
    tokenizer = write_tokenizer(words=[f"w{number}" for number in range(3, 66_000)])
    assert run_prepare(write_corpus("a.jsonl", ["w65999 w4"]), "--tokenizer", tokenizer, dtype="int32") == [65999, 4, 2]
    assert (tmp_path / "out.idx").read_bytes()[17] == 4


def test_validation_takes_its_share_of_documents_and_all_their_copies(prepared_texts, write_corpus, tmp_path):
    texts = [f"{number:04}" for number in range(1000)]
    train = prepared_texts(write_corpus("a.jsonl", texts * 2), "--val_fraction=0.2")
    val = [bytes(row[:4].tolist()).decode() for row in np.fromfile(tmp_path / "out_val.bin", np.uint16).reshape(-1, 5)]
    assert sorted(train + val) == sorted(texts * 2)
    assert not set(train) & set(val)
    assert 150 < len(set(val)) < 250  # four standard deviations around 200

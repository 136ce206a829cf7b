import pytest
import tokenizers
from tokenizers import processors

from common.data.tokenizer import Tokenizer, load_tokenizer
from common.errors import InputError

TEXT = " naïve\t行 🙂\xad\0\n<|endoftext|> it 's ."


def test_bytes_are_utf8_and_come_back_as_text():
    tokenizer = load_tokenizer("bytes")
    assert tokenizer.encode("aé") == [97, 0xC3, 0xA9]
    assert tokenizer.decode([97, 0xC3, 0xA9, 256, 270, 0xC3]) == "aé<|endoftext|>\ufffd"


def test_a_files_truncation_padding_and_special_tokens_are_not_applied(write_tokenizer):
    tokenizer = load_tokenizer(write_tokenizer(template="<s> $A </s>") / "tokenizer.json")
    assert tokenizer.encode("a b c a b c") == [3, 4, 5, 3, 4, 5]
    assert tokenizer.vocab_size == 6


@pytest.mark.parametrize(
    ("settings", "bos_id", "eod_id"),
    [
        ({}, None, 2),
        ({"template": "<s> $A"}, 1, 2),
        ({"config": {"bos_token": "<s>"}}, None, 2),
        ({"config": {"bos_token": "<s>", "add_bos_token": True}}, None, 2),
        ({"config": {"eos_token": {"content": "<s>"}}}, None, 1),
        ({"special": ["<unk>"]}, None, None),
    ],
)
def test_the_special_tokens_follow_the_tokenizers_own_convention(write_tokenizer, tmp_path, settings, bos_id, eod_id):
    tokenizer = load_tokenizer(write_tokenizer(**settings))
    tokenizer.save(tmp_path / "copy")
    for each in (tokenizer, load_tokenizer(tmp_path / "copy")):
        assert (each.bos_id, each.eod_id) == (bos_id, eod_id)


@pytest.mark.parametrize("processor", [processors.BertProcessing, processors.RobertaProcessing])
def test_the_tokens_around_a_text_are_found_without_a_template(processor):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"x": 0, "[begin]": 1, "[end]": 2}, []))
    backend.post_processor = processor(("[end]", 2), ("[begin]", 1))
    tokenizer = Tokenizer(backend, {})
    assert (tokenizer.bos_id, tokenizer.eod_id) == (1, 2)


@pytest.mark.slow
def test_transformers_loads_a_saved_tokenizer_to_the_same_ids(write_tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")

    def through_transformers(name, folder):
        load_tokenizer(name).save(folder)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        return transformers.AutoTokenizer.from_pretrained(folder)

    loaded = through_transformers("bytes", tmp_path / "one")
    assert (loaded(TEXT).input_ids, loaded.eos_token_id) == (list(TEXT.encode()), 256)
    assert loaded.decode(list(TEXT.encode())) == TEXT
    loaded = through_transformers(write_tokenizer(template="<s> $A"), tmp_path / "two")
    assert (loaded("a b c a b").input_ids, loaded.eos_token_id) == ([1, 3, 4, 5, 3, 4], 2)


def test_a_folder_without_a_tokenizer_and_a_file_that_is_none_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "vocab.json").write_text('{"a": 1}')
    with pytest.raises(InputError, match=r"vocab\.json is not a tokenizer"):
        load_tokenizer(tmp_path / "vocab.json")

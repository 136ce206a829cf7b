"""Expected ids are those of transformers."""

import gzip
import json

import pytest

from common.data.prompts import Prompter, text_after
from common.data.tokenizer import ByteTokenizer, load_tokenizer
from common.errors import InputError
from tests.chats import TRIMMING, chat_tokenizer, turns, write_records

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return chat_tokenizer(folder, TRIMMING), load_tokenizer(folder)


@pytest.mark.parametrize(
    ("record", "messages", "tools"),
    [
        ({"messages": turns("a", "b", "c")}, turns("a", "b", "c"), None),
        ({"messages": turns("a", "its answer")}, turns("a"), None),
        ({"conversations": [{"from": "human", "value": "a"}], "system": "Be brief."}, [SYSTEM, *turns("a")], None),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, turns("Add.\n\n1, 2"), None),
        ({"prompt": turns("a"), "chosen": "b", "rejected": "c"}, turns("a"), None),
        ({"prompt": "a", "response": "b"}, turns("a"), None),
        ({"prompt": "a", "context": "b"}, turns("a\n\nb"), None),
        ({"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "c")}, turns("a"), None),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "c")}, turns("a"), None),
        ({"messages": turns("a"), "tools": TOOLS}, turns("a"), TOOLS),
    ],
)
def test_a_conversation_ends_where_the_answer_begins(tokenizers, record, messages, tools):
    theirs, ours = tokenizers
    wanted = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
    prompter = Prompter(ours, 264, chat=False)
    assert prompter.of(record) == wanted and prompter.turn_end_id == theirs.convert_tokens_to_ids("<|end|>")


@pytest.mark.parametrize("text", ["The tide", '[{"role": "user", "content": "a"}]'])
def test_a_text_meets_the_template_only_if_that_is_asked(tokenizers, text):
    theirs, ours = tokenizers
    assert Prompter(ours, 264, chat=False).of(text) == theirs.encode(text)
    asked = theirs.apply_chat_template(turns(text), add_generation_prompt=True, return_dict=False)
    assert Prompter(ours, 264, chat=True).of(text) == asked


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "one é\ntwo\n".encode()),
        ("p.txt", "\r\none é\r\n\r\ntwo".encode("utf-16")),
        ("p.jsonl", '{"prompt": "one é"}\n\n{"Text": "two"}'.encode("utf-8-sig")),
        ("p.jsonl.gz", gzip.compress(b'"one \\u00e9"\n{"prompt": "two", "completion": "three"}\n')),
        ("p.json", json.dumps(["one é", {"prompt": "two"}], indent=1).encode()),
    ],
    ids=["lines", "Windows", "BOM", "packed", "array"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Prompter(ByteTokenizer(), 257, chat=False).of_file(str(tmp_path / name)) == [[*"one é".encode()], [*b"two"]]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "holds no prompt"),
        (["a", {"title": "b"}], r"line 2: .*only \['title'\]"),
        ([{"messages": turns("a")}], "line 1: .*no chat template"),
        ([{"messages": [{"role": "assistant", "content": "a"}]}], "no message to answer"),
        (["\ud800"], "not UTF-8"),
        ([7], "no JSON object"),
        (["a"] * 4, "limit of 3 prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, records, words):
    with pytest.raises(InputError, match=words):
        Prompter(ByteTokenizer(), 257, chat=False).of_file(str(write_records(tmp_path / "p.jsonl", records)), most=3)


def test_an_answer_is_the_text_that_follows_its_prompt():
    assert text_after(ByteTokenizer(), "é".encode(), " 東".encode()) == " 東"

import json

import pytest

from common.errors import InputError


def nested(depth):
    return b'{"text": "deep", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


BROKEN = {
    "cut": (b'{"text": "never clos', "not valid JSON"),
    "two on a line": (b'{"text": "a"}{"text": "b"}', "not valid JSON"),
    "bad byte": (b'{"text": "\xff"}', "not UTF-8"),
    "just too deep": (nested(101), "100 levels"),
    "far too deep": (nested(100_000), "100 levels"),
    "too long": (json.dumps({"text": "x" * 2**20}).encode(), "--max_record_mb=1"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_line_is_named_or_else_skipped_and_counted(prepared_texts, write_corpus, capsys, kind):
    line, reason = BROKEN[kind]
    path = write_corpus("a.jsonl", b'{"text": "before"}\n\n' + line + b'\n{"text": "after"}\n')
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{reason}.*--skip_bad"):
        prepared_texts(path, "--max_record_mb=1")
    assert prepared_texts(path, "--max_record_mb=1", "--skip_bad") == ["before", "after"]
    assert f"broken records skipped: 1 (first: {path}, line 3" in capsys.readouterr().out


def test_empty_and_odd_records_are_counted_and_cost_no_good_one(prepared_texts, write_corpus, capsys):
    odd = [b"[1, 2]", b"null", b"{}", b'{"text": null}', b'{"text": 7}', b'{"text": ["a"]}']
    good = [nested(100), b'{"text": "tab\there", "n": NaN, "big": ' + b"9" * 5000 + b"}"]
    path = write_corpus("a.jsonl", b"\n".join([*odd, b'{"text": ""}', *good]))
    assert prepared_texts(path) == ["deep", "tab\there"]
    told = capsys.readouterr().out
    assert "records without text left out: 6" in told
    assert f"empty records left out: 1 (first: {path}, line 7)" in told


def test_half_an_emoji_is_replaced_and_counted(prepared_texts, write_corpus, capsys):
    assert prepared_texts(write_corpus("a.jsonl", ["a\ud83d b"])) == ["a\ufffd b"]
    assert "U+FFFD: 1" in capsys.readouterr().out


def test_a_file_with_another_field_name_is_not_dropped_silently(prepared_texts, write_corpus):
    files = write_corpus("a.jsonl", ["a"]), write_corpus("b.jsonl", b'{"content": "b"}')
    with pytest.raises(InputError, match=r"no record in .*b\.jsonl"):
        prepared_texts(*files)
    assert prepared_texts(*files, "--skip_bad") == ["a"]

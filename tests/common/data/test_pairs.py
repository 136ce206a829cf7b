"""Pairs of plain texts under the byte tokenizer, so that every row can be written out by hand. `$` is the end token."""

from dataclasses import replace

import numpy as np
import pytest

from common.checkpoints.state import RunState
from common.config.build import load_config
from common.config.schema import DataConfig
from common.data import packing
from common.data.corpus import holds_conversations, holds_pairs, open_corpus, open_validation
from common.data.loader import Cursor, Loader, carry_cursor, read_rows
from common.data.validation import validation_keys
from common.errors import InputError
from common.runs.data_order import DataOrder
from common.tools.cli import batch as batch_tool
from common.tools.cli.describe_shards import describe_shards
from common.training.data_banner import describe_corpus
from tests.chats import write_records

TWO = [("abc", "de", "f"), ("x", "y", "z")]  # 9 and 6 tokens; with the prompts twice, 11 and 6
NUMBERED = [(f"{n:02}" + "." * (n % 7), "y", "no") for n in range(20)]


@pytest.fixture
def shards(tmp_path, run_prepare):
    def shards(pairs, /, out="pairs", **keys):
        records = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
        run_prepare(write_records(tmp_path / f"{out}.jsonl", records), "--chat", out=out)
        usual = {"seq_len": 20, "pairs": True, "document_mask": True, "shuffle": False}
        return DataConfig((str(tmp_path / out),), **usual | keys)

    return shards


def text(tokens):
    return "".join({0: "_", 256: "$"}.get(token, chr(token)) for token in tokens.tolist())


def digits(values):
    return "".join(str(int(value)) for value in values)


@pytest.mark.parametrize(
    ("keys", "tokens", "documents", "answers", "counted"),
    [
        ({}, "abcde$cf$xy$xz$______", "00000000011111122222", "00111122233344400000", "00111011011011000000"),
        ({"seq_len": 14}, "abcde$cf$xy$xz$", "00000000011111", "00111122233344", "00111011011011"),
        (
            {"share_prompts": False},
            "abcde$abcf$xy$xz$____",
            "00000011111222333444",
            "00111100222333444000",
            "00111000110110110000",
        ),
    ],
)
def test_a_row_holds_whole_pairs(shards, keys, tokens, documents, answers, counted):
    data = shards(TWO, **keys)
    corpus = open_corpus(data, 257)
    batch = read_rows(corpus, data, [(corpus.train[0], 0)], padding=1)
    assert text(batch.tokens[0]) == tokens
    assert [digits(row[0]) for row in (batch.documents, batch.answers, batch.counted)] == [documents, answers, counted]
    assert batch.filled.tolist() == [min(len(tokens.rstrip("_")), data.seq_len), 0]
    assert batch.pair_count == 2 and not batch.answers[1].any() and not batch.counted[1].any()
    assert corpus.train[0].packing.fill == len(tokens.rstrip("_")) / len(tokens)


@pytest.mark.parametrize("share_prompts", [True, False])
def test_records_name_the_pairs_through_sources_shuffles_and_drops(shards, monkeypatch, share_prompts):
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 7)
    first, second = shards([*NUMBERED[:3], ("03" * 30, "y", "no"), *NUMBERED[4:9]]), shards(NUMBERED[9:], out="more")
    data = replace(first, train=first.train + second.train, weights=(1, 1), shuffle=True, too_long="drop")
    data = replace(data, seq_len=30, share_prompts=share_prompts)
    corpus = open_corpus(data, 257)
    loader, seen = Loader(corpus, data, 0, 3 * 30, 0, Cursor()), set()
    for step in range(8):
        for tokens, records in zip(loader.batch(step).tokens, loader.records(step), strict=True):
            prompts = [NUMBERED[record][0] for record in records]
            rows = [f"{prompt}y${prompt[-1] if share_prompts else prompt}no$" for prompt in prompts]
            assert text(tokens).rstrip("_") == "".join(rows)
            seen.update(records)
    assert seen == set(range(20)) - {3}
    banner = "\n".join(describe_corpus(corpus, 30, 1000))
    assert "9 pairs" in banner and "11 pairs" in banner and "1 that fits no window is dropped" in banner


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pairs": False}, "--data.pairs=true"),
        ({"packing": "stream", "seq_len": 8}, "data.packing=stream"),
        ({"document_mask": False}, "data.document_mask=false"),
        ({"boundaries": "token"}, "data.boundaries=token"),
        ({"too_long": "truncate"}, "data.too_long=truncate"),
        ({"seq_len": 7}, "1 of the 2 pairs .* pair 0.* --data.seq_len=8 or more, or --data.too_long=drop"),
        ({"seq_len": 9, "share_prompts": False}, "prompts twice.* --data.seq_len=10 "),
        ({"seq_len": 4, "too_long": "drop"}, "2 of the 2 pairs"),
        ({"val": ("builtin:stdlib",)}, "but builtin:stdlib does not"),
    ],
)
def test_what_would_spoil_a_pair_is_refused(shards, monkeypatch, keys, words):
    monkeypatch.setattr("common.data.corpus.builtin_tokens", lambda *_: np.arange(100))
    with pytest.raises(InputError, match=words):
        open_corpus(shards(TWO, **keys), 257)


def test_the_shards_say_whether_they_hold_pairs_even_without_their_record(shards, run_prepare, tmp_path):
    data = shards(TWO)
    run_prepare(write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}]), "--chat", out="chats")
    chats = (str(tmp_path / "chats"),)
    (tmp_path / "pairs.twinring.json").unlink()
    assert holds_pairs(data.train) and holds_conversations(data.train) and not holds_pairs(chats)
    assert open_validation(replace(data, train=(), val=data.train, pairs=False), 257).has_pairs
    with pytest.raises(InputError, match="holds no preference pairs"):
        open_corpus(replace(data, train=chats), 257)
    with pytest.raises(InputError, match=r"chats\.bin does not"):
        open_corpus(replace(data, train=data.train + chats), 257)
    # Releases that know only conversations refuse a mask that has not one byte for each token.
    assert (tmp_path / "pairs.mask").stat().st_size != (tmp_path / "pairs.bin").stat().st_size // 2


def test_a_mask_with_other_parts_changes_the_fingerprint_and_a_damaged_one_is_refused(shards, tmp_path):
    data, mask = shards(TWO), tmp_path / "pairs.mask"
    before, content = open_corpus(data, 257).fingerprint, mask.read_bytes()
    mask.write_bytes(b"\4" + content[1:])
    corpus = open_corpus(data, 257)
    assert corpus.fingerprint != before
    with pytest.raises(InputError, match="damaged"):
        read_rows(corpus, data, [(corpus.train[0], 0)])
    mask.write_bytes(content[:15])
    with pytest.raises(InputError, match="missing or cut"):
        open_corpus(data, 257)


@pytest.mark.parametrize("fraction", [0.001, 0.23, 0.999])
def test_val_fraction_loses_no_pair(shards, fraction):
    corpus = open_corpus(shards(NUMBERED, val_fraction=fraction), 257)
    kept, held = corpus.train[0], corpus.val[0]
    assert kept.pairs + held.pairs == 20
    assert text(held.stream.read(0, 2)) == f"{kept.pairs:02}"


def test_unsharing_the_prompts_is_another_packing(shards):
    data = shards(TWO)
    corpus, unshared, cursor = open_corpus(data, 257), replace(data, share_prompts=False), Cursor(windows=5)
    assert carry_cursor(corpus, cursor, data, 0, data, 0) == (cursor, None)
    assert carry_cursor(corpus, cursor, data, 0, unshared, 0)[0] == Cursor(order=1, credit=5)
    assert validation_keys(data) != validation_keys(unshared)
    assert validation_keys(DataConfig()) == validation_keys(DataConfig(share_prompts=False))


def test_inspect_and_batch_label_both_answers(shards, tmp_path, capsys):
    data = shards(TWO[::-1])
    lines = describe_shards(data.train, 20)
    assert "preference pairs: 2, each one document" in lines
    assert [line.replace("<|endoftext|>", "") for line in lines[-3:]] == [
        "  prompt: x",
        "  chosen: ⟦y⟧",
        "  rejected: ⟦z⟧",
    ]
    keys = {f"data.{name}": getattr(data, name) for name in ("train", "seq_len", "pairs", "document_mask")}
    config = load_config(None, keys | {"model.vocab_size": 257, "train.global_batch_tokens": 40})
    DataOrder.of(config, open_corpus(config.data, 257), RunState()).append_to(tmp_path)
    batch_tool.run([str(tmp_path), "--step=0"])
    shown = capsys.readouterr().out.replace("<|endoftext|>", "")
    assert "pair 1, positions 0 to 8\n--- prompt\nabc\n--- chosen\n⟦de⟧\n--- rejected\n⟦f⟧\n" in shown
    batch_tool.run([str(tmp_path), "--step=0", f"--out={tmp_path / 'step.npz'}"])
    with np.load(tmp_path / "step.npz") as arrays:
        assert arrays["records"].tolist() == [1, 0, 1, 0]
        assert digits(arrays["answers"][1]) == "00111122233344400000"

import gzip
import struct

import numpy as np
import pytest

from common.data.shards import open_shard
from common.data.stream import ShardStream
from common.errors import InputError

TOKENS = [(7919 * number) % 50_000 for number in range(300)]
WIDE_TOKENS = [(7919 * number) % 150_000 for number in range(300)]


def read_all(path, vocab_size=50304, bin_dtype="auto"):
    stream = ShardStream([open_shard(path, vocab_size, bin_dtype)], vocab_size)
    return stream.read(0, len(stream)).tolist()


@pytest.mark.parametrize("kind", ["npy", "bare", "llmc", "megatron"])
def test_every_format_gives_back_its_narrow_tokens(write_shard, kind):
    assert read_all(write_shard("a", TOKENS, kind)) == TOKENS


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("npy", "int64"),
        ("npy", ">u4"),
        ("npy", "uint64"),
        ("bare", "uint32"),
        ("llmc", "uint32"),
        ("megatron", "int32"),
    ],
)
def test_every_format_gives_back_its_wide_tokens(write_shard, kind, dtype):
    assert read_all(write_shard("a", WIDE_TOKENS, kind, dtype), 150_000) == WIDE_TOKENS


@pytest.mark.parametrize(("kind", "name"), [("npy", "a.bin"), ("llmc", "a.npy"), ("bare", "a.npy"), ("llmc", "a.dat")])
def test_content_decides_the_format_not_the_name(write_shard, tmp_path, kind, name):
    assert read_all(write_shard("b", TOKENS, kind).rename(tmp_path / name)) == TOKENS


@pytest.mark.parametrize("kind", ["npy", "llmc", "megatron"])
@pytest.mark.parametrize("size", [lambda size: size - 2, lambda size: size + 2, lambda size: 20])
def test_a_file_of_another_size_than_promised_is_refused_by_name(write_shard, kind, size):
    path = write_shard("cut", TOKENS, kind)
    with path.open("r+b") as file:
        file.truncate(size(path.stat().st_size))
    with pytest.raises(InputError, match=path.name):
        open_shard(path, 50304)


def test_a_bare_file_that_ends_inside_a_token_is_refused(write_shard):
    path = write_shard("cut", TOKENS, "bare")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"cut\.bin.*whole number"):
        open_shard(path, 50304)


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: index[:-3],
        lambda index: index[:12],
        lambda index: b"X" + index[1:],
        lambda index: index[:17] + b"\x07" + index[18:],  # float32
        lambda index: index[:34] + struct.pack("<i", 149) + index[38:],  # the first length
        lambda index: index[:18] + struct.pack("<Q", 2**62) + index[26:],  # the count of sequences
    ],
)
def test_a_damaged_index_is_refused_by_name(write_shard, tmp_path, damage):
    path, index = write_shard("a", TOKENS, "megatron"), tmp_path / "a.idx"
    index.write_bytes(damage(index.read_bytes()))
    with pytest.raises(InputError, match=r"a\.idx"):
        open_shard(path, 50304)


@pytest.mark.parametrize(
    ("tokens", "dtype", "vocab_size"),
    [
        (TOKENS, "uint32", 50304),
        ([token % 200 for token in TOKENS], "uint32", 272),
        (WIDE_TOKENS, "int64", 150_000),
        (TOKENS, "uint16", 150_000),
        ([token % 200 for token in TOKENS], "uint16", 150_000),
    ],
)
def test_a_wrong_width_is_caught_and_the_suggested_key_reads_the_file(write_shard, tokens, dtype, vocab_size):
    path = write_shard("a", tokens, "bare", dtype)
    with pytest.raises(InputError, match=rf"a\.bin.*--data.bin_dtype={dtype}"):
        open_shard(path, vocab_size)
    assert read_all(path, vocab_size, dtype) == tokens


@pytest.mark.parametrize(
    "tokens", [[0] * 100, [1, 0] * 50, [12345] * 100, [*range(15), 256] * 9, list(b"some text " * 9)]
)
def test_plain_patterns_are_not_mistaken_for_another_width_or_for_text(write_shard, tokens):
    assert read_all(write_shard("a", tokens, "bare")) == tokens


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_corpus_given_as_a_shard_points_to_prepare(write_corpus, pack):
    path = write_corpus("a.bin", pack(b'{"text": "the quick brown fox jumps over the lazy dog"}\n' * 10))
    with pytest.raises(InputError, match="twinring prepare"):
        open_shard(path, 50304)


@pytest.mark.parametrize("array", [np.zeros(9, np.float32), np.zeros((3, 3), np.int32), np.array([{}, 1], object)])
def test_an_array_that_is_not_one_row_of_integers_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match="one row of integers"):
        open_shard(tmp_path / "a.npy", 50304)

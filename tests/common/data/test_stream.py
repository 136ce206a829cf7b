import random
import tracemalloc

import pytest

from common.config.schema import DataConfig
from common.data.corpus import open_corpus
from common.data.loader import Cursor, Loader
from common.data.shards import open_shard
from common.data.stream import ShardStream, fingerprint
from common.errors import InputError
from common.training.data_banner import describe_corpus


def stream_of(*paths, vocab_size=1000):
    return ShardStream([open_shard(path, vocab_size) for path in paths], vocab_size)


def test_any_read_across_short_and_empty_shards_equals_the_slice(write_shard):
    cuts, kinds = [0, 1, 1, 4, 90, 91, 97, 300], ["npy", "bare", "llmc", "megatron"]
    stream = stream_of(*(write_shard(str(i), range(cuts[i], cuts[i + 1]), kinds[i % 4]) for i in range(7)))
    chance = random.Random(0)
    for start, stop in [(0, 300), *(sorted(chance.sample(range(301), 2)) for _ in range(200))]:
        assert stream.read(start, stop).tolist() == list(range(start, stop))


@pytest.mark.parametrize("token", [1000, -1, 2**32 + 5])
def test_a_token_outside_the_vocabulary_is_named_with_its_file_and_place(write_shard, token):
    stream = stream_of(write_shard("good", [1, 2]), write_shard("bad", [3, 4, token], dtype="int64"))
    with pytest.raises(InputError, match=rf"bad\.npy holds token {token} at position 2.*vocab_size=1000"):
        stream.read(0, 5)


def test_a_part_of_a_stream_counts_places_from_its_own_start(write_shard):
    paths = [write_shard(name, range(n, n + 10), "megatron", lengths=[3, 7]) for name, n in (("a", 0), ("b", 10))]
    part = ShardStream([open_shard(path, 20) for path in paths], 20, with_indexes=True).between(2, 19).between(6, 14)
    assert part.read(0, len(part)).tolist() == list(range(8, 16))
    assert part.document_starts(0, len(part)).tolist() == [2, 5]


def test_a_shard_that_shrinks_during_the_run_is_named(write_shard):
    path = write_shard("a", range(100), "bare")
    stream = stream_of(path)
    path.write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.bin changed"):
        stream.read(0, 10)


def test_the_fingerprint_follows_the_tokens_not_the_files(write_shard):
    whole = fingerprint(stream_of(write_shard("a", range(900))))
    assert fingerprint(stream_of(write_shard("b", range(7), "llmc"), write_shard("c", range(7, 900), "bare"))) == whole
    assert fingerprint(stream_of(write_shard("d", range(1, 901)))) != whole


def test_a_trillion_tokens_open_and_shuffle_in_a_few_megabytes(tmp_path):
    with (tmp_path / "sparse.bin").open("wb") as file:
        try:
            file.truncate(2 * 10**12)
        except OSError:
            pytest.skip("this file system has no sparse file of that size")
    data = DataConfig(train=(file.name,), seq_len=1024)
    tracemalloc.start()
    try:
        corpus = open_corpus(data, 50304)
        batch = Loader(corpus, data, 0, 8192, 0, Cursor()).batch(10**8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "sparse.bin").unlink()
    assert "1,000,000,000,000 tokens" in describe_corpus(corpus, 1024, 1)[0]
    assert batch.tokens.shape == (8, 1025)
    assert peak < 8 * 2**20

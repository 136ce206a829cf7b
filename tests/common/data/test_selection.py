"""What a folder of shards gives to training and to validation."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.config.schema import DataConfig
from common.data.corpus import open_corpus
from common.data.shards import open_shard
from common.data.stream import ShardStream
from common.errors import InputError
from common.training.data_banner import describe_corpus
from tests.common.data.conftest import write_megatron


def names(sources):
    return [shard.path.stem for source in sources for shard in source.stream.shards]


def opened(train, val=()):
    return open_corpus(DataConfig(train=(str(train),), val=tuple(map(str, val)), seq_len=4), 1000)


@pytest.mark.parametrize(
    ("train", "val", "neither"),
    [
        (["web"], ["web_val"], []),
        (["fineweb_train_000001", "fineweb_train_000002"], ["fineweb_val_000000"], []),
        (["train"], ["val"], ["test"]),
        (["c4_train_text_document"], ["c4_validation_text_document"], []),
        (["web"], ["web_val"], ["web_train_indexmap_8ns_4sl_1234s_doc_idx", "ab12-GPTDataset-train-shuffle_index"]),
    ],
)
def test_one_folder_serves_both_splits(train, val, neither, write_shard, tmp_path):
    for number, name in enumerate([*train, *val, *neither]):
        write_shard(name, range(number, number + 20))
    corpus = opened(tmp_path, [tmp_path])
    assert (names(corpus.train), names(corpus.val)) == (train, val)
    assert f"{val[0]}.npy (another split)" in " ".join(describe_corpus(opened(tmp_path), 4, 1))


def test_a_name_that_only_holds_such_a_word_is_training_data(write_shard, tmp_path):
    for number, name in enumerate(["contest", "dev_docs", "medieval", "test_suites_code"]):
        write_shard(name, range(number, number + 20))
    assert len(names(opened(tmp_path).train)) == 4


def test_a_link_to_a_shard_is_left_out_and_a_copy_under_a_name_of_its_own_is_named(write_shard, tmp_path):
    shutil.copy(write_shard("a", range(20)), tmp_path / "b.npy")
    (tmp_path / "latest.npy").symlink_to("a.npy")
    said = " ".join(opened(tmp_path).warnings)
    assert "looks like a copy of" in said and "leaves out latest.npy" in said


def test_another_file_of_llm_c_is_no_shard(write_shard):
    with pytest.raises(InputError, match=r"llm\.c's model, tokenizer or benchmark"):
        opened(write_shard("hellaswag", [20240522, *range(300)], "bare", "uint32"))


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=12), st.data())
def test_the_index_gives_the_first_token_of_each_document(tmp_path_factory, documents, data):
    """Documents of several sequences, some of them empty, in two shards."""
    folder, documents = tmp_path_factory.mktemp("index"), [[1], *documents]
    lengths = [length for document in documents for length in document]
    edges = np.cumsum([0, *map(len, documents)]).tolist()
    paths = [write_megatron(folder / name, [1] * sum(lengths), "uint16", lengths, edges) for name in "ab"]
    stream = ShardStream([open_shard(path, 10) for path in paths], 10, with_indexes=True)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(stream))] * 2)))
    firsts = np.cumsum([0, *map(sum, documents * 2)])
    assert set(stream.document_starts(start, stop).tolist()) == {first for first in firsts if start <= first < stop}

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.config.schema import DataConfig
from common.data.corpus import open_corpus
from common.data.loader import Cursor, Loader, carry_cursor
from common.data.packing import pack


@given(st.lists(st.integers(1, 12), min_size=1, max_size=700))
def test_every_document_is_in_one_window_and_none_overflows(lengths):
    order, edges = pack(np.array(lengths), 12)
    assert sorted(order) == list(range(len(lengths))) and edges[-1] == len(lengths) and (np.diff(edges) > 0).all()
    assert np.add.reduceat(np.array(lengths)[order], edges[:-1]).max() <= 12


def test_long_tailed_lengths_fill_a_32k_window():
    lengths = np.random.default_rng(0).lognormal(7.5, 1.3, 20_000).clip(2, 32_769).astype(np.int64)
    assert lengths.sum() / (32_769 * (len(pack(lengths, 32_769)[1]) - 1)) > 0.99


@pytest.mark.parametrize(("too_long", "lost"), [("auto", 0), ("truncate", 11), ("drop", 19)])
def test_an_epoch_holds_each_target_once_and_no_padding_counts(tmp_path, too_long, lost):
    lengths = [3, 9, 1, 20, 5, 4, 2]
    tokens = np.arange(1, sum(lengths) + 1, dtype=np.uint16)
    tokens[np.cumsum(lengths) - 1] = 99
    np.save(tmp_path / "tokens.npy", tokens)
    data = DataConfig((str(tmp_path),), seq_len=8, document_mask=True, eod_id=99, packing="whole", too_long=too_long)
    corpus = open_corpus(data, 100)
    loader = Loader(corpus, data, 0, 8 * corpus.train[0].windows(8), 0, Cursor())
    pairs = {(int(a), int(b)) for a, b in pairwise(tokens) if a != 99}
    for batch in (loader.batch(0), loader.batch(1)):
        found = list(
            zip(batch.tokens[:, :-1][batch.counted].tolist(), batch.tokens[:, 1:][batch.counted].tolist(), strict=True)
        )
        assert len(found) == len(set(found)) == len(pairs) - lost and set(found) <= pairs
        assert not (batch.counted[:, :-1] & (np.diff(batch.documents) != 0)).any()
    stream = DataConfig(data.train, seq_len=8)
    assert carry_cursor(corpus, Cursor(5), data, 0, data, 0) == (Cursor(5), None)
    assert "fresh order" in carry_cursor(corpus, Cursor(5), stream, 0, data, 0)[1]

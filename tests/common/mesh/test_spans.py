"""A scalar recurrence and a convolution, put together from each rank's tables, against those of the whole row."""

import numpy as np
import pytest

from common.mesh.layout import Layout
from common.mesh.spans import spans_of

BALANCES = {"none": {"headtail": False}, "headtail": {}, "documents": {"by_documents": True}}


def random_layout(generator, balance):
    ring, all_to_all, half, tp, reach = generator.integers(1, (5, 5, 7, 3, 8)).tolist()
    length = 2 * half * ring * all_to_all
    window = int(generator.integers(1, length))
    layers = {"windows": (window,), "layers": ((0, 1), (window, 2))} if generator.random() < 0.3 else {}
    mesh = {"dp": 2, "cp": ring * all_to_all, "all_to_all_size": all_to_all, "tp": tp}
    return Layout(length, reach=reach, **mesh, **layers, **BALANCES[balance])


def of_the_whole_row(documents, x, decay, reach):
    """After each token: the state, and the document's last inputs, that token's included."""
    states, windows = [], []
    for position, document in enumerate(documents):
        if position == 0 or document != documents[position - 1]:
            state, window = 0.0, [0.0] * (reach + 1)
        state, window = decay[position] * state + x[position], [*window[1:], x[position]]
        states.append(state)
        windows.append(window)
    return np.array(states), np.array(windows)


def of_one_rank(depth, x, decay, reach):
    """The same as if each span were a document, and what remains of the state with which the span begins."""
    spans = np.cumsum(depth == 0)
    assert np.array_equal(depth, np.arange(len(depth)) - np.searchsorted(spans, spans))
    remains = np.concatenate([decay[spans == span].cumprod() for span in np.unique(spans)])
    return *of_the_whole_row(spans, x, decay, reach), remains


def what_enters(crossings, by_rank, tables):
    """The state and the halo at each of one rank's slots, from what all ranks leave with."""
    leaving = [[table.leaving.T @ values for values in own] for table, own in zip(tables, by_rank, strict=True)]
    ends, windows, remains = map(np.concatenate, zip(*leaving, strict=True))
    along_chain = [0.0]
    for slot, continues in zip(crossings.chain, crossings.continues, strict=True):
        along_chain.append(ends[slot] + remains[slot] * along_chain[-1] * continues)
    return np.array(along_chain)[crossings.takes + 1], np.append(windows[:, 1:], 0)[crossings.halo]


@pytest.mark.parametrize("balance", BALANCES)
def test_spans_put_together_give_the_whole_rows_recurrence_and_convolution(balance):
    """Too few slots would show as well: a span without one would begin from nothing."""
    generator = np.random.default_rng(0)
    for _ in range(100):
        layout = random_layout(generator, balance)
        length, reach = layout.seq_len, layout.reach
        begins = generator.random(length) < generator.choice([0, 0.03, 0.15, 0.6, 1])
        documents = np.cumsum(begins) - begins[0]
        x, decay = generator.uniform(0.5, 1, (2, length))
        states, windows = of_the_whole_row(documents, x, decay, reach)
        stop = int(generator.integers(length + 1)) if layout.cp == 1 or generator.random() < 0.5 else None

        groups = layout.sequence_groups()
        ranks = groups[generator.integers(len(groups))]
        held = [layout.positions(rank, documents) for rank in ranks]
        spans = [spans_of(layout, rank, documents, None if stop is None else np.array([stop])) for rank in ranks]
        by_rank = [of_one_rank(one.depth, x[mine], decay[mine], reach) for one, mine in zip(spans, held, strict=True)]
        tables = [one.crossings for one in spans]

        for crossings, mine, (own_states, own_windows, remains) in zip(tables, held, by_rank, strict=True):
            entering, halos = what_enters(crossings, by_rank, tables)
            found_states = own_states + remains * (crossings.entering @ entering[:-1])
            halo_then_zeros = np.pad(halos[:-1], ((0, 0), (0, reach)))
            near = np.lib.stride_tricks.sliding_window_view(halo_then_zeros, reach + 1, axis=1)
            found_windows = own_windows + crossings.near_start @ near.reshape(-1, reach + 1)
            counts, told = mine < (length if stop is None else stop), (layout, documents, stop)
            assert np.allclose(found_states[counts], states[mine][counts], rtol=1e-12, atol=0), told
            assert np.array_equal(found_windows[counts], windows[mine][counts]), told
            assert entering[-1] == pytest.approx(states[stop - 1] if stop else 0, rel=1e-12), told
            assert np.array_equal(halos[-1], windows[stop - 1, 1:] if stop else np.zeros(reach)), told

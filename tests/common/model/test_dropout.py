import numpy as np
import pytest

from common.model.dropout import in_layer, is_kept, token_keys


def mask(seed=0, step=0, row=0, position=0, layer=0, leaf="lora_q_a", column=0, rate=0.5, dtype=np.int32):
    """[512 positions, 512 columns]"""
    keys = token_keys(seed, np.array([[[step, row]]]), position + np.arange(512)[None]).astype(dtype)
    return is_kept(in_layer(keys, layer), leaf, column + np.arange(512, dtype=dtype), rate)[0]


def deviations(share, expected, draws):
    return np.abs(share - expected) / np.sqrt(expected * (1 - expected) / draws)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_the_asked_share_is_dropped_of_every_token_and_column(rate):
    dropped = ~mask(rate=rate)
    assert deviations(dropped.mean(), rate, dropped.size) < 4
    for axis in (0, 1):
        assert np.square(deviations(dropped.mean(axis), rate, 512)).mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    "other",
    [{name: 1} for name in ("seed", "step", "row", "position", "layer", "column")]
    + [{"leaf": "lora_k_a"}, {"seed": 2**64}, {"column": 2**12}, {"position": 2**20}],
    ids=str,
)
def test_a_mask_says_nothing_of_the_next(other):
    agree = mask() == mask(**other)
    assert deviations(agree.mean(), 0.5, agree.size) < 4


def test_a_step_and_a_row_cannot_stand_in_for_each_other():
    assert deviations((mask(step=1, row=2) == mask(step=2, row=1)).mean(), 0.5, 512**2) < 4


def test_integers_of_32_and_of_64_bits_give_the_same_mask():
    assert (mask(dtype=np.int32) == mask(dtype=np.int64)).all()

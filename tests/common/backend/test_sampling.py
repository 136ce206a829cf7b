import numpy as np
import pytest

from common.backend.sampling import Sampler
from common.errors import Fault


def sampler(vocab_size=4, **options):
    return Sampler(np.random.default_rng(0), vocab_size, **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # 7 of the 9 that top-k leaves
        ({"banned": [1, 500]}, [1, 0, 2, 3]),
    ],
)
def test_the_chances_are_those_worked_out_by_hand(options, weights):
    assert sampler(**options).chances(np.log([1, 4, 2, 3])) == pytest.approx(np.divide(weights, sum(weights)))


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_padding_is_never_sampled_however_likely(temperature):
    sample = sampler(3, temperature=temperature)
    assert max(sample(np.array([0, 1, 2, 50, 50.0])) for _ in range(200)) == 2


def test_draws_follow_the_chances():
    sample = sampler()
    counts = np.bincount([sample(np.log([1, 4, 2, 3])) for _ in range(3000)])
    assert counts / 3000 == pytest.approx([0.1, 0.4, 0.2, 0.3], abs=0.03)


def test_logits_that_are_not_finite_are_a_fault():
    with pytest.raises(Fault, match="not finite"):
        sampler()(np.array([0, np.nan, 0, 0]))

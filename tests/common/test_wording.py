import pytest

from common.wording import count_of


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((1, "step"), "1 step"),
        ((0, "key"), "0 keys"),
        ((2, "entry"), "2 entries"),
        ((2, "process"), "2 processes"),
        ((2, "micro-batch"), "2 micro-batches"),
        ((1001, "token", ","), "1,001 tokens"),
        ((1.0002, "epoch", ".3g"), "1 epoch"),
        ((1.5, "epoch", ".3g"), "1.5 epochs"),
    ],
)
def test_a_noun_agrees_with_the_number_as_it_is_shown(arguments, text):
    assert count_of(*arguments) == text

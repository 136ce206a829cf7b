import pytest

from common.config.build import load_config
from common.config.schedule import learning_rate
from common.config.schema import ScheduleConfig

REFERENCE = load_config("llama_1b_stage2_32k").schedule


@pytest.mark.parametrize(
    ("step", "rate"), [(0, 6e-6), (99, 6e-4), (1276, 6e-4), (1277, 6e-4 - 5.4e-4 / 950), (1751, 3.3e-4), (2226, 6e-5)]
)
def test_wsd_of_the_reference_run(step, rate):
    assert learning_rate(REFERENCE, 2227, step) == pytest.approx(rate, rel=1e-12)


@pytest.mark.parametrize(("step", "rate"), [(749, 6e-4), (750, 1.8e-6), (763, 2.52e-5), (849, 1.8e-4), (2226, 6e-5)])
def test_rewarmup_of_the_reference_run(step, rate):
    assert learning_rate(REFERENCE, 2227, step, rewarmup_anchor=750) == pytest.approx(rate, rel=1e-12)


@pytest.mark.parametrize(("kind", "rates"), [("cosine", [0.5, 1, 0.8, 0.4, 0.2]), ("constant", [0.5, 1, 1, 1, 1])])
def test_the_other_kinds(kind, rates):
    schedule = ScheduleConfig(kind, max_lr=1, min_lr_ratio=0.2, warmup_steps=2)
    assert [learning_rate(schedule, 5, step) for step in range(5)] == pytest.approx(rates)

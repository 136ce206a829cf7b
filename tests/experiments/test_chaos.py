from collections import Counter

import pytest

from experiments.chaos import Training, plan_faults, run_trial
from tests.jobs import server


def test_twenty_faults_deal_every_kind_to_every_rank():
    faults = plan_faults(20, ranks=3, seed=0)
    assert len(Counter((fault.kind, fault.rank) for fault in faults)) == 9
    assert faults == plan_faults(20, 3, seed=0) != plan_faults(20, 3, seed=1)


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
@pytest.mark.thorough
def test_a_short_trial_names_each_culprit_and_ends_as_if_undisturbed(tmp_path, capsys):
    training = Training("torch", server("torch"), ranks=2, steps=50, timeout_s=4)
    assert run_trial(training, plan_faults(3, 2, seed=0), tmp_path)
    assert "3 of 3 faults were handled right" in capsys.readouterr().out

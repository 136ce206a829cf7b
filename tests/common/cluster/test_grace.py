import pytest

from common.cluster.site import warning_of_short_grace

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a"}


@pytest.mark.parametrize(
    ("variables", "needed_s", "warns"),
    [
        (TORCHRUN, 31, True),
        (TORCHRUN, 29, False),
        (TORCHRUN | {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGINT"}, 31, False),
        ({}, 31, False),
    ],
)
def test_a_run_is_warned_if_torchrun_would_kill_it_30_seconds_into_its_save(variables, needed_s, warns, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ("kills its ranks 30 s after" in (warning_of_short_grace(needed_s) or "")) == warns

import os

import pytest

from common.cluster.cores import granted_cores


@pytest.mark.parametrize(
    ("files", "slurm", "expected"),
    [
        ({"cpu.max": "max 100000"}, None, 16),
        ({"cpu.max": "250000 100000"}, None, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, None, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "8", 8),
    ],
)
def test_the_tightest_grant_of_cores_counts(monkeypatch, tmp_path, files, slurm, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm or "")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert granted_cores(tmp_path) == expected

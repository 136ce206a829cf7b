"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def granted_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of the affinity mask, a container's quota and Slurm's grant."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return min(limit for limit in limits if limit > 0)

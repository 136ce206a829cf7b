"""What a launcher, a scheduler or the environment will do to a run, as far as that shows before it starts."""

import os
import re
import subprocess
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from common.config.schema import WatchdogConfig

_TORCHRUN_GRACE_S = 30


def warning_of_short_grace(needed_s: float) -> str | None:
    """If torchrun would kill a rank before it has saved. `needed_s` is the time from a signal to the end of a save."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if not (is_torchrun and "SIGTERM" in os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM")):
        return None
    asked = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    grace_s = int(asked) if asked.isdecimal() and _torch_release() >= (2, 13) else _TORCHRUN_GRACE_S
    if needed_s <= grace_s:
        return None
    return (
        f"torchrun kills its ranks {grace_s} s after a SIGTERM, but stopping takes {needed_s:.0f} s; stop with "
        "the file STOP, or start as the script from `twinring sbatch` does"
    )


def warnings_of_slurm(save_s: float) -> Iterator[str]:
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        return
    job = _show("job", job_id)
    if job.get("Requeue") == "0" and job.get("BatchFlag") == "1":
        yield "this job cannot be requeued; submit it with --requeue"
    partition = _show("partition", job["Partition"]) if "Partition" in job else {}
    grace = partition.get("GraceTime", "")
    if re.search("REQUEUE|CANCEL", partition.get("PreemptMode", "")) and grace.isdecimal() and int(grace) < save_s:
        yield (
            f"partition {job['Partition']} preempts with GraceTime={grace}, and a save takes {save_s:.2g} s; unless "
            "KillWait or your QOS gives more, a preemption loses the steps since the last checkpoint"
        )


def warnings_of_nccl(watchdog: WatchdogConfig) -> Iterator[str]:
    """Of settings with which the user overrides ours."""
    heartbeat = os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "")
    if heartbeat.isdecimal() and int(heartbeat) < 1.5 * watchdog.timeout_s:
        yield f"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC={heartbeat} may end a rank before the watchdog names it; unset it"
    if os.environ.get("TORCH_NCCL_HIGH_PRIORITY") == "0":
        yield "with TORCH_NCCL_HIGH_PRIORITY=0, a transfer can wait for the attention that should hide it; unset it"


def _show(kind: str, name: str) -> dict[str, str]:
    try:
        shown = subprocess.run(["scontrol", "show", kind, name], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):  # a container may have no Slurm commands
        return {}
    return dict(reversed(re.findall(r"(\w+)=(\S*)", shown)))


def _torch_release() -> tuple[int, ...]:
    try:
        return tuple(map(int, version("torch").split(".")[:2]))
    except PackageNotFoundError:
        return ()

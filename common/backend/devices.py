"""What both backends need to know about this machine."""

import ctypes
import math
import os
import platform
import resource
import sys
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from common.errors import InputError
from common.files import users_cache
from common.step.backend import Memory

PROBE_SIZE = {"cpu": 256, "cuda": 2048}  # under a millisecond
_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd")
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def resolve_device(asked: str, gpus: int, backend: str, warn: Callable[[str], None]) -> str:
    remedy = f"install a GPU build of {backend} (docs/install.md), and check CUDA_VISIBLE_DEVICES"
    if asked == "cuda" and not gpus:
        raise InputError(f"run.device=cuda, but {backend} finds no GPU; {remedy}, or use run.device=cpu")
    if asked == "auto" and not gpus and any(Path(node).exists() for node in _DRIVER_NODES):
        if not (choice := _choice_of_cpu(backend)):
            raise InputError(
                f"this machine has a GPU driver, but {backend} finds no GPU; {remedy}. "
                "To use the CPU, give --run.device=cpu"
            )
        warn(f"{choice} hides the GPUs, so {backend} runs on the CPU")
    return "cuda" if gpus and asked != "cpu" else "cpu"


def _choice_of_cpu(backend: str) -> str | None:
    """The variable with which the user has asked for it."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME") if backend == "jax" else ():
        if os.environ.get(name) == "cpu":
            return f"{name}=cpu"
    return next((f"{name}={os.environ[name]}" for name in _VISIBLE_DEVICES if os.environ.get(name) in ("", "-1")), None)


def sees_one_gpu() -> bool:
    """As a task that its launcher has bound to one, or a container that was given one. It asks no framework."""
    if visible := next(filter(None, map(os.environ.get, _VISIBLE_DEVICES)), None):
        return "," not in visible
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) == 1


def compile_cache(setting: str | None, backend: str) -> Path | None:
    """None if it is switched off, or if there is nowhere to write."""
    if setting == "off":
        return None
    try:
        root = Path(setting or users_cache()).expanduser()
        (root / backend).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        if setting:
            raise InputError(f"cannot make speed.compile_cache={setting}: {error}; give another, or off") from None
        return None
    return root / backend


def cpu_name() -> str:
    return f"CPU ({platform.machine()})"


def keep_freed_memory() -> None:
    """As a GPU's allocator does. glibc would hand a step's activations back, and fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, most_mappings = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_mappings, 0)


def host_memory() -> Memory:
    """The process's peak resident size. The C allocator does not say how much of it is live."""
    status = Path("/proc/self/status")
    if status.exists() and "VmHWM:" in (text := status.read_text()):
        peak_mb = int(text.partition("VmHWM:")[2].split()[0]) / 2**10  # getrusage would count the parent's peak too
    else:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Memory(peak_mb, peak_mb)


def granted_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes: the least of the host's memory, a container's limit and Slurm's grant."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    by_unit = [[f"SLURM_MEM_PER_{unit}", f"SLURM_{unit}S_ON_NODE"] for unit in ("CPU", "GPU")]
    for factors in (["SLURM_MEM_PER_NODE"], *by_unit):
        with suppress(KeyError, ValueError):
            limits.append(2**20 * math.prod(int(os.environ[name]) for name in factors))
    return min(limit for limit in limits if limit > 0)


def interface_of(address: str) -> str | None:
    """An IPv6 address may end in its zone, after a percent sign."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    return None


def fastest_of_two(work: Callable[[], object]) -> float:
    """The first call may compile, or find the caches cold."""
    return min(timeit.repeat(work, number=1, repeat=2))

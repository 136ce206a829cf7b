"""This process's place in a job, as its launcher describes it."""

import contextlib
import ipaddress
import random
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from common.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    address: str = LOOPBACK  # of rank 0
    port: int = 0  # of the roll call; rank 0 picks the framework's port there

    @property
    def is_local(self) -> bool:
        return is_loopback(self.address)


class _MpiNames(NamedTuple):
    rank: str
    world: str
    local_rank: str
    local_world: str


# Open MPI; MVAPICH; MPICH and Intel MPI. Inside an allocation, Slurm's variables describe only mpirun's helpers.
_MPI = (
    _MpiNames(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _MpiNames(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _MpiNames("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def find_job(environ: Mapping[str, str]) -> Job | None:
    """The job that torchrun, mpirun or srun started this process in, or None for a plain start."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        job = _from_torchrun(environ)
    elif names := next((names for names in _MPI if names.local_rank in environ), None):
        if _number(environ, names.world) == 1:
            return None
        job = _from_mpi(environ, names)
    elif "SLURM_STEP_NUM_TASKS" in environ and _number(environ, "SLURM_STEP_NUM_TASKS") > 1:
        job = _from_slurm(environ, _number(environ, "SLURM_STEP_NUM_TASKS"))
    elif _is_srun_step(environ) and _number(environ, "SLURM_NTASKS") > 1:
        job = _from_slurm(environ, _number(environ, "SLURM_NTASKS"))
    else:
        return None
    if not 0 <= job.rank < job.world or not 0 <= job.port < 2**16:
        raise InputError(f"rank {job.rank} of {job.world} on port {job.port} is impossible; fix the job's environment")
    return job


def slurm_folder_name(environ: Mapping[str, str]) -> str | None:
    """The same after a requeue, and different for each task of an array."""
    if "SLURM_ARRAY_JOB_ID" in environ and "SLURM_ARRAY_TASK_ID" in environ:
        return f"slurm_{_number(environ, 'SLURM_ARRAY_JOB_ID')}_{_number(environ, 'SLURM_ARRAY_TASK_ID')}"
    return f"slurm_{_number(environ, 'SLURM_JOB_ID')}" if "SLURM_JOB_ID" in environ else None


def is_restart(environ: Mapping[str, str]) -> bool:
    """Whether torchrun has started this job's ranks before."""
    return environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def first_host(nodes: str) -> str:
    """`gpu[03-06,09],other` begins with `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def torchrun_variables(rank: int, world: int, port: int, address: str = LOOPBACK) -> dict[str, str]:
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": address, "MASTER_PORT": port}
    return {name: str(value) for name, value in job.items()}


def free_port() -> int:
    """Below the range from which the kernel deals ports, so that it stays free until a rank has started."""
    for port in random.SystemRandom().sample(range(10_000, 20_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port
    raise InputError("found no free port from 10000 to 19999 on loopback; check that this process may listen there")


def _from_torchrun(environ: Mapping[str, str]) -> Job:
    rank, world = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if world == 1:
        return Job(rank, local_rank=_number({"LOCAL_RANK": "0", **environ}, "LOCAL_RANK"))
    # torchrun's own store listens on MASTER_PORT.
    port = _number(environ, "MASTER_PORT") + (environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    address = LOOPBACK if environ.get("LOCAL_WORLD_SIZE") == str(world) else _text(environ, "MASTER_ADDR")
    return Job(rank, world, _number(environ, "LOCAL_RANK"), address, port)


def _from_mpi(environ: Mapping[str, str], names: _MpiNames) -> Job:
    rank, world = _number(environ, names.rank), _number(environ, names.world)
    address = LOOPBACK if environ.get(names.local_world) == str(world) else environ.get("MASTER_ADDR")
    if not address or "MASTER_PORT" not in environ:
        raise InputError(
            f"mpirun started {world} ranks, and MPI does not tell them where to meet; export MASTER_ADDR (rank 0's "
            "host) and MASTER_PORT to all, as in: mpirun -x MASTER_ADDR=$(hostname) -x MASTER_PORT=29500"
        )
    return Job(rank, world, _number(environ, names.local_rank), address, _number(environ, "MASTER_PORT"))


def _is_srun_step(environ: Mapping[str, str]) -> bool:
    return "SLURM_STEP_ID" in environ and "SLURM_NTASKS" in environ and "SLURM_STEP_NUM_TASKS" not in environ


def _from_slurm(environ: Mapping[str, str], world: int) -> Job:
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")
    address = environ.get("MASTER_ADDR") or first_host(nodes or _text(environ, "SLURM_NODELIST"))
    address = LOOPBACK if environ.get("SLURM_STEP_NUM_NODES") == "1" else address
    # Below the ephemeral range, and different for steps that share a node.
    step = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    port = _number(environ, "MASTER_PORT") if "MASTER_PORT" in environ else 20_000 + zlib.crc32(step.encode()) % 9_000
    return Job(_number(environ, "SLURM_PROCID"), world, _number(environ, "SLURM_LOCALID"), address, port)


def _text(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise InputError(f"this looks like one rank of a job, but {name} is not set; set it, or use torchrun or srun")
    return environ[name]


def _number(environ: Mapping[str, str], name: str) -> int:
    if not _text(environ, name).isdecimal():
        raise InputError(f"{name}={environ[name]} must be a whole number; fix the job's environment")
    return int(environ[name])

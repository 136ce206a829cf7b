"""This process's place in a job, as its launcher describes it."""

import contextlib
import ipaddress
import random
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from common.errors import InputError

LOOPBACK = "127.0.0.1"
TOKEN, PORTS = "TWINRING_JOB_TOKEN", "TWINRING_SPARE_PORTS"
BY_HOST = -1  # as a local rank: the launcher does not say, so the roll call counts the ranks of each host
_SLURMS_OWN_STEPS = 2**32 - 16  # and above: the batch script, or salloc's shell
_SHELLS = ("bash", "sh", "dash", "zsh", "fish", "csh", "tcsh", "ksh")


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    address: str = LOOPBACK  # of rank 0
    port: int = 0  # of the roll call; rank 0 picks the framework's port there
    spare_ports: tuple[int, ...] = field(default=(), compare=False)  # for when a port that we chose is taken
    token: str = field(default="", compare=False)  # the same on all ranks of this job, and on no other job's
    has_node_alone: bool = field(default=False, compare=False)  # one task for each node, which may start its ranks

    @property
    def is_local(self) -> bool:
        return is_loopback(self.address)


class _Names(NamedTuple):
    """A launcher's variables."""

    rank: str
    world: str
    local_rank: str
    local_world: str = ""


# Open MPI; MVAPICH; MPICH and Intel MPI; Flux. Inside an allocation, Slurm's variables describe only their helpers.
_LAUNCHERS = (
    _Names(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Names(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Names("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
)
_ANY_PMI = _Names("PMI_RANK", "PMI_SIZE", "")
_JOB_NAMES = (TOKEN, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "FLUX_JOB_ID", "PMI_JOBID")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def find_job(environ: Mapping[str, str]) -> Job | None:
    """The job that a launcher started this process in, or None for a plain start."""
    job = _described_job(environ)
    if job and not (0 <= job.rank < job.world and 0 <= job.port < 2**16):
        raise InputError(f"rank {job.rank} of {job.world} on port {job.port} is impossible; fix the job's environment")
    return job


def _described_job(environ: Mapping[str, str]) -> Job | None:
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return _from_torchrun(environ)
    if names := next((names for names in _LAUNCHERS if names.local_rank in environ), None):
        return _from_mpi(environ, names)
    if "SLURM_STEP_ID" in environ or "SLURM_STEP_NUM_TASKS" in environ:
        return _from_slurm(environ)
    if _ANY_PMI.world in environ:
        return _from_mpi(environ, _ANY_PMI)
    if "PMIX_RANK" in environ or "PALS_RANKID" in environ:
        raise InputError(
            "an MPI launcher started this process, but does not say how many ranks there are; "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each"
        )
    return None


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
    local_rank = _number(environ, "LOCAL_RANK") if "LOCAL_RANK" in environ else BY_HOST
    address = LOOPBACK if environ.get("LOCAL_WORLD_SIZE") == str(world) else _text(environ, "MASTER_ADDR")
    port = _number(environ, "MASTER_PORT")
    token = environ.get(TOKEN) or environ.get("TORCHELASTIC_RUN_ID", "")
    spare_ports = tuple(map(int, re.findall(r"\d{1,5}", environ.get(PORTS, ""))))
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store listens on MASTER_PORT. The next may be taken, since the kernel deals from that range.
        token = f"{token} {port}"
        port, spare_ports = port + 1 if port != 2**16 - 1 else port - 1, _ports_for(token)
    return Job(rank, world, local_rank, address, port, spare_ports, token)


def _from_mpi(environ: Mapping[str, str], names: _Names) -> Job | None:
    rank, world = _number(environ, names.rank), _number(environ, names.world)
    if world == 1:
        return None
    local_world = environ.get(names.local_world)
    address = LOOPBACK if local_world == str(world) else environ.get("MASTER_ADDR")
    token = next(filter(None, map(environ.get, _JOB_NAMES)), "")
    if not address or not (token or "MASTER_PORT" in environ):
        raise InputError(
            f"mpirun started {world} ranks, and MPI does not tell them where to meet; export MASTER_ADDR (rank 0's "
            "host) and MASTER_PORT to all, as in: mpirun -x MASTER_ADDR=$(hostname) -x MASTER_PORT=29500"
        )
    local_rank = _number(environ, names.local_rank) if names.local_rank else BY_HOST
    port, *spare_ports = _chosen_ports(environ, token)
    return Job(rank, world, local_rank, address, port, tuple(spare_ports), token, local_world == "1")


def _from_slurm(environ: Mapping[str, str]) -> Job | None:
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
    world = _number(environ, tasks) if tasks in environ else 1
    if world == 1 or _is_typed_in_a_shell(environ):
        return None
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")
    address = environ.get("MASTER_ADDR") or first_host(nodes or _text(environ, "SLURM_NODELIST"))
    address = LOOPBACK if environ.get("SLURM_STEP_NUM_NODES") == "1" else address
    token = environ.get(TOKEN) or f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    port, *spare_ports = _chosen_ports(environ, token)
    rank, local_rank = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_LOCALID")
    has_node_alone = environ.get("SLURM_STEP_NUM_NODES") == str(world)
    return Job(rank, world, local_rank, address, port, tuple(spare_ports), token, has_node_alone)


def _is_typed_in_a_shell(environ: Mapping[str, str]) -> bool:
    """`srun --pty bash` is a step of many tasks, but only the first has a terminal, and the others are gone.

    A step that is started from that shell inherits its variables, so the task's own process must tell.
    """
    step, task = environ.get("SLURM_STEP_ID", ""), environ.get("SLURM_TASK_PID", "")
    if step.isdecimal() and int(step) >= _SLURMS_OWN_STEPS:
        return True
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    if not task.isdecimal():
        return True
    try:
        program, *arguments = psutil.Process(int(task)).cmdline()
    except (psutil.Error, ValueError):
        return False
    is_shell = program.rpartition("/")[2].lstrip("-") in _SHELLS
    return is_shell and all(argument.startswith("-") for argument in arguments)


def _chosen_ports(environ: Mapping[str, str], token: str) -> tuple[int, ...]:
    return (_number(environ, "MASTER_PORT"),) if "MASTER_PORT" in environ else _ports_for(token)


def _ports_for(token: str) -> tuple[int, ...]:
    """Below the range from which the kernel deals, and different for jobs that share a node."""
    return tuple(20_000 + zlib.crc32(f"{token}{'+' * attempt}".encode()) % 9_000 for attempt in range(4))


def _text(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise InputError(f"this looks like one rank of a job, but {name} is not set; set it, or use torchrun or srun")
    return environ[name]


def _number(environ: Mapping[str, str], name: str) -> int:
    if not _text(environ, name).isdecimal():
        raise InputError(f"{name}={environ[name]} must be a whole number; fix the job's environment")
    return int(environ[name])

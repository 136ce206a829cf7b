"""Fits a config to the job that runs it: its replicas, this node's ranks, and the watchdog's timeout."""

from collections.abc import Callable
from dataclasses import replace

from common.cluster.job import Job
from common.cluster.launch import ranks_of_task
from common.config.checks import check_config, divisors, mesh_keys
from common.config.schema import Config
from common.errors import InputError
from common.model.families import check_family
from common.planning.limits import require_local_ranks
from common.planning.patience import LEAST_TIMEOUT_S, planned_timeout_s
from common.step.backend import Engine
from common.training.start.origin import Origin
from common.wording import count_of


def fit_to_job(config: Config, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    """Settles `parallel.dp`, and checks the whole config."""
    return _checked(_with_dp(config, job_size, count_gpus))


def config_for_job(origin: Origin, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    """The same for a run, whose batch may follow from the job."""
    return _checked(origin.leeway.apply(_with_dp(origin.config(), job_size, count_gpus)))


def _with_dp(config: Config, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    dp = config.parallel.dp
    per_replica = config.parallel.ranks_per_replica
    if job_size is None:
        dp = dp or max(1, (0 if config.run.device == "cpu" else count_gpus()) // per_replica)
    elif job_size % per_replica or dp not in (None, job_size // per_replica):
        meshes = " or ".join(f"{job_size // size} x {size}" for size in divisors(job_size))
        raise InputError(
            f"the job has {count_of(job_size, 'rank')}, but {mesh_keys(config.parallel)} "
            f"is {dp or 'auto'} x {per_replica}; try {meshes}"
        )
    else:
        dp = job_size // per_replica
    return replace(config, parallel=replace(config.parallel, dp=dp))


def _checked(config: Config) -> Config:
    check_config(config)
    check_family(config.model, config.rope)
    return config


def share_of_node(config: Config, dp: int | None, task: Job, engine: Engine) -> int:
    """How many ranks this task must start, once it is clear that the node can hold them."""
    count_gpus = engine.count_gpus if config.run.device != "cpu" else lambda: 0
    ranks = ranks_of_task(task, dp, config.parallel.ranks_per_replica, count_gpus)
    require_local_ranks(
        replace(config, parallel=replace(config.parallel, dp=ranks, cp=1, tp=1, ep=1, pp=1)), True, count_gpus
    )
    return ranks


def with_planned_timeout(origin: Origin, config: Config, backend: str) -> Config:
    """The watchdog allows for the planned step, which a new mesh may have lengthened."""
    if not is_timeout_ours(origin, config):
        return config
    timeout_s = max(config.watchdog.timeout_s, planned_timeout_s(config, backend))
    return replace(config, watchdog=replace(config.watchdog, timeout_s=timeout_s))


def is_timeout_ours(origin: Origin, config: Config) -> bool:
    """One that the user gives stands, and so does a short one that they gave when the run began."""
    return "watchdog.timeout_s" not in origin.asked and config.watchdog.timeout_s >= LEAST_TIMEOUT_S

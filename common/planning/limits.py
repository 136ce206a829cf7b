"""Refuses at once what could only end, much later, in a machine out of memory or processes."""

from collections.abc import Callable

import psutil

from common.cluster.launch import too_few_gpus
from common.config.checks import mesh_keys
from common.config.schema import Config
from common.errors import InputError
from common.mesh.layout import Layout
from common.planning.advice import advice
from common.planning.memory import footprint, offloaded

MAX_LOCAL_RANKS = 256
_PROCESS_BYTES = 0.25e9  # of a rank that has only imported its framework
_LARGEST_CARD_BYTES = 512e9
_BEYOND_DOUBT = 1.5  # times the memory: far more than the planner's error


def require_local_ranks(config: Config, own_processes: bool, count_gpus: Callable[[], int]) -> None:
    """For a plain start, which puts every rank on this machine."""
    ranks = Layout.of(config).world
    most = min(MAX_LOCAL_RANKS, int(_host_bytes() / _PROCESS_BYTES) if own_processes else MAX_LOCAL_RANKS)
    if ranks > max(1, most):
        raise InputError(
            f"{mesh_keys(config.parallel)} puts {ranks} ranks on this machine, which can hold {most}; "
            "lower one, or start on more machines with torchrun or srun"
        )
    if own_processes and ranks > 1 and config.run.device != "cpu" and 0 < count_gpus() < ranks:
        raise too_few_gpus(ranks, count_gpus())


def require_room(config: Config, backend: str, local_ranks: int, count_gpus: Callable[[], int]) -> None:
    layout, host_bytes = Layout.of(config), _host_bytes() / local_ranks

    def is_hopeless(device: str, capacity: float) -> bool:
        return footprint(config, layout, backend, device).total > _BEYOND_DOUBT * capacity

    asked = config.run.device
    if is_hopeless("cpu", host_bytes) and (asked == "cpu" or (asked == "auto" and not count_gpus())):
        raise InputError(f"this cannot fit the machine's memory. {advice(config, layout, backend, 'cpu', host_bytes)}")
    pinned = offloaded(config, layout, backend)
    on_host = sum(pinned) + (pinned.optimizer if config.checkpoint.every else 0)  # which a save copies
    if asked != "cpu" and on_host > host_bytes and count_gpus():
        key, remedy = "speed.offload_optimizer", "lora.rank to train fewer weights"
        if pinned.activations > pinned.gradients + pinned.optimizer:
            key, remedy = "speed.offload", "speed.recompute=full, a lower data.seq_len"
        raise InputError(
            f"{key} needs an estimated {on_host / 1e9:,.0f} GB of host memory for each rank, and there are "
            f"{host_bytes / 1e9:,.0f}; use {remedy}, or more machines"
        )
    if asked != "cpu" and is_hopeless("cuda", _LARGEST_CARD_BYTES) and count_gpus():
        needed = footprint(config, layout, backend).total / 1e9
        raise InputError(
            f"this needs an estimated {needed:,.0f} GB on each GPU; `twinring plan` finds layouts that fit"
        )


def _host_bytes() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total

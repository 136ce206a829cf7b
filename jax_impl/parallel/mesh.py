"""Joins the job and lays its devices out as a mesh."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, PartitionSpec

from common.backend.devices import compile_cache, resolve_device, sees_one_gpu
from common.cluster.hub import bind_address
from common.cluster.job import LOOPBACK, free_port
from common.cluster.launch import too_few_gpus
from common.cluster.limits import transport_timeout_s
from common.cluster.preflight import ranks_blind_to
from common.config.schema import Config
from common.errors import InputError
from common.mesh.layout import EP_AXES, OF_EXPERTS, STATE_AXES, UNCUT, USUAL, Layout
from common.model.fp8 import require_fp8
from common.step.backend import Setup
from common.step.choices import sums_on_host
from jax_impl.engine import MEMORY_FRACTION
from jax_impl.parallel.coordinator import start_coordinator

# The axes say how the state lies. Together they count the ranks of `Layout`, whose groups give the ring and the
# all-to-all, so any shard size goes with any dp x cp.
AXES = STATE_AXES
_CACHE_VISIBLE_WITHIN_S = 3


def join(setup: Setup) -> tuple[Mesh, str]:
    """The mesh, and its kind of device."""
    config, peers = setup.config, setup.peers
    configure_compiler(config)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    # XLA pins host memory as it needs it, but by itself no more than 64 GiB.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(64, psutil.virtual_memory().total // 2**30)))
    jax.config.update("jax_num_cpu_devices", setup.layout.world // peers.world)
    _use_cache(setup)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # glibc keeps large blocks for the main thread only
    if config.run.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if peers.world > 1:
        _start_distributed(setup)
    device = peers.agree("devices", lambda: _check_devices(setup))
    mesh = make_mesh(setup.layout)
    if device == "cpu" and peers.world > 1:
        _connect_groups(mesh, setup.layout)
    return mesh, device


def _use_cache(setup: Setup) -> None:
    """Every process must find a program in the cache, or none.

    Those that compile wait for the others' share of the autotuning, and only process 0 writes the cache. Tuning each
    by itself is no way out, since the ranks could then get different programs.
    """
    peers, setting = setup.peers, setup.config.speed.compile_cache
    users = None if setting else os.environ.get("JAX_COMPILATION_CACHE_DIR")
    cache = users or peers.agree("the compile cache", lambda: compile_cache(setting, "jax"))
    places = peers.gather("the compile cache", [str(cache), os.environ["XLA_FLAGS"]])
    apart = [rank for rank, place in enumerate(places) if place != places[0]]
    if cache and not apart and "://" not in str(cache):
        apart = ranks_blind_to(peers, Path(cache), _CACHE_VISIBLE_WITHIN_S)
    if apart:
        setup.warn(
            f"{peers.describe(apart)} cannot share rank 0's compile cache, so it is off; give speed.compile_cache a "
            "folder that all hosts share, and all the same XLA_FLAGS"
        )
    if apart or not cache:
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_compilation_cache_dir", None)
    elif not users:
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def configure_compiler(config: Config) -> None:
    """Before JAX is first used."""
    flags = [
        "--xla_gpu_enable_latency_hiding_scheduler=true",
        # XLA covers a transfer for as long as it expects it to take. Have it expect a network, and not idle NVLink.
        "--xla_gpu_analytical_latency_estimator_options=gpus_per_node=1",
        # cuBLAS is as fast at these sizes, needs no tuning of each product, and is what `experiments.counting` can see.
        "--xla_gpu_enable_triton_gemm=false",
        "--xla_cpu_prefer_vector_width=512",
        f"--xla_cpu_collective_call_terminate_timeout_seconds={transport_timeout_s(config.watchdog):.0f}",
    ]
    if config.speed.deterministic:
        flags.append("--xla_gpu_deterministic_ops=true")
    if config.speed.offload or config.speed.offload_optimizer:
        # That pass counts what lies on the host against the card. It would compute things twice, and warn, for nothing.
        flags.append("--xla_disable_hlo_passes=rematerialization")
    if config.parallel.pp > 1:
        # Tuning is shared among all processes, and here only a stage's compile its programs. Each by itself could
        # give a stage's ranks different ones.
        flags += ["--xla_gpu_shard_autotuning=false", "--xla_gpu_autotune_level=0"]
    if sums_on_host(config):
        flags.append("--xla_gpu_experimental_parallel_async_compute_limit=16")  # all of a block's sums leave at once
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])  # the user's come last, and win
    jax.config.update("jax_enable_x64", config.precision.compute == "fp64")
    jax.config.update("jax_default_matmul_precision", "highest")  # fp32 means fp32, not TF32


def make_mesh(layout: Layout, devices: Sequence[Any] | None = None) -> Mesh:
    """Pipeline stages lie one after another along the first axis."""
    in_order = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(in_order[: layout.world]).reshape(-1, *[*layout.state_axes.values()][1:]), AXES)


def capability_of(card: Any) -> tuple[int, ...] | None:
    """NVIDIA's compute capability. AMD's cards give a name such as gfx942 in its place."""
    numbers = str(card.compute_capability).split(".")
    return tuple(map(int, numbers)) if all(number.isdigit() for number in numbers) else None


def _connect_groups(mesh: Mesh, layout: Layout) -> None:
    """gloo connects a group on first use and waits only 30 s, which a rank that compiles for longer would miss."""
    of_state = (*USUAL, *UNCUT[1:], *OF_EXPERTS[1:], EP_AXES, ("tp", *USUAL.shard), ("tp", *OF_EXPERTS.shard))
    wanted = (
        layout.ring_groups(),
        layout.all_to_all_groups(),
        layout.sequence_groups(),
        layout.stage_groups(),
        *map(layout.groups_over, of_state),
    )
    groupings = {str(groups): groups for groups in wanted}.values()

    def greet() -> jax.Array:
        token = jax.lax.axis_index(AXES)
        for groups in (*groupings, None):
            if groups is None or len(groups[0]) > 1:
                token = jax.lax.psum(token, AXES, axis_index_groups=groups)
        return token

    program = jax.shard_map(greet, mesh=mesh, in_specs=(), out_specs=PartitionSpec(), check_vma=False)
    jax.jit(program)().block_until_ready()


def _check_devices(setup: Setup) -> str:
    needed = setup.layout.world // setup.peers.world
    try:
        gpus = sum(device.platform != "cpu" for device in jax.local_devices())
    except RuntimeError as error:
        raise InputError(f"JAX cannot start its devices: {error}; see docs/install.md, or use run.device=cpu") from None
    device = resolve_device(setup.config.run.device, gpus, "jax", setup.warn)
    if device == "cuda" and gpus < needed:
        raise too_few_gpus(needed, gpus)
    if device == "cuda" and setup.config.precision.fp8_layers:
        for card in jax.local_devices():
            require_fp8(setup.config, card.device_kind, capability_of(card))
    return device


def _start_distributed(setup: Setup) -> None:
    job, port = setup.peers.job, setup.peers.from_first("the framework's port", free_port)
    timeout = int(transport_timeout_s(setup.config.watchdog))
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us

    def with_port(host: str) -> str:
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    listens_at = with_port(bind_address(job)[1] or "0.0.0.0")
    if setup.peers.from_first("the coordinator", lambda: start_coordinator(listens_at, job.world, timeout)):
        listens_at = f"{LOOPBACK}:0"  # rank 0 starts a service in any case; nobody calls this one
    else:
        setup.warn("JAX's coordinator runs inside rank 0, so if that rank dies the others abort without a verdict")
    jax.distributed.initialize(
        coordinator_address=with_port(job.address),
        num_processes=job.world,
        process_id=job.rank,
        local_device_ids=[0 if sees_one_gpu() else job.local_rank],
        cluster_detection_method="deactivate",
        coordinator_bind_address=listens_at,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
    )

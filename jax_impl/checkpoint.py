"""Writes the sharded state with Orbax. Each process writes the shards that it holds."""

import logging
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.cluster.limits import transport_timeout_s
from common.config.schema import WatchdogConfig


def start_save(
    folder: Path, arrays: dict[str, Array], watchdog: WatchdogConfig, processes: set[int] | None
) -> Callable[[], None]:
    """`processes` are those that take part, if not all do."""
    import orbax.checkpoint as ocp  # slow to import, and a run may never save

    # A failure is raised, and told once. Orbax would also log it, with a traceback for every array.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    team, handlers = ocp.options.MultiprocessingOptions(), {}
    if processes:
        folder.parent.mkdir(exist_ok=True)
        prefix = f"{folder.parent.name}_{folder.name}"  # the weights' save and the moments' are under way together
        team = ocp.options.MultiprocessingOptions(min(processes), processes, barrier_sync_key_prefix=prefix)
        is_lone = len(processes) == 1
        handler = ocp.type_handlers.ArrayHandler(primary_host=min(processes), use_replica_parallel=not is_lone)
        handlers["type_handler_registry"] = ocp.type_handlers.create_type_handler_registry((Array, handler))
        arrays = jax.tree.map(_as_if_shared, arrays) if is_lone else arrays
    checkpointer = ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(
            use_ocdbt=True, use_zarr3=True, use_compression=False, multiprocessing_options=team, **handlers
        ),
        # Its word that a folder exists goes to all processes, whichever stage's folder it is.
        async_options=ocp.AsyncOptions(
            int(transport_timeout_s(watchdog)), create_directories_asynchronously=not processes
        ),
        multiprocessing_options=team,
    )
    # Readers fetch whole chunks, so small chunks keep a resume on another mesh from reading everything.
    chunking = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=4 * 2**20))
    checkpointer.save(folder.absolute(), args=ocp.args.PyTreeSave(arrays, save_args=chunking))
    return checkpointer.close


def _as_if_shared(x: Array) -> Array:
    """Orbax refuses what one process of several holds alone. So it gets a second replica, in name only."""
    other = next(device for device in jax.devices() if device not in x.devices())
    mesh = Mesh(np.array([*x.devices(), other]), "replica")
    sharding = NamedSharding(mesh, PartitionSpec(), memory_kind=x.sharding.memory_kind)
    return jax.make_array_from_single_device_arrays(x.shape, sharding, [x.addressable_data(0)])

"""Writes the sharded state with Orbax. Each process writes the shards that it holds."""

from collections.abc import Callable
from pathlib import Path

from jax import Array

from common.cluster.limits import transport_timeout_s
from common.config.schema import WatchdogConfig


def start_save(folder: Path, arrays: dict[str, Array], watchdog: WatchdogConfig) -> Callable[[], None]:
    import orbax.checkpoint as ocp  # slow to import, and a run may never save

    checkpointer = ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False),
        async_options=ocp.AsyncOptions(timeout_secs=int(transport_timeout_s(watchdog))),
    )
    # Readers fetch whole chunks, so small chunks keep a resume on another mesh from reading everything.
    chunking = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=4 * 2**20))
    checkpointer.save(folder.absolute(), args=ocp.args.PyTreeSave(arrays, save_args=chunking))
    return checkpointer.close

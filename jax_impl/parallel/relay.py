"""What a pipeline stage passes to another. common/mesh/pipeline.py says when. torch_impl has its twin.

Each stage has a mesh of its own, and a message goes from each of its ranks to the same rank of the other stage.
"""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
_AXES = ("side", "rank")


def moved(arrays: T, mesh: Mesh) -> T:
    """Within one process. The copies run beside both stages' programs."""
    return jax.device_put(arrays, jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), arrays))


def swapped(arrays: T, meshes: Sequence[Mesh]) -> T:
    """Between the processes of two stages, which each have one device. All call it, with arrays of the same shapes."""
    both = Mesh(np.stack([mesh.devices.ravel() for mesh in meshes]), _AXES)

    def on_both(x: Array) -> Array:
        (mine,) = (shard.data for shard in x.addressable_shards)
        return _made_of(mine, (both.size * len(mine), *mine.shape[1:]), NamedSharding(both, PartitionSpec(_AXES)))

    arrived = _swap(both)(jax.tree.map(on_both, arrays))
    return jax.tree.map(lambda x, like: _made_of(x.addressable_data(0), like.shape, like.sharding), arrived, arrays)


def _made_of(mine: Array, shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> Array:
    return jax.make_array_from_single_device_arrays(shape, sharding, [mine])


@cache
def _swap(both: Mesh) -> jax.stages.Wrapped:
    def swap(arrays: T) -> T:
        return jax.lax.ppermute(arrays, "side", [(0, 1), (1, 0)])

    return jax.jit(jax.shard_map(swap, mesh=both, in_specs=PartitionSpec(_AXES), out_specs=PartitionSpec(_AXES)))

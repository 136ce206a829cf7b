"""How weights and optimizer state lie on the mesh.

Each stored array is [layers, elements]: a parameter flattened, padded so that the shard axis divides it, and stacked
over the blocks. Only master weights are stored. The model's own are gathered from them, so they cannot go stale.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.config.schema import Config
from common.model.parameters import Kind, Parameter, StateReader, parameters, stack_name
from common.model.precision import Precision
from jax_impl.model import Weights

STATE_SPEC = PartitionSpec(None, "shard")


@dataclass(frozen=True)
class Stack:
    """One stored array. `gather` and `reduce` run inside `shard_map`."""

    members: tuple[Parameter, ...]
    shards: int
    precision: Precision

    @property
    def entry(self) -> Parameter:
        return self.members[0]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members), -(-self.entry.size // self.shards) * self.shards

    def gather(self, shard: Array) -> Array:
        """From [..., elements of this rank] to the weights as the model uses them."""
        whole = shard.astype(self.precision.dtype(self.entry.group))
        if self.shards > 1:
            whole = jax.lax.all_gather(whole, "shard", axis=shard.ndim - 1, tiled=True)
        return whole[..., : self.entry.size].reshape(*shard.shape[:-1], *self.entry.shape)

    def reduce(self, gradient: Array) -> Array:
        """The way back: the shard group's sum of this rank's elements."""
        flat = gradient.reshape(*gradient.shape[: -len(self.entry.shape)], -1)
        if self.shards > 1:
            flat = jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, self.shape[1] - self.entry.size)])
            flat = flat.astype(self.precision.reduce)
            flat = jax.lax.psum_scatter(flat, "shard", scatter_dimension=flat.ndim - 1, tiled=True)
        return flat.astype(self.precision.wide)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_for_one_block(stack: Stack, shard: Array) -> Array:
    return stack.gather(shard)


_gather_for_one_block.defvjp(
    lambda stack, shard: (stack.gather(shard), None), lambda stack, _, gradient: (stack.reduce(gradient),)
)


class Sharding:
    """ZeRO-1 gathers and reduces everything once a step. FSDP does so for a block's matrices as the block runs."""

    def __init__(self, config: Config, precision: Precision, mesh: Mesh) -> None:
        members: dict[str, list[Parameter]] = {}
        for entry in parameters(config.model):
            members.setdefault(stack_name(entry), []).append(entry)
        self.stacks = {name: Stack(tuple(group), mesh.shape["shard"], precision) for name, group in members.items()}
        self._mesh, self._precision = mesh, precision
        in_blocks = {name for name, stack in self.stacks.items() if stack.entry.layer == 0 and stack.entry.is_matrix}
        self._lazy = in_blocks if config.parallel.sharding == "fsdp" else set()

    def gather(self, masters: Weights) -> Weights:
        return {
            name: shard if name in self._lazy else self.stacks[name].gather(shard if "." in name else shard[0])
            for name, shard in masters.items()
        }

    def gather_block(self, weights: Weights) -> Weights:
        return {
            leaf: _gather_for_one_block(self.stacks[f"layers.{leaf}"], x) if f"layers.{leaf}" in self._lazy else x
            for leaf, x in weights.items()
        }

    def reduce(self, gradients: Weights) -> Weights:
        mine = {name: x if name in self._lazy else self.stacks[name].reduce(x) for name, x in gradients.items()}
        if self._mesh.shape["replica"] > 1:
            mine = jax.lax.psum({name: x.astype(self._precision.reduce) for name, x in mine.items()}, "replica")
        return {name: jnp.atleast_2d(x).astype(self._precision.wide) for name, x in mine.items()}

    def load(self, read: StateReader, kind: Kind) -> Weights:
        """Each process reads only what its devices hold."""

        def shard(stack: Stack, index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            start, stop, _ = index[1].indices(stack.shape[1])
            values = np.zeros((len(stack.members), stop - start), self._precision.wide)
            if start < (end := min(stop, stack.entry.size)):
                for row, member in enumerate(stack.members):
                    values[row, : end - start] = read(kind, member, start, end)
            return values

        placement = NamedSharding(self._mesh, STATE_SPEC)
        return {
            name: jax.make_array_from_callback(stack.shape, placement, partial(shard, stack))
            for name, stack in self.stacks.items()
        }

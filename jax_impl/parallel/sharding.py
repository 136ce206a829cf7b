"""How weights and optimizer state lie on the mesh.

Each stored array is [layers, elements]: a parameter flattened, padded so that its shards are equal, and stacked over
the blocks. Under tp or ep a row holds its slices one after another, each padded by itself. Only master weights are
stored. The model's own are gathered from them, so they cannot go stale. That holds with the masters on the host too:
a step first fetches them, and rounds them as they come.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import methodcaller
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.config.schema import Config
from common.mesh.layout import USUAL, Holders, Layout
from common.mesh.pipeline import Stage
from common.model.layers import LayerKind, layer_kinds
from common.model.parameters import Kind, Parameter, StateReader, stack_name
from common.model.precision import Precision
from common.model.slices import Split, every_slice, slicing
from common.model.table import block_parameters, parameters
from common.step.choices import sums_on_host
from jax_impl.host import is_on_host, map_rows
from jax_impl.linear import Arrays


@dataclass(frozen=True)
class Sharded:
    """One stored array. `gather` and `reduce` run inside `shard_map`."""

    members: tuple[Parameter, ...]  # the first slice of each, whose shape all have
    shards: int
    precision: Precision
    holders: Holders = USUAL
    split: Split = Split()  # noqa: RUF009

    @property
    def entry(self) -> Parameter:
        return self.members[0]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members), self.split.of(self.entry).slices * self.padded

    @property
    def padded(self) -> int:
        """The elements of one slice."""
        return -(-self.entry.size // self.shards) * self.shards

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(None, (*self.holders.slices, *(self.holders.shard if self.shards > 1 else ())))

    @property
    def dtype(self) -> str:
        return self.precision.dtype(self.entry.group)

    def gather(self, shard: Array) -> Array:
        """From [..., elements of this rank] to the weights as the model uses them."""
        whole = shard.astype(self.dtype)
        if self.shards > 1:
            whole = jax.lax.all_gather(whole, self.holders.shard, axis=shard.ndim - 1, tiled=True)
        return self.shaped(whole)

    def reduce(self, gradient: Array) -> Array:
        """The way back: the shard group's sum of this rank's elements."""
        flat = self.flat(gradient)
        if self.shards > 1:
            flat = flat.astype(self.precision.reduce)
            flat = jax.lax.psum_scatter(flat, self.holders.shard, scatter_dimension=flat.ndim - 1, tiled=True)
        return flat.astype(self.precision.wide)

    def shaped(self, flat: Array) -> Array:
        return flat[..., : self.entry.size].reshape(*flat.shape[:-1], *self.entry.shape)

    def flat(self, shaped: Array) -> Array:
        flat = shaped.reshape(*shaped.shape[: -len(self.entry.shape)], -1)
        return jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, self.padded - self.entry.size)])


class BlockMessage:
    """FSDP moves a block's matrices side by side, as [shards, elements of a shard].

    XLA keeps one collective in flight. It finds compute to hide one large transfer, but not each of four small ones.
    """

    def __init__(self, stacks: dict[str, Sharded], precision: Precision) -> None:
        self._stacks, self._precision = stacks, precision
        self._edges = list(accumulate(stack.padded // stack.shards for stack in stacks.values()))[:-1]
        self.leaves = list(stacks)

    def gather(self, shards: Arrays) -> Array | None:
        """A block of mixed types travels in the widest."""
        if not self.leaves:
            return None
        mine = jnp.concatenate([shards[leaf].astype(stack.dtype) for leaf, stack in self._stacks.items()])
        return jax.lax.all_gather(mine, USUAL.shard)

    def unpack(self, gathered: Array | None) -> Arrays:
        if gathered is None:
            return {}
        parts = zip(self._stacks.items(), jnp.split(gathered, self._edges, axis=1), strict=True)
        return {leaf: stack.shaped(part.ravel()).astype(stack.dtype) for (leaf, stack), part in parts}

    def pack(self, gradients: Arrays) -> Array | None:
        if not self.leaves:
            return None
        parts = [stack.flat(gradients[leaf]).reshape(stack.shards, -1) for leaf, stack in self._stacks.items()]
        return jnp.concatenate(parts, axis=1)

    def reduce(self, packed: Array | None) -> Arrays:
        if packed is None:
            return {}
        mine = jax.lax.psum_scatter(packed.astype(self._precision.reduce), USUAL.shard).astype(self._precision.wide)
        return dict(zip(self.leaves, jnp.split(mine, self._edges), strict=True))


class BlockMessages(NamedTuple):
    weights: BlockMessage
    gradients: BlockMessage  # of those that train


class Sharding:
    """ZeRO-1 gathers and reduces everything once a step. FSDP does so for a block's matrices as the block runs."""

    def __init__(self, config: Config, precision: Precision, mesh: Mesh, stage: Stage) -> None:
        members: dict[str, list[Parameter]] = {}
        layout = Layout.of(config)
        for entry in layout.slices_at(0, filter(stage.holds, parameters(config.model))):
            members.setdefault(stack_name(entry), []).append(entry)
        self._mesh = mesh
        self._precision = precision
        is_fsdp = config.parallel.sharding == "fsdp" and self._size_of(USUAL.shard) > 1
        self.lazy = [name for name, (entry, *_) in members.items() if is_fsdp and "." in name and entry.cut_by_fsdp]
        self.stacks: dict[str, Sharded] = {}
        self.frozen: dict[str, Sharded] = {}  # whole on every rank, but for those that FSDP gathers
        for name, group in members.items():
            is_sharded = group[0].trains or name in self.lazy
            stacks = self.stacks if group[0].trains else self.frozen
            holders = layout.holders(group[0])
            shards = self._size_of(holders.shard) if is_sharded else 1
            stacks[name] = Sharded(tuple(group), shards, precision, holders, layout.split)
        self.specs = {name: stack.spec for name, stack in self.stacks.items()}
        self.frozen_specs = {name: stack.spec for name, stack in self.frozen.items()}
        self.sum_specs = {name: spec for name, spec in self.specs.items() if "." in name and sums_on_host(config)}
        self.offloads = config.speed.offload_optimizer
        self._all = self.stacks | self.frozen
        self.by_block: dict[LayerKind, BlockMessages] = {}
        for kind in dict.fromkeys(layer_kinds(config.model)[stage.layers.start : stage.layers.stop]):
            slots = [
                entry.slot for entry in block_parameters(config.model, kind) if f"layers.{entry.slot}" in self.lazy
            ]
            lazy = {slot: self._all[f"layers.{slot}"] for slot in slots}
            learning = {slot: stack for slot, stack in lazy.items() if stack.entry.trains}
            self.by_block[kind] = BlockMessages(BlockMessage(lazy, precision), BlockMessage(learning, precision))

    def row_of(self, entry: Parameter) -> int:
        """Within this stage's stack."""
        return (entry.stack_row or 0) - (self._all[stack_name(entry)].entry.stack_row or 0)

    def _place(self, name: str) -> NamedSharding:
        """Of a stored array: the weights and, if they train, their moments."""
        memory = "pinned_host" if self.offloads and name in self.stacks else None
        return NamedSharding(self._mesh, self._all[name].spec, memory_kind=memory)

    def fetch(self, masters: Arrays) -> Arrays:
        """Those on the host come to the device, in the type that they compute in."""
        return {
            name: map_rows(methodcaller("astype", self._all[name].dtype), x) if is_on_host(x) else x
            for name, x in masters.items()
        }

    def gather(self, masters: Arrays) -> Arrays:
        return {
            name: shard if name in self.lazy else self._all[name].gather(shard if "." in name else shard[0])
            for name, shard in masters.items()
        }

    def gather_block(self, weights: Arrays, kind: LayerKind) -> Arrays:
        message = self.by_block[kind].weights
        return weights | message.unpack(message.gather(weights))

    def reduce(self, gradients: Arrays) -> Arrays:
        done = {*self.lazy, *self.sum_specs}
        mine = {name: x if name in done else self.stacks[name].reduce(x) for name, x in gradients.items()}
        for axes in dict.fromkeys(stack.holders.replica for stack in self.stacks.values()):
            if self._size_of(axes) > 1:
                names = [name for name in mine if self.stacks[name].holders.replica == axes]
                mine |= jax.lax.psum({name: mine[name].astype(self._precision.reduce) for name in names}, axes)
        return {name: jnp.atleast_2d(x).astype(self._precision.wide) for name, x in mine.items()}

    def counted_once(self, squares: Arrays) -> Arrays:
        """This rank's share of squared norms. Replicas hold the same values."""
        return {name: x / self._size_of(self.stacks[name].holders.replica) for name, x in squares.items()}

    def load(self, read: StateReader, kind: Kind) -> Arrays:
        """Each process reads only what its devices hold."""
        return {name: self._load(read, kind, name, self._precision.wide) for name in self.stacks}

    def load_frozen(self, read: StateReader) -> Arrays:
        return {name: self._load(read, "weights", name, stack.dtype) for name, stack in self.frozen.items()}

    def room_for_sums(self) -> Arrays:
        wide = self._precision.wide
        return {
            name: jax.device_put(np.zeros(self.stacks[name].shape, wide), self._place(name)) for name in self.sum_specs
        }

    def _load(self, read: StateReader, kind: Kind, name: str, dtype: str) -> Array:
        stack = self._all[name]

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            first, stop, _ = index[1].indices(stack.shape[1])
            values = np.zeros((len(stack.members), stop - first), dtype)
            number, start = divmod(first, stack.padded)
            if start < (end := min(start + stop - first, stack.entry.size)):
                for row, member in enumerate(stack.members):
                    mine = every_slice(member.whole, stack.split)[number]
                    values[row, : end - start] = slicing(read)(kind, mine, start, end)
            return values

        return jax.make_array_from_callback(stack.shape, self._place(name), shard)

    def _size_of(self, axes: tuple[str, ...]) -> int:
        return math.prod(self._mesh.shape[axis] for axis in axes)

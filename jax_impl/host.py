"""Stacks that lie in pinned host memory, and pass through the device a row at a time. torch_impl/host.py matches it.

An array's type says where it lies, so the same code serves one that is on the device. On a CPU nothing moves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_impl.loops import Layer


def is_on_host(x: Array) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def fetch(stack: Array, first: Array | int, rows: int = 1) -> Array:
    some = jax.lax.dynamic_slice_in_dim(stack, first, rows, allow_negative_indices=False)
    return jax.device_put(some, jax.memory.Space.Device) if is_on_host(stack) else some


def store(stack: Array, first: Array | int, some: Array) -> Array:
    some = jax.device_put(some, jax.memory.Space.Host) if is_on_host(stack) else some
    return jax.lax.dynamic_update_slice_in_dim(stack, some, first, 0, allow_negative_indices=False)


def map_rows(function: Callable[[Array], Array], stack: Array) -> Array:
    """`function(stack)`, on the device. It must treat each row by itself."""
    return update_rows(lambda _, rows: ([], function(rows)), [], stack)[1]


def update_rows(
    function: Callable[[list[Array], Array], tuple[list[Array], Array]],
    changing: Sequence[Array],
    read: Array,
    rows: int = 1,
) -> tuple[list[Array], Array]:
    """`function(changing, read)`, so many rows at a time if any stack is on the host.

    It returns the new values of `changing`, which go back where they were, and a result with as many rows.
    """
    if not any(map(is_on_host, (*changing, read))):
        return function(list(changing), read)

    def of_rows(stacks: list[Array], first: Array) -> tuple[list[Array], Array]:
        new, result = function([fetch(stack, first, rows) for stack in stacks], fetch(read, first, rows))
        return [store(stack, first, some) for stack, some in zip(stacks, new, strict=True)], result

    stacks, results = jax.lax.scan(of_rows, list(changing), jnp.arange(0, len(read), rows))
    return stacks, results.reshape(len(read), *results.shape[2:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostSums:
    """A parameter's gradient sums, by layer as in loops.py. A row counts as zeros until this step has written it."""

    values: Array  # [layers, elements]
    is_written: Array
    layers: tuple[int, ...] = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def over(cls, values: Array, like: Any, layers: tuple[int, ...]) -> "HostSums":
        return cls(values, jnp.zeros(len(layers), bool), layers, like.shape)

    def get(self, layer: Layer) -> Array:
        row = self.layers.index(layer.number)
        return jnp.where(self.is_written[row], fetch(self.values, row).reshape(self.shape), 0)

    def put(self, layer: Layer, one: Array) -> "HostSums":
        row = self.layers.index(layer.number)
        values = store(self.values, row, one.reshape(1, -1))
        return replace(self, values=values, is_written=self.is_written.at[row].set(True))

    def stacked(self) -> Array:
        return self.values

"""Two ways to loop over the blocks, and to keep an array for each.

A rolled loop compiles one block. Its arrays are stacks, and XLA copies each into its stack and out again, since cuBLAS
and cuDNN take whole buffers. An unrolled loop copies nothing, and takes longer to compile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

T = TypeVar("T")
ByLayer = Any  # a stack [layers, ...] in a rolled loop, and a dict by layer in an unrolled one


@dataclass(frozen=True)
class Rolled:
    count: int

    def run(self, turn: Callable[[Any, T], T], state: T) -> T:
        return jax.lax.fori_loop(0, self.count, turn, state)

    def fence(self, inputs: T) -> T:
        """Starts a turn. Left to itself, XLA would store the residual stream transposed, and copy it there and back."""
        return jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), inputs)

    def settle(self, result: Array, sums: dict[str, Array], layer: Array) -> tuple[Array, dict[str, Array]]:
        return result, sums

    def pick(self, by_layer: Sequence[T], layer: Array) -> T:
        """Of things that are no arrays. Here all layers are alike."""
        return by_layer[0]

    def zeros(self, like: Array, layers: list[int]) -> Array:
        return jnp.zeros((self.count, *like.shape), like.dtype)

    def unstack(self, stack: Array, layers: list[int]) -> Array:
        return stack

    def stack(self, arrays: Array) -> Array:
        return arrays

    def get(self, arrays: Array, layer: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(arrays, layer, keepdims=False, allow_negative_indices=False)

    def put(self, arrays: Array, layer: Array, one: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(arrays, one, layer, 0, allow_negative_indices=False)

    def add(self, arrays: Array, layer: Array, one: Array) -> Array:
        return self.put(arrays, layer, self.get(arrays, layer) + one)


@dataclass(frozen=True)
class Unrolled:
    count: int
    saves_memory: bool = False

    def run(self, turn: Callable[[Any, T], T], state: T) -> T:
        for layer in range(self.count):
            state = turn(layer, state)
        return state

    def fence(self, inputs: T) -> T:
        """Starts a turn. Without it, XLA would keep what the backward pass is meant to compute or to gather again."""
        return jax.lax.optimization_barrier(inputs)

    def settle(self, result: Array, sums: dict[str, ByLayer], layer: int) -> tuple[Array, dict[str, ByLayer]]:
        """Ends a turn. Left alone, XLA puts off the weights' gradients and keeps their inputs, which would undo much
        of what recomputing saves. But only then does it let cuBLAS add each gradient to its sum.
        """
        if not self.saves_memory:
            return result, sums
        latest = {name: by_layer[layer] for name, by_layer in sums.items() if layer in by_layer}
        result, latest = jax.lax.optimization_barrier((result, latest))
        return result, sums | {name: self.put(sums[name], layer, one) for name, one in latest.items()}

    def pick(self, by_layer: Sequence[T], layer: int) -> T:
        return by_layer[layer]

    def zeros(self, like: Array, layers: list[int]) -> dict[int, Array]:
        return dict.fromkeys(layers, jnp.zeros(like.shape, like.dtype))

    def unstack(self, stack: Array, layers: list[int]) -> dict[int, Array]:
        return dict(zip(layers, jnp.unstack(stack), strict=True))

    def stack(self, arrays: dict[int, Array]) -> Array:
        return jnp.stack([arrays[layer] for layer in sorted(arrays)])

    def get(self, arrays: dict[int, Array], layer: int) -> Array:
        return arrays[layer]

    def put(self, arrays: dict[int, Array], layer: int, one: Array) -> dict[int, Array]:
        return arrays | {layer: one}

    def add(self, arrays: dict[int, Array], layer: int, one: Array) -> dict[int, Array]:
        return self.put(arrays, layer, arrays[layer] + one)


Loop = Rolled | Unrolled

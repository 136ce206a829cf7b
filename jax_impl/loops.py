"""Two ways to loop over the layers, and to keep an array for each.

A rolled loop compiles one period of the layers' pattern. Its arrays are stacks, and XLA copies each into its stack and
out again, since cuBLAS and cuDNN take whole buffers. An unrolled loop copies nothing, and takes longer to compile.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

T = TypeVar("T")


class Layer(NamedTuple):
    """In a rolled loop its number is traced. What decides the code is then read from a layer that is like it."""

    number: Array | int
    like: int
    fills_a_loop: bool = False  # so XLA can move nothing between it and its neighbours

    def map(self, function: Callable[[Any], Any]) -> "Layer":
        return Layer(function(self.number), function(self.like), self.fills_a_loop)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """An array for each of some layers, along the first axis of one."""

    values: Array
    layers: tuple[int, ...] = field(metadata={"static": True})

    def get(self, layer: Layer) -> Array:
        return jax.lax.dynamic_index_in_dim(self.values, self._row(layer), keepdims=False, allow_negative_indices=False)

    def put(self, layer: Layer, one: Array) -> "Stack":
        values = jax.lax.dynamic_update_index_in_dim(
            self.values, one, self._row(layer), 0, allow_negative_indices=False
        )
        return replace(self, values=values)

    def stacked(self) -> Array:
        return self.values

    def _row(self, layer: Layer) -> Array | int:
        if isinstance(layer.number, int):
            return self.layers.index(layer.number)
        if self.layers[-1] == len(self.layers) - 1:
            return layer.number
        return jnp.asarray(np.searchsorted(self.layers, range(self.layers[-1] + 1)))[layer.number]


class Unstacked(NamedTuple):
    """The same, as separate arrays."""

    by_layer: dict[Any, Array]

    def get(self, layer: Layer) -> Array:
        return self.by_layer[layer.number]

    def put(self, layer: Layer, one: Array) -> "Unstacked":
        return Unstacked(self.by_layer | {layer.number: one})

    def stacked(self) -> Array:
        return jnp.stack([self.by_layer[layer] for layer in sorted(self.by_layer)])


ByLayer = Stack | Unstacked


class Repeat(NamedTuple):
    first: int
    period: int
    times: int


def repeats_in(pattern: Sequence[Hashable]) -> Iterator[Repeat]:
    """Cuts a pattern into runs that repeat. From each place it takes the one that spares the most code."""
    first = 0
    while first < len(pattern):
        rest = pattern[first:]
        candidates = (Repeat(first, period, _times(rest, period)) for period in range(1, max(2, len(rest) // 2 + 1)))
        best = max(candidates, key=lambda repeat: repeat.period * (repeat.times - 1))
        yield best
        first += best.period * best.times


def _times(pattern: Sequence[Hashable], period: int) -> int:
    end = next((place for place in range(period, len(pattern)) if pattern[place] != pattern[place - period]), None)
    return (end or len(pattern)) // period


@dataclass(frozen=True)
class Rolled:
    saves_memory: bool = False

    def run(self, pattern: Sequence[Hashable], body: Callable[[Layer, T], T], state: T) -> T:
        """Layers whose entries of `pattern` are equal must need the same code."""

        def one_period(repeat: Repeat, done: Array | int, state: T) -> T:
            fills_a_loop = repeat.period == 1 and repeat.times > 1
            for like in range(repeat.first, repeat.first + repeat.period):
                state = body(Layer(like + done * repeat.period, like, fills_a_loop), state)
            return state

        for repeat in repeats_in(pattern):
            if repeat.times == 1:
                state = one_period(repeat, 0, state)
            else:
                state = jax.lax.fori_loop(0, repeat.times, partial(one_period, repeat), state)
        return state

    def fence(self, layer: Layer, inputs: T) -> T:
        """Left to itself, XLA would store the residual stream transposed, and copy it there and back."""
        inputs = jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), inputs)
        return inputs if layer.fills_a_loop else jax.lax.optimization_barrier(inputs)

    def settle(self, layer: Layer, result: T, sums: dict[str, Any]) -> tuple[T, dict[str, Any]]:
        if layer.fills_a_loop or not self.saves_memory:
            return result, sums
        return jax.lax.optimization_barrier((result, sums))

    def zeros(self, like: Any, layers: tuple[int, ...]) -> ByLayer:
        return Stack(jnp.zeros((len(layers), *like.shape), like.dtype), layers)

    def by_layer(self, stack: Stack) -> ByLayer:
        return stack


@dataclass(frozen=True)
class Unrolled:
    saves_memory: bool = False

    def run(self, pattern: Sequence[Hashable], body: Callable[[Layer, T], T], state: T) -> T:
        for layer in range(len(pattern)):
            state = body(Layer(layer, layer), state)
        return state

    def fence(self, layer: Layer, inputs: T) -> T:
        """Starts a layer. Without it, XLA would keep what the backward pass is meant to compute or to gather again."""
        return jax.lax.optimization_barrier(inputs)

    def settle(self, layer: Layer, result: T, sums: dict[str, Any]) -> tuple[T, dict[str, Any]]:
        """Ends a layer. Left alone, XLA puts off the weights' gradients and keeps their inputs, which would undo much
        of what recomputing saves. But only then does it let cuBLAS add each gradient to its sum.
        """
        if not self.saves_memory:
            return result, sums
        if not all(isinstance(one, Unstacked) for one in sums.values()):  # they are on the host
            return jax.lax.optimization_barrier((result, sums))
        numbers = (layer.number, layer.number + 1)  # FSDP reduces the gradients of the layer that ran before
        latest = {
            name: {number: one.by_layer[number] for number in numbers if number in one.by_layer}
            for name, one in sums.items()
        }
        result, latest = jax.lax.optimization_barrier((result, latest))
        return result, {name: Unstacked(one.by_layer | latest[name]) for name, one in sums.items()}

    def zeros(self, like: Any, layers: tuple[int, ...]) -> ByLayer:
        return Unstacked(dict.fromkeys(layers, jnp.zeros(like.shape, like.dtype)))

    def by_layer(self, stack: Stack) -> ByLayer:
        return Unstacked(dict(zip(stack.layers, jnp.unstack(stack.values), strict=True)))


Loop = Rolled | Unrolled


def equal_chunks(most: int, *by_token: Array) -> list[Array]:
    """Each as [chunks, tokens, ...]. Zeros fill the last chunk."""
    count = -(-len(by_token[0]) // most)
    padding = -len(by_token[0]) % count
    return [jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:]) for x in by_token]

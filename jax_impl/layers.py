"""How the blocks run in training: both passes as loops that are written out. None of it changes a result.

Differentiating `Transformer.__call__` would do the same work, and a test holds this file against that. But for every
micro-batch it fills a stack of activations with zeros, stacks the weights' gradients before it adds them up, and starts
each of FSDP's transfers in the layer that needs it. Here all that outlives a layer is in `Buffers`, which a step makes
once and updates in place. Under FSDP, no layer waits for a transfer that it starts:

    forward     computes   attention                  the MLP
                sends      the ring                   the next block's weights
    backward    computes   the MLP                    attention      the weights' gradients
                sends      the next block's weights   the ring       the last block's gradients
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.config.schema import Config
from common.model.layers import LayerKind
from common.model.parameters import FROZEN
from common.step.choices import rounded_once, sums_on_host, unrolls
from jax_impl import fp8
from jax_impl.host import HostSums
from jax_impl.linear import Arrays
from jax_impl.loops import ByLayer, Layer, Loop, Rolled, Stack, Unrolled
from jax_impl.model import Context, Transformer
from jax_impl.parallel.sharding import BlockMessages
from jax_impl.products import widen
from jax_impl.split_block import Constants, SplitBlock


class Buffers(NamedTuple):
    activations: dict[int, list[ByLayer]]  # by the first layer of a kind, what each keeps for its backward pass
    gradients: dict[str, ByLayer]  # summed over the micro-batches
    gathered: Array | None  # FSDP: the weights of the block that runs next
    unreduced: Array | None  # FSDP: the gradients of the block that ran last


class Layers:
    """`arrays` are as `Sharding.gather` gives them."""

    def __init__(
        self, config: Config, device: str, model: Transformer, arrays: Arrays, fsdp: dict[LayerKind, BlockMessages]
    ) -> None:
        speed = config.speed
        saves_memory = speed.recompute != "none" or speed.mlp_chunk_tokens > 0 or speed.offload
        self._loop: Loop = Unrolled(saves_memory) if unrolls(config, device) else Rolled(saves_memory)
        self._offloads = speed.offload  # only in an unrolled loop
        self._sums_on_host = sums_on_host(config)
        self._model = model
        self._last = len(model.kinds) - 1
        self._first_like = [model.kinds.index(kind) for kind in model.kinds]
        self._blocks = {first: SplitBlock(model, first, config) for first in sorted(set(self._first_like))}
        self._fsdp = [fsdp[kind] for kind in model.kinds]
        self._stacks = model.stacks(arrays)
        slots = {row.slot for first in self._blocks for row in model.rows_of(first) if rounded_once(config, row)}
        self._rounded = {slot: self._in_fp8(self._stacks[slot]) for slot in sorted(slots)}
        # Those are then never read, and only give their gradients a type.
        widened = {slot: replace(self._stacks[slot], values=widen(self._stacks[slot].values)) for slot in self._rounded}
        self._stored = {slot: self._loop.by_layer(stack) for slot, stack in (self._stacks | widened).items()}

    def start(self, x: Array, context: Context, on_host: Arrays) -> Buffers:
        """`x` and `context` only give shapes. `on_host` is the room for the gradients' sums, if they lie there."""

        def kept_by(first: int) -> list[Array]:
            weights, message = self._stored_for(Layer(first, first)), self._fsdp[first].weights
            gathered, constants = message.gather(weights), self._constants(Layer(first, first), context)
            return self._blocks[first].forward(weights | message.unpack(gathered), x, constants, gathered)[1]

        activations = {}
        for first in self._blocks:
            layers = tuple(layer for layer, like in enumerate(self._first_like) if like == first)
            activations[first] = [self._loop.zeros(one, layers) for one in jax.eval_shape(partial(kept_by, first))]
        gradients: dict[str, Any] = {}
        for slot, stack in self._stacks.items():
            if not slot.endswith(FROZEN):
                zeros = partial(HostSums.over, on_host[f"layers.{slot}"]) if on_host else self._loop.zeros
                gradients[slot] = zeros(widen(stack.values[0]), stack.layers)
        gathered = self._fsdp[0].weights.gather(self._stored_for(Layer(0, 0)))
        nothing = jax.tree.map(jnp.zeros_like, self._fsdp[0].weights.unpack(gathered))
        return Buffers(activations, gradients, gathered, self._fsdp[0].gradients.pack(nothing))

    def forward(self, buffers: Buffers, x: Array, context: Context) -> tuple[Buffers, Array, Stack]:
        def following(layer: Any) -> Any:
            return layer + (layer < self._last)  # the last block also starts the way back

        def run(layer: Layer, state: tuple[Buffers, Array, Stack]) -> tuple[Buffers, Array, Stack]:
            buffers, x, routings = state
            if self._offloads and layer.like > 1:  # that copy has had the last layer to itself
                x, buffers = self._fence_activations(x, buffers, layer.map(lambda number: number - 2))
            x, weights, gathered = self._begin(layer, x, buffers.gathered, layer.map(following))
            block = self._blocks[self._first_like[layer.like]]
            (x, routing), kept = block.forward(weights, x, self._constants(layer, context), buffers.gathered)
            if self._offloads and layer.like < self._last - 1:  # the last two would have to come straight back
                kept = jax.device_put(kept, jax.memory.Space.Host)
            buffers = self._keeping(buffers, layer, kept)._replace(gathered=gathered)
            return buffers, x, routings if routing is None else routings.put(layer, routing)

        pattern = [(like, self._message_of(following(layer))) for layer, like in enumerate(self._first_like)]
        return self._loop.run(pattern, run, (buffers, x, self._model.empty_routing(x)))

    def backward(self, buffers: Buffers, dx: Array, droutings: Stack, context: Context) -> tuple[Buffers, Array]:
        def following(layer: Any) -> Any:
            return layer - (layer > 0)  # the first block also starts the next micro-batch

        def previous(layer: Any) -> Any:
            return (layer + 1) % (self._last + 1)

        def run(done: Layer, state: tuple[Buffers, Array, Arrays]) -> tuple[Buffers, Array, Arrays]:
            buffers, dx, late = state
            layer = done.map(lambda count: self._last - count)
            if self._offloads and 0 < layer.like < self._last:  # those of the following block return during this one
                dx, buffers = self._fence_activations(dx, buffers, layer.map(following), jax.memory.Space.Device)
            given = (dx, self._kept_by(buffers, layer), buffers.unreduced)
            (dx, kept, unreduced), weights, gathered = self._begin(layer, given, buffers.gathered, layer.map(following))
            gradients = _add(buffers.gradients, layer.map(previous), late)

            block = self._blocks[self._first_like[layer.like]]
            dy = dx, droutings.get(layer) if layer.like in droutings.layers else None
            backward = partial(block.backward, weights, self._constants(layer, context), kept, dy)
            if self._message_of(following(layer.like)) == self._message_of(layer.like):
                dweights, dx, gathered = backward(gathered)
            else:  # the following block's weights have another shape, so they cannot be waited for inside this one
                dweights, dx, _ = backward(buffers.gathered)
            if self._model.runtime.tp.size > 1:  # or it would take the matmuls that hide tp's own transfers
                dx, unreduced = jax.lax.optimization_barrier((dx, unreduced))
            reduced = self._fsdp[previous(layer.like)].gradients.reduce(unreduced)

            # Nothing reads a frozen weight's gradient, so the compiler never computes it.
            dweights = {slot: one for slot, one in dweights.items() if not slot.endswith(FROZEN)}
            message = self._fsdp[layer.like].gradients
            unreduced = message.pack({slot: dweights.pop(slot) for slot in message.leaves})
            if reduced and not layer.fills_a_loop:  # or XLA would put every block's reduction off to the last
                dx, unreduced, reduced = jax.lax.optimization_barrier((dx, unreduced, reduced))
            gradients = _add(gradients, layer.map(previous), reduced)
            if self._sums_on_host:  # they take these late, so that the following block hides their way back
                late, dweights = dweights, {}
                # XLA keeps one fetch in flight. The activations' must end here, or the sums' would crowd it out.
                dx, buffers = self._fence_activations(dx, buffers, layer.map(following))
            (dx, late), gradients = self._loop.settle(layer, (dx, late), _add(gradients, layer, dweights))
            return Buffers(buffers.activations, gradients, gathered, unreduced), dx, late

        pattern = [
            (like, self._message_of(following(layer)), self._message_of(previous(layer)))
            for layer, like in enumerate(self._first_like)
        ]
        late: Arrays = {}
        buffers, dx, late = self._loop.run(pattern[::-1], run, (buffers, dx, late))
        return buffers._replace(gradients=_add(buffers.gradients, Layer(0, 0), late)), dx

    def settled(self, buffers: Buffers) -> dict[str, ByLayer]:
        """The gradients so far, with none on its way."""
        return _add(buffers.gradients, Layer(0, 0), self._fsdp[0].gradients.reduce(buffers.unreduced))

    def at_last_block(self, buffers: Buffers) -> Buffers:
        """For a backward pass that does not directly follow its forward pass."""
        last = Layer(self._last, self._last)
        return buffers._replace(gathered=self._fsdp[self._last].weights.gather(self._stored_for(last)))

    def _begin(self, layer: Layer, given: Any, gathered: Array | None, following: Layer) -> tuple[Any, Arrays, Any]:
        """Returns `given`, this block's weights, and the following block's on their way."""
        message = self._fsdp[following.like].weights
        shards = {slot: self._stored[slot].get(following) for slot in message.leaves}
        given, gathered, shards = self._loop.fence(layer, (given, gathered, shards))
        weights = self._stored_for(layer) | self._fsdp[layer.like].weights.unpack(gathered)
        return given, weights, message.gather(shards)

    def _fence_activations(self, x: Array, buffers: Buffers, layer: Layer, to: Any = None) -> tuple[Array, Buffers]:
        """Ties that layer's activations to `x`: their copy to the host ends here, or one `to` the device starts."""
        x, kept = self._loop.fence(layer, (x, self._kept_by(buffers, layer)))
        return x, self._keeping(buffers, layer, jax.device_put(kept, to) if to else kept)

    def _kept_by(self, buffers: Buffers, layer: Layer) -> list[Array]:
        return [by_layer.get(layer) for by_layer in buffers.activations[self._first_like[layer.like]]]

    def _keeping(self, buffers: Buffers, layer: Layer, kept: list[Array]) -> Buffers:
        first = self._first_like[layer.like]
        of_kind = [by_layer.put(layer, x) for by_layer, x in zip(buffers.activations[first], kept, strict=True)]
        return buffers._replace(activations=buffers.activations | {first: of_kind})

    def _stored_for(self, layer: Layer) -> Arrays:
        return {
            slot: self._stored[slot].get(layer) for slot in sorted(row.slot for row in self._model.rows_of(layer.like))
        }

    def _in_fp8(self, stack: Stack) -> fp8.Rounded:
        """With a `ByLayer` in place of each array."""
        rounded = jax.vmap(fp8.Rounded.of)(stack.values)
        return jax.tree.map(lambda values: self._loop.by_layer(Stack(values, stack.layers)), rounded)

    def _constants(self, layer: Layer, context: Context) -> Constants:
        rows = self._model.rows_of(layer.like)
        mine = {row.leaf: self._rounded[row.slot] for row in rows if row.slot in self._rounded}
        rounded = jax.tree.map(lambda by_layer: by_layer.get(layer), mine, is_leaf=lambda x: isinstance(x, ByLayer))
        return self._model.context_in(layer, context), rounded

    def _message_of(self, layer: int) -> tuple[str, ...]:
        return tuple(self._fsdp[layer].weights.leaves)


def stacked(sums: dict[str, ByLayer]) -> Arrays:
    """Under their stored names."""
    return {f"layers.{slot}": by_layer.stacked() for slot, by_layer in sums.items()}


def _add(sums: dict[str, ByLayer], layer: Layer, parts: Arrays) -> dict[str, ByLayer]:
    return sums | {slot: sums[slot].put(layer, sums[slot].get(layer) + part) for slot, part in parts.items()}

"""The loops over the blocks, forward and backward. Autodiff gives each block's gradient; the loops are written out.

Differentiating a `scan` would do the same work, but for every micro-batch it fills a stack of activations with zeros,
stacks the weights' gradients before it adds them up, and starts each of FSDP's transfers in the turn that needs it.
Here all that outlives a turn is in `Carried`, which a step makes once and updates in place. Under FSDP, no turn waits
for a transfer that it starts:

    forward     computes   attention                  the MLP
                sends      the ring                   the next block's weights
    backward    computes   the MLP                    attention      the weights' gradients
                sends      the next block's weights   the ring       the last block's gradients
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.config.schema import ModelConfig
from common.model.layers import LayerKind, layer_kinds
from common.model.parameters import FROZEN, block_parameters
from jax_impl.loops import ByLayer, Loop
from jax_impl.loss import widen
from jax_impl.model import Weights
from jax_impl.parallel.sharding import BlockMessage, BlockMessages

# From a block's whole weights, its input, where the tokens lie, and a function to put attention's output through.
RunBlock = Callable[[Weights, Array, Any, Callable[[Array], Array]], Array]


class Carried(NamedTuple):
    activations: list[list[ByLayer]]  # for each kind of block, what each block keeps for its backward pass
    gradients: dict[str, ByLayer]  # summed over the micro-batches
    gathered: Array | None  # FSDP: the weights of the block that runs next
    unreduced: Array | None  # FSDP: the gradients of the block that ran last


class _Kind(NamedTuple):
    """The blocks of one kind."""

    number: int
    layers: list[int]
    leaves: list[str]
    block: "_SplitBlock"
    fsdp: BlockMessage  # of the weights
    reduced: BlockMessage  # of their gradients


class Layers:
    """`stacked` holds each parameter of all blocks, as `Sharding.gather` gives it. `policy` is `jax.checkpoint`'s.

    `run_block` is a `RunBlock` that first takes the layer's kind. What goes from block to block may be any pytree.
    A block gets `where` as its `in_layer` method gives it.
    """

    def __init__(
        self,
        model: ModelConfig,
        run_block: Callable[..., Any],
        policy: Any,
        stacked: Weights,
        fsdp: dict[LayerKind, BlockMessages],
        loop: Loop,
        offloads: bool = False,
    ) -> None:
        self._loop = loop
        self._offloads = offloads  # only in an unrolled loop
        kinds = layer_kinds(model)
        by_kind = {}
        for number, kind in enumerate(dict.fromkeys(kinds)):
            layers = [layer for layer, other in enumerate(kinds) if other == kind]
            leaves = sorted(entry.slot for entry in block_parameters(model, kind))
            by_kind[kind] = _Kind(number, layers, leaves, _SplitBlock(partial(run_block, kind), policy), *fsdp[kind])
        self._kinds = list(by_kind.values())
        self._kind_of = partial(loop.pick, [by_kind[kind] for kind in kinds])
        self._holders = {leaf: [i for i, kind in enumerate(kinds) if leaf in by_kind[kind].leaves] for leaf in stacked}
        self._stored: dict[str, ByLayer] = {leaf: loop.unstack(x, self._holders[leaf]) for leaf, x in stacked.items()}

    def start(self, x: Any, where: Any) -> Carried:
        """`x` and `where` only give shapes."""
        loop = self._loop

        def kept_by(kind: _Kind) -> list[Array]:
            weights = self._of_layer(kind.layers[0])
            gathered = kind.fsdp.gather(weights)
            return kind.block.forward(weights | kind.fsdp.unpack(gathered), x, where, gathered)[1]

        shapes = [jax.eval_shape(partial(kept_by, kind)) for kind in self._kinds]
        activations = [[loop.zeros(one, kind.layers) for one in shapes[kind.number]] for kind in self._kinds]
        gradients = {
            leaf: loop.zeros(widen(self._of_layer(layers[0])[leaf]), layers)
            for leaf, layers in self._holders.items()
            if not leaf.endswith(FROZEN)
        }
        fsdp = self._kind_of(0).fsdp
        gathered = fsdp.gather(self._of_layer(0))
        nothing = jax.tree.map(jnp.zeros_like, fsdp.unpack(gathered))
        return Carried(activations, gradients, gathered, self._kind_of(0).reduced.pack(nothing))

    def forward(self, carried: Carried, x: Any, where: Any) -> tuple[Carried, Any]:
        loop = self._loop

        def turn(layer: Any, state: tuple[Carried, Array]) -> tuple[Carried, Array]:
            carried, x = state
            kind = self._kind_of(layer)
            following = layer + (layer < loop.count - 1)  # the last block also starts the way back
            if self._offloads and layer > 1:  # that copy has had the last turn to itself
                x, away = loop.fence((x, self._kept_by(carried, layer - 2)))
                carried = self._keeping(carried, layer - 2, away)
            x, weights, gathered = self._begin_turn(x, layer, carried.gathered, following)
            x, kept = kind.block.forward(weights, x, where.in_layer(layer), carried.gathered)
            if self._offloads and layer < loop.count - 2:  # the last two would have to come straight back
                kept = jax.device_put(kept, jax.memory.Space.Host)
            return self._keeping(carried, layer, kept)._replace(gathered=gathered), x

        return loop.run(turn, (carried, x))

    def backward(self, carried: Carried, dx: Any, where: Any) -> tuple[Carried, Any]:
        loop = self._loop

        def turn(done: Any, state: tuple[Carried, Array]) -> tuple[Carried, Array]:
            carried, dx = state
            layer = loop.count - 1 - done
            kind = self._kind_of(layer)
            following = layer - (layer > 0)  # the first block also starts the next micro-batch
            previous = (layer + 1) % loop.count
            if self._offloads and 0 < layer < loop.count - 1:  # those of the following block return during this turn
                dx, away = loop.fence((dx, self._kept_by(carried, following)))
                carried = self._keeping(carried, following, jax.device_put(away, jax.memory.Space.Device))
            given = (dx, self._kept_by(carried, layer), carried.unreduced)
            (dx, kept, unreduced), weights, gathered = self._begin_turn(given, layer, carried.gathered, following)
            gradients = self._add(carried.gradients, previous, self._kind_of(previous).reduced.reduce(unreduced))
            here = where.in_layer(layer)
            if self._kind_of(following) is kind:
                dweights, dx, gathered = kind.block.backward(weights, here, kept, dx, gathered)
            else:  # the following block's weights have another shape, so they cannot be waited for inside this one
                dweights, dx, _ = kind.block.backward(weights, here, kept, dx, carried.gathered)
            # Nothing reads a frozen weight's gradient, so the compiler never computes it.
            dweights = {leaf: one for leaf, one in dweights.items() if not leaf.endswith(FROZEN)}
            unreduced = kind.reduced.pack({leaf: dweights.pop(leaf) for leaf in kind.reduced.leaves})
            dx, gradients = loop.settle(dx, self._add(gradients, layer, dweights), layer)
            return Carried(carried.activations, gradients, gathered, unreduced), dx

        return loop.run(turn, (carried, dx))

    def finish(self, carried: Carried) -> Weights:
        """The step's gradients."""
        gradients = self._add(carried.gradients, 0, self._kind_of(0).reduced.reduce(carried.unreduced))
        return {leaf: self._loop.stack(by_layer) for leaf, by_layer in gradients.items()}

    def _begin_turn(self, given: Any, layer: Any, gathered: Array | None, following: Any) -> tuple[Any, Weights, Any]:
        """Returns `given`, this block's weights, and the following block's on their way."""
        following_fsdp = self._kind_of(following).fsdp
        shards = {leaf: self._loop.get(self._stored[leaf], following) for leaf in following_fsdp.leaves}
        given, gathered, shards = self._loop.fence((given, gathered, shards))
        weights = self._of_layer(layer) | self._kind_of(layer).fsdp.unpack(gathered)
        return given, weights, following_fsdp.gather(shards)

    def _kept_by(self, carried: Carried, layer: Any) -> list[Array]:
        return [self._loop.get(stack, layer) for stack in carried.activations[self._kind_of(layer).number]]

    def _keeping(self, carried: Carried, layer: Any, kept: list[Array]) -> Carried:
        number = self._kind_of(layer).number
        activations = list(carried.activations)
        activations[number] = [
            self._loop.put(stack, layer, x) for stack, x in zip(activations[number], kept, strict=True)
        ]
        return carried._replace(activations=activations)

    def _of_layer(self, layer: Any) -> Weights:
        return {leaf: self._loop.get(self._stored[leaf], layer) for leaf in self._kind_of(layer).leaves}

    def _add(self, sums: dict[str, ByLayer], layer: Any, parts: Weights) -> dict[str, ByLayer]:
        return sums | {leaf: self._loop.add(sums[leaf], layer, part) for leaf, part in parts.items()}


class _SplitBlock:
    """`jax.vjp` of a block as two functions, so that the two passes can stand in different loops.

    The function that `jax.vjp` returns is a pytree of the arrays that it needs. Some of them are the block's own
    arguments, which the backward loop has anyway. Only the others are kept.

    `arriving` is an array on its way from other ranks. The backward pass waits for it between the MLP and attention,
    or XLA would leave it to the end of the turn, where the gradients' transfer needs the compute. It gets there as
    the cotangent of an array of its shape, which the forward pass takes along and never reads.
    """

    def __init__(self, run_block: RunBlock, policy: Any) -> None:
        self._run_block = run_block
        self._recomputed = jax.checkpoint(self._run, policy=policy, prevent_cse=False)
        # Each is traced once, however often it is called.
        self.forward = jax.jit(self._forward)
        self.backward = jax.jit(self._backward)

    def _run(self, where: Any, weights: Weights, x: Array, arriving: Array | None) -> tuple[Array, Array | None]:
        def after_attention(out: Array) -> Array:
            nonlocal arriving
            if arriving is not None:
                out, arriving = _barrier_in_backward((out, arriving))
            return out

        y = self._run_block(weights, x, where, after_attention)
        return y, arriving

    def _forward(self, weights: Weights, x: Array, where: Any, arriving: Array | None) -> tuple[Array, list[Array]]:
        (y, _), backward = jax.vjp(partial(self._recomputed, where), weights, x, arriving)
        needed, self._structure = jax.tree.flatten(backward)
        arguments = {id(array): index for index, array in enumerate(jax.tree.leaves((weights, where)))}
        self._sources = [arguments.get(id(array)) for array in needed]
        return y, [array for array in needed if id(array) not in arguments]

    def _backward(self, weights: Weights, where: Any, kept: list[Array], dy: Array, arriving: Array | None) -> Any:
        """Returns the gradients of the weights and of the input, and `arriving`."""
        arguments, others = jax.tree.leaves((weights, where)), iter(kept)
        needed = [next(others) if index is None else arguments[index] for index in self._sources]
        return jax.tree.unflatten(self._structure, needed)((dy, arriving))


@jax.custom_vjp
def _barrier_in_backward(arrays: Any) -> Any:
    return arrays


_barrier_in_backward.defvjp(lambda arrays: (arrays, None), lambda _, arrays: (jax.lax.optimization_barrier(arrays),))

"""A block's forward and backward pass as two functions, and what is kept between them. layers.py schedules them."""

from functools import partial
from typing import Any

import jax
from jax import Array

from common.config.schema import Config, SpeedConfig
from common.mesh.layout import Layout
from common.plugins import may_mix_tokens, through_plugins
from jax_impl import fp8
from jax_impl.experts import CHOICES, DISPATCHED
from jax_impl.linear import Arrays
from jax_impl.model import Block, Context, Transformer

Constants = tuple[Context, dict[str, fp8.Rounded]]  # what a block reads, and has no gradient for


class SplitBlock:
    """`jax.vjp` of the blocks that are like `layer`, cut in two so that the passes can stand in different loops.

    The function that `jax.vjp` returns is a pytree of the arrays that it needs. Some of them are the block's own
    arguments, which the backward loop has anyway. Only the others are kept.

    `arriving` is an array on its way from other ranks. The backward pass waits for it between the MLP and attention,
    or XLA would leave it to the end of the layer, where the gradients' transfer needs the compute. It gets there as
    the cotangent of an array of its shape, which the forward pass takes along and never reads.
    """

    def __init__(self, model: Transformer, layer: int, config: Config) -> None:
        self._model = model
        self._layer = layer
        # A plugin's attention may use `wo` in ways of its own.
        is_stock = not may_mix_tokens(through_plugins("jax_block", Block), Block)
        trains_wo = any(row.leaf == "wo" and row.trains for row in model.rows_of(layer))
        self._hides_all_to_all = Layout.of(config).all_to_all_size > 1 and is_stock and trains_wo
        self._recomputes_products = config.speed.recompute != "none"
        self._recomputed = jax.checkpoint(self._run, policy=_policy(config.speed), prevent_cse=False)
        # Each is traced once, however often it is called.
        self.forward = jax.jit(self._forward)
        self.backward = jax.jit(self._backward)

    def _run(self, constants: Constants, by_slot: Arrays, x: Array, arriving: Array | None) -> tuple[Any, Array | None]:
        weights = self._model.weights_of(self._layer, by_slot)
        context, weights.rounded = constants

        def attend(q: Array, k: Array, v: Array, window: int, sinks: Array | None = None) -> Array:
            nonlocal arriving
            if self._hides_all_to_all:  # the last one of the backward pass, under this weight's gradient
                q, k, v, weights.values["wo"] = _barrier_in_backward((q, k, v, weights.values["wo"]))
            out = context.attend(q, k, v, window, sinks)
            if weights.tp.size > 1 and self._recomputes_products:  # in their first order, or tp's pieces would mingle
                out, _ = jax.lax.optimization_barrier((out, q))
            if arriving is not None:
                out, arriving = _barrier_in_backward((out, arriving))
            return out

        outputs = self._model.run_block(self._model.kinds[self._layer], weights, x, context._replace(attend=attend))
        return outputs, arriving

    def _forward(
        self, by_slot: Arrays, x: Array, constants: Constants, arriving: Array | None
    ) -> tuple[Any, list[Array]]:
        """Returns the block's outputs, and what it keeps."""
        (outputs, _), backward = jax.vjp(partial(self._recomputed, constants), by_slot, x, arriving)
        needed, self._structure = jax.tree.flatten(backward)
        arguments = {id(array): index for index, array in enumerate(jax.tree.leaves((by_slot, constants)))}
        self._sources = [arguments.get(id(array)) for array in needed]
        return outputs, [array for array in needed if id(array) not in arguments]

    def _backward(
        self, by_slot: Arrays, constants: Constants, kept: list[Array], dy: Any, arriving: Array | None
    ) -> Any:
        """Returns the gradients of the weights and of the input, and `arriving`."""
        arguments, others = jax.tree.leaves((by_slot, constants)), iter(kept)
        needed = [next(others) if index is None else arguments[index] for index in self._sources]
        return jax.tree.unflatten(self._structure, needed)((dy, arriving))


def _policy(speed: SpeedConfig) -> Any:
    """Even `none` redoes the pointwise work, as a fusing compiler would: autodiff alone keeps every fp32 temporary."""
    of_attention = ("attention", "qkv", "exchanged", "wo")
    of_mlp = () if speed.mlp_chunk_tokens else ("mlp", DISPATCHED, fp8.INPUTS)
    names = {"none": (*of_attention, *of_mlp), "selective": ("attention",), "full": ()}[speed.recompute]
    return jax.checkpoint_policies.save_only_these_names(*names, fp8.SCALES, CHOICES)


@jax.custom_vjp
def _barrier_in_backward(arrays: Any) -> Any:
    return arrays


_barrier_in_backward.defvjp(lambda arrays: (arrays, None), lambda _, arrays: (jax.lax.optimization_barrier(arrays),))

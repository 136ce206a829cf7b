"""A micro-batch's forward and backward pass through one stage: the embedding, the blocks of layers.py, and the loss.

step.py runs both in one loop. For a pipeline, stage_step.py makes a program of each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.model.parameters import FROZEN
from common.step.inputs import Inputs
from common.step.objective import Terms
from jax_impl.layers import Buffers, Layers
from jax_impl.linear import Arrays
from jax_impl.loops import Stack
from jax_impl.loss import Head
from jax_impl.model import Context, Transformer
from jax_impl.products import widen


class Streams(NamedTuple):
    """The residual stream between two pipeline stages, and any teacher's. None come to the first stage."""

    own: Any = None
    taught: Any = None


class Teacher(NamedTuple):
    run: Callable[[Inputs, Array | None], Array]  # its stage of the model, on what arrived from the one before
    output_head: Callable[[], Head]


@dataclass(frozen=True)
class Passes:
    """It lives within one program, whose arrays it holds. The three functions are those of step.py."""

    model: Transformer
    layers: Layers
    ends: Arrays  # the parameters that lie around the blocks
    teacher: Teacher | None
    context: Callable[[Inputs], Context]
    loss: Callable[..., tuple[Terms, tuple[Any, ...]]]
    balance: Callable[[Array, Array], tuple[Array, Array]]

    def start(self, inputs: Inputs, on_host: Arrays) -> Buffers:
        """`inputs` only give shapes."""
        runtime, (rows, tokens) = self.model.runtime, inputs.tokens.shape
        x = jnp.zeros((rows, tokens // runtime.tp.size, runtime.model.d_model), runtime.precision.wide)
        return self.layers.start(x, self.context(inputs), on_host)

    def zeros(self) -> Arrays:
        """For the gradients of the `ends`."""
        return {name: widen(jnp.zeros_like(x)) for name, x in self.ends.items() if not name.endswith(FROZEN)}

    def forward(self, buffers: Buffers, inputs: Inputs, arrived: Streams) -> tuple[Buffers, Streams, Stack]:
        x, taught = arrived
        if self.teacher:  # first, while fewer activations are kept
            taught = self.teacher.run(inputs, taught)
            taught, inputs, x = jax.lax.optimization_barrier((taught, inputs, x))
        with jax.named_scope("forward"):
            x = self.model.entering(self.ends, inputs.tokens, x)
            buffers, x, routing = self.layers.forward(buffers, x, self.context(inputs))
        return buffers, Streams(x, taught), routing

    def backward(
        self, buffers: Buffers, total: Arrays, inputs: Inputs, streams: Any, routing: Stack, dx: Any
    ) -> tuple[Buffers, Arrays, Array | None, Any]:
        """The last stage starts from the `streams`, and any other from `dx`.

        Returns both sums of gradients, the gradient for the stage before, and the loss terms with the experts' counts.
        """
        stage, parts = self.model.stage, [total]
        sums: Terms = {}
        drouting = routing.values
        with jax.named_scope("loss"):
            if stage.is_last:
                sums, dends, dx, drouting = self._through_loss(streams, routing.values, inputs)
                parts.append(dends)
            elif routing.layers:
                sums["balance_loss"], drouting = self.balance(routing.values, inputs.balance_factors)
        with jax.named_scope("backward"):
            buffers, dx = self.layers.backward(buffers, dx, Stack(drouting, routing.layers), self.context(inputs))
            if stage.is_first:
                parts += jax.vjp(partial(self.model.embed_tokens, tokens_BT=inputs.tokens), self.ends)[1](dx)
        counts = routing.values[:, 0].sum(axis=1) if routing.layers else None
        total = {name: reduce(add, (part[name] for part in parts)) for name in total}
        return buffers, total, None if stage.is_first else dx, (sums, counts)

    def _through_loss(self, streams: Streams, routing: Array, inputs: Inputs) -> tuple[Terms, Arrays, Array, Array]:
        """The terms, and their gradients for the `ends`, the stream and the routing."""
        taught = (streams.taught, self.teacher.output_head()) if self.teacher else None

        def into_loss(ends: Arrays, x: Array) -> tuple[Array, Array | None]:
            return self.model.last_hidden(ends, x), self.model.output_head(ends).trained

        (hidden, _), back_from_loss = jax.vjp(into_loss, self.ends, streams.own)
        sums, (dhidden, dhead, drouting) = self.loss(self.ends, hidden, routing, inputs, taught)
        dends, dx = back_from_loss((dhidden, dhead))
        return sums, dends, dx, drouting

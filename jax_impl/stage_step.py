"""One stage's part of a pipelined step: the functions of step.py, each as a program of its own.

Stages hold different layers, so they cannot share one program. Between programs, all stays on its rank.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.step.inputs import Inputs
from jax_impl.layers import Buffers, stacked
from jax_impl.linear import Arrays
from jax_impl.optimizer import Orders, State
from jax_impl.parallel.mesh import AXES
from jax_impl.passes import Passes, Streams
from jax_impl.step import BY_RANK, SAME, Programs, first_of


class Given(NamedTuple):
    """What all the passes of a step read."""

    gathered: Arrays  # from `StagePrograms.gather`
    masters: Arrays  # all the others, as they are stored
    micro_batches: Inputs
    rope: Array
    of_teacher: Sequence[Any]


class _Program:
    """A jitted function that notes its lowering at the first call, for the check of FP8 and for profiles."""

    def __init__(self, jitted: Any, lowered: dict[Callable, jax.stages.Lowered]) -> None:
        self._jitted, self._lowered = jitted, lowered
        self.trace = jitted.trace

    def __call__(self, *arguments: Any) -> Any:
        if self._jitted not in self._lowered:
            self._lowered[self._jitted] = self._jitted.lower(*arguments)
        return self._jitted(*arguments)


class StagePrograms:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._lowered: dict[Callable, jax.stages.Lowered] = {}
        sharding = programs.sharding
        # Gathered once a step. A program's results are new arrays, so those that need no gathering stay out of it.
        self.once = [name for name in sharding.specs if sharding.offloads or name not in sharding.lazy]
        once = {name: sharding.specs[name] for name in self.once}
        others = {name: spec for name, spec in programs.weight_specs.items() if name not in once}
        given = Given(BY_RANK, others, BY_RANK, BY_RANK, programs.teacher_specs)  # type: ignore[arg-type]

        def program(function: Callable, takes: tuple[Any, ...], gives: Any, *donated: int) -> Any:
            jitted = jax.jit(programs.on_mesh(function, in_specs=takes, out_specs=gives), donate_argnums=donated)
            return _Program(jitted, self._lowered)

        self.gather = program(self._gather, (once,), BY_RANK)
        self.zeros = program(self._zeros, (given,), BY_RANK)
        self.forward = program(self._forward, (given, SAME, BY_RANK), BY_RANK)
        self.backward = program(self._backward, (given, SAME, BY_RANK, BY_RANK, BY_RANK), BY_RANK, 2)
        self.reduce = program(self._reduce, (BY_RANK,), sharding.specs)
        self.measure = program(self._measure, (sharding.specs, BY_RANK), SAME)
        state = programs.state_specs
        self.update = program(self._update, (state, sharding.specs, SAME), (state, SAME), 0)

    def text(self) -> str:
        """Of the programs that have run. JAX keeps them, so nothing compiles again."""
        return "".join(lowered.compile().as_text() or "" for lowered in self._lowered.values())

    def _gather(self, masters: Arrays) -> Arrays:
        sharding = self._programs.sharding
        return _by_rank(sharding.gather(sharding.fetch(masters)))

    def _zeros(self, given: Given) -> Any:
        """The gradients' sums: the blocks', and the others'."""
        passes, buffers, _ = self._passes(given, 0)
        return _by_rank((buffers.gradients, passes.zeros()))

    def _forward(self, given: Given, number: Array, arrived: Streams | None) -> tuple[Streams | None, Any]:
        """What goes to the next stage, and what the backward pass needs."""
        passes, buffers, inputs = self._passes(given, number)
        buffers, streams, routing = passes.forward(buffers, inputs, arrived or Streams())
        leaving, staying = (None, streams) if self._programs.stage.is_last else (streams, None)
        return leaving, _by_rank((buffers.activations, staying, routing))

    def _backward(self, given: Given, number: Array, sums: Any, kept: Any, dx: Array | None) -> tuple[Any, ...]:
        """The new sums, the gradient for the stage before, and this micro-batch's loss terms and counts."""
        passes, buffers, inputs = self._passes(given, number)
        (of_blocks, of_ends), (activations, streams, routing) = first_of((sums, kept))
        buffers = passes.layers.at_last_block(buffers._replace(activations=activations, gradients=of_blocks))
        buffers, of_ends, dx, terms = passes.backward(buffers, of_ends, inputs, streams, routing, dx)
        return _by_rank((passes.layers.settled(buffers), of_ends)), dx, _by_rank(terms)

    def _reduce(self, sums: Any) -> Arrays:
        of_blocks, of_ends = first_of(sums)
        return self._programs.sharding.reduce(of_ends | stacked(of_blocks))

    def _measure(self, gradients: Arrays, terms: list[Any]) -> tuple[Any, Array]:
        """The stage's loss terms and counts, and the squared norm of each parameter's gradient."""
        total = jax.tree.map(lambda *each: jnp.concatenate(each).sum(axis=0), *terms)
        return jax.lax.psum((total, self._programs.squares(gradients)), AXES)

    def _update(self, state: State, gradients: Arrays, orders: Orders) -> tuple[State, Array]:
        with jax.named_scope("optimizer"):
            state, changes = self._programs.update(state, gradients, orders)
        return state, self._programs.norms_of(changes)

    def _passes(self, given: Given, number: Array | int) -> tuple[Passes, Buffers, Inputs]:
        programs = self._programs
        inputs = jax.tree.map(lambda x: x[0, number], given.micro_batches)
        arrays = first_of(given.gathered) | programs.sharding.gather(given.masters)
        passes = programs.passes(arrays, given.rope[0], given.of_teacher)
        return passes, passes.start(inputs, {}), inputs


_by_rank = partial(jax.tree.map, lambda x: x[None])

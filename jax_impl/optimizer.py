"""The update, on whatever this rank owns under any sharding. torch_impl/optimizer.py matches it."""

from typing import Any, NamedTuple

import optax
from jax import Array

from common.config.schema import OptimConfig
from common.model.parameters import Parameter
from jax_impl.model import Weights


class State(NamedTuple):
    weights: Weights
    adam: optax.ScaleByAdamState  # the count of updates, and the two moments
    frozen: Weights = {}  # noqa: RUF012  in the type that they compute in


def update(config: OptimConfig, table: dict[str, Parameter], state: State, gradients: Weights, lr: Array) -> State:
    """`table` has a row for each array. Its shape would not do: stacked over the layers, a gain looks like a matrix."""
    weights: Weights = {}
    first: Weights = {}
    second: Weights = {}
    for name, entry in table.items():
        moments = optax.ScaleByAdamState(state.adam.count, state.adam.mu[name], state.adam.nu[name])
        direction, moments = RULES[entry.optimizer](config, moments, gradients[name])
        if entry.decays:
            direction = direction + config.weight_decay * state.weights[name]
        weights[name] = state.weights[name] - lr * direction
        first[name] = moments.mu
        second[name] = moments.nu
    return State(weights, optax.ScaleByAdamState(state.adam.count + 1, first, second), state.frozen)


def adamw(config: OptimConfig, moments: optax.ScaleByAdamState, gradient: Array) -> tuple[Array, Any]:
    return optax.scale_by_adam(config.beta1, config.beta2, config.eps).update(gradient, moments)


RULES = {"adamw": adamw}  # by `Parameter.optimizer`; each gives the direction of the step, and the new moments

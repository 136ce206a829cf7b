"""Clipping and the update, on whatever this rank owns under any sharding. torch_impl/optimizer.py matches it."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from common.config.checks import divisors
from common.config.schema import OptimConfig
from common.model.muon import MOMENTUM
from common.model.parameters import rule_for
from common.step.backend import CLIP_EPSILON
from common.step.objective import Terms
from jax_impl.host import update_rows
from jax_impl.linear import Arrays
from jax_impl.parallel.muon import muon_steps
from jax_impl.parallel.sharding import Sharded


class State(NamedTuple):
    weights: Arrays
    adam: optax.ScaleByAdamState  # the count of updates, and the two moments
    frozen: Arrays  # in the type that they compute in
    sums: Arrays  # room for the gradients, if they add up on the host


class Orders(NamedTuple):
    """What all parts of one update share."""

    lr: Array
    clip: Array | float  # the gradients' factor
    finite: Array  # nothing changes unless it is true


def clip_factor(config: OptimConfig, losses: Terms, squares: Any, xp: ModuleType) -> tuple[Any, Any]:
    """From the whole step's sums; and whether those are finite. `xp` is NumPy where the host adds up the stages'."""
    norm = xp.sqrt(squares.sum())
    finite = xp.isfinite(xp.stack([*losses.values(), norm])).all()
    return xp.minimum(1, config.grad_clip / (norm + CLIP_EPSILON)) if config.grad_clip else 1, finite


def update(
    config: OptimConfig, stacks: dict[str, Sharded], state: State, gradients: Arrays, orders: Orders
) -> tuple[State, Arrays]:
    """Also returns, as [layers, 2], the squared norms of this rank's weights and of their changes."""
    weights, first, second = dict(state.weights), dict(state.adam.mu), dict(state.adam.nu)
    squares = {}
    for name, stack in stacks.items():
        is_muon = rule_for(stack.entry, config) == "muon"
        kinds = (weights, first) if is_muon else (weights, first, second)
        of_rows = partial(_update_stack, config, stack, state.adam.count, orders)
        rows = _rows_for_muon(stack) if is_muon else 1
        new, squares[name] = update_rows(of_rows, [arrays[name] for arrays in kinds], gradients[name], rows)
        for arrays, values in zip(kinds, new, strict=True):
            arrays[name] = values
    adam = optax.ScaleByAdamState(state.adam.count + orders.finite, first, second)
    return state._replace(weights=weights, adam=adam), squares


def _update_stack(
    config: OptimConfig, stack: Sharded, count: Array, orders: Orders, old: list[Array], gradient: Array
) -> tuple[list[Array], Array]:
    """An array's row of the table decides. Its shape would not do: stacked over the layers, a gain is a matrix too."""
    weights, *moments = old
    if rule_for(stack.entry, config) == "muon":
        direction, moments = muon(stack, moments, gradient * orders.clip)
    else:
        direction, moments = adamw(config, count, moments, gradient * orders.clip)
    if stack.entry.decays:
        direction = direction + config.weight_decay * weights
    new = jax.tree.map(partial(jnp.where, orders.finite), [weights - orders.lr * direction, *moments], old)
    return new, jnp.stack([jnp.sum(x * x, axis=1) for x in (weights, new[0] - weights)], axis=1)


def adamw(config: OptimConfig, count: Array, moments: list[Array], gradient: Array) -> tuple[Array, list[Array]]:
    rule = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    direction, new = rule.update(gradient, optax.ScaleByAdamState(count, *moments))
    return direction, [new.mu, new.nu]


def muon(stack: Sharded, moments: list[Array], gradient: Array) -> tuple[Array, list[Array]]:
    """common/model/muon.py explains it. Its momentum lies where AdamW's first moment would."""
    momentum = MOMENTUM * moments[0] + gradient
    return muon_steps(stack, gradient + MOMENTUM * momentum), [momentum]


def _rows_for_muon(stack: Sharded) -> int:
    """From the host come enough layers at a time for every rank to orthogonalise one."""
    layers, ranks = len(stack.members), jax.lax.axis_size(("tp", *stack.holders.shard, *stack.holders.replica))
    return next(rows for rows in divisors(layers) if rows >= min(layers, ranks))

"""The two jitted programs: one training step, and the scores of a micro-batch. Both are written for a single rank."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from common.config.schema import Config, SpeedConfig
from common.model.flops import loss_chunk_tokens
from common.model.precision import Precision
from common.training.backend import CLIP_EPSILON
from jax_impl.attention.op import Attention
from jax_impl.loss import head_loss, score_tokens, widen
from jax_impl.model import Block, Context, Llama, Weights
from jax_impl.parallel.mesh import AXES
from jax_impl.parallel.sharding import STATE_SPEC, Sharding

BY_RANK, SAME = PartitionSpec(AXES), PartitionSpec()


class State(NamedTuple):
    weights: Weights
    adam: optax.ScaleByAdamState


class Inputs(NamedTuple):
    """Stacked by rank, then by micro-batch."""

    tokens: Any
    targets: Any
    documents: Any  # None, or those of every rank of the ring


class Programs:
    def __init__(self, config: Config, precision: Precision, mesh: Mesh, attention: Attention, device: str) -> None:
        self._config, self._precision, self._attention = config, precision, attention
        self._chunk_tokens = loss_chunk_tokens(config, device)
        self.sharding = Sharding(config, precision, mesh)
        state = State(STATE_SPEC, optax.ScaleByAdamState(SAME, STATE_SPEC, STATE_SPEC))  # type: ignore[arg-type]
        # Without check_vma, no collective is implied: a gradient is this rank's own until we reduce it.
        on_mesh = partial(jax.shard_map, mesh=mesh, check_vma=False)
        step = on_mesh(self._step, in_specs=(state, BY_RANK, BY_RANK, SAME), out_specs=(state, SAME))
        self.step = jax.jit(step, donate_argnums=0)
        self.score = jax.jit(on_mesh(self._score, in_specs=(STATE_SPEC, BY_RANK, BY_RANK), out_specs=SAME))

    def _step(self, state: State, inputs: Inputs, rope: Array, lr: Array) -> tuple[State, Any]:
        optim = self._config.optim
        losses, gradients = self._accumulate(self.sharding.gather(state.weights), _mine(inputs), rope[0])
        with jax.named_scope("reduce"):
            gradients = self.sharding.reduce(gradients)
        with jax.named_scope("clip"):
            squares = sum(jnp.sum(x * x) for x in gradients.values()) / jax.lax.axis_size("replica")
            losses, squares = jax.lax.psum((losses, squares), AXES)
            norm, finite = jnp.sqrt(squares), jnp.isfinite(jnp.stack([*losses.values(), squares])).all()
            if optim.grad_clip:
                factor = jnp.minimum(1, optim.grad_clip / (norm + CLIP_EPSILON))
                gradients = {name: x * factor for name, x in gradients.items()}
        with jax.named_scope("optimizer"):
            updated = self._update(state, gradients, lr)
            return jax.tree.map(partial(jnp.where, finite), updated, state), (losses, norm, finite)

    def _accumulate(self, weights: Weights, inputs: Inputs, rope: Array) -> tuple[dict[str, Array], Weights]:
        scale = 1 / self._config.train.global_batch_tokens  # so that every sum over tokens and ranks is the mean

        def micro_batch(total: Weights, inputs: Inputs) -> tuple[Weights, dict[str, Array]]:
            with jax.named_scope("forward"):
                (hidden, head), backward = jax.vjp(lambda weights: self._forward(weights, inputs, rope), weights)
            with jax.named_scope("loss"):
                sums, dhidden, dhead = head_loss(hidden, head, inputs.targets.ravel(), scale, self._chunk_tokens)
            with jax.named_scope("backward"):
                return jax.tree.map(jnp.add, total, backward((dhidden, dhead))[0]), sums

        gradients, sums = jax.lax.scan(micro_batch, {n: widen(jnp.zeros_like(x)) for n, x in weights.items()}, inputs)
        return jax.tree.map(jnp.sum, sums), gradients

    def _update(self, state: State, gradients: Weights, lr: Array) -> State:
        optim = self._config.optim
        # By the table, not by shape: stacked over the layers, a norm gain is two-dimensional too.
        decays = {name: stack.entry.is_matrix for name, stack in self.sharding.stacks.items()}
        decay = optax.add_decayed_weights(optim.weight_decay, decays)
        updates, adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps).update(gradients, state.adam)
        updates, _ = decay.update(updates, decay.init(state.weights), state.weights)
        return State(jax.tree.map(lambda weight, update: weight - lr * update, state.weights, updates), adam)

    def _score(self, masters: Weights, inputs: Inputs, rope: Array) -> tuple[Array, ...]:
        inputs = _mine(_mine(inputs))
        hidden, head = self._forward(self.sharding.gather(masters), inputs, rope[0])
        mine = score_tokens(hidden, head, inputs.targets.ravel(), self._chunk_tokens)
        return tuple(jax.lax.all_gather(values.reshape(inputs.targets.shape), AXES) for values in mine)

    def _forward(self, weights: Weights, inputs: Inputs, rope: Array) -> tuple[Array, Array]:
        model, speed = self._config.model, self._config.speed
        context = Context(rope[0], rope[1], partial(self._attention, documents=inputs.documents))

        @partial(jax.checkpoint, policy=_kept_for_backward(speed), prevent_cse=False)
        def run_block(weights: Weights, x: Array) -> Array:
            with jax.named_scope("layer"):
                block = Block(model, self._precision, self.sharding.gather_block(weights), speed.mlp_chunk_tokens)
                return block(x, context)

        hidden, head = Llama(model, self._precision, weights)(inputs.tokens, run_block)
        return hidden.reshape(-1, model.d_model), head


def _mine(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: x[0], inputs)


def _kept_for_backward(speed: SpeedConfig) -> Any:
    """Even `none` redoes the pointwise work, as a fusing compiler would: autodiff alone keeps every fp32 temporary."""
    products = ("qkv", "wo", "exchanged") + (() if speed.mlp_chunk_tokens else ("mlp",))
    names = {"none": ("attention", *products), "selective": ("attention",), "full": ()}[speed.recompute]
    return jax.checkpoint_policies.save_only_these_names(*names)

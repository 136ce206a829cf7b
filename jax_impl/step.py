"""One training step, and the scores of a micro-batch, for a single rank. torch_impl/step.py matches it.

Each is one jitted program. A step has four parts:

    accumulate   forward, loss and backward for each micro-batch; the gradients add up in fp32
    reduce       the ranks sum their gradients, and each keeps the part that it updates
    clip         one all-reduce gives every rank the loss and the gradients' norm
    update       the optimizer changes this rank's part, unless something was not finite
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from common.backend.interface import CLIP_EPSILON
from common.config.schema import Config, SpeedConfig
from common.model.flops import loss_chunk_tokens, unrolls
from common.model.layers import LayerKind
from common.model.parameters import FROZEN, head_trains
from common.model.precision import Precision
from jax_impl import fp8
from jax_impl.attention.op import Attention
from jax_impl.layers import Carried, Layers
from jax_impl.loops import Loop, Rolled, Unrolled
from jax_impl.loss import counted_head_loss, head_loss, logit_gradients, score_tokens, widen
from jax_impl.model import Context, Llama, Weights, block_class, over_blocks
from jax_impl.optimizer import State, update
from jax_impl.parallel.mesh import AXES
from jax_impl.parallel.sharding import STATE_SPEC, Sharding

BY_RANK, SAME = PartitionSpec(AXES), PartitionSpec()


class Inputs(NamedTuple):
    """Stacked by rank, then by micro-batch."""

    tokens: Any
    targets: Any
    documents: Any  # None, or those of every rank of the ring
    positions: Any = None  # None where they are the same in every row
    scale: Any = None  # one over the step's counted targets; None where all count


class Where(NamedTuple):
    """Where a micro-batch's tokens lie."""

    rope: Array  # cosines over sines
    documents: Array | None

    @classmethod
    def of(cls, inputs: Inputs, rope: Array) -> "Where":
        return cls(rope if inputs.positions is None else rope[:, inputs.positions], inputs.documents)


class Programs:
    def __init__(self, config: Config, precision: Precision, mesh: Mesh, attention: Attention, device: str) -> None:
        self._config = config
        self._precision = precision
        self._attention = attention
        self._chunk_tokens = loss_chunk_tokens(config, device)
        self._head_in_fp8 = "head" in precision.fp8_groups
        self._loop: Loop = Rolled(config.model.n_layers)
        if unrolls(config, device):
            recomputes = config.speed.recompute != "none" or config.speed.mlp_chunk_tokens > 0 or config.speed.offload
            self._loop = Unrolled(config.model.n_layers, saves_memory=recomputes)
        self.sharding = Sharding(config, precision, mesh)
        frozen = self.sharding.frozen_specs
        state = State(STATE_SPEC, optax.ScaleByAdamState(SAME, STATE_SPEC, STATE_SPEC), frozen)  # type: ignore[arg-type]
        # Without check_vma, no collective is implied: a gradient is this rank's own until we reduce it.
        on_mesh = partial(jax.shard_map, mesh=mesh, check_vma=False)
        step = on_mesh(self._step, in_specs=(state, BY_RANK, BY_RANK, SAME), out_specs=(state, SAME))
        self.step = jax.jit(step, donate_argnums=0)
        self.weight_specs = dict.fromkeys(self.sharding.stacks, STATE_SPEC) | frozen
        self.score = jax.jit(on_mesh(self._score, in_specs=(self.weight_specs, BY_RANK, BY_RANK), out_specs=SAME))
        self.finite_outputs = jax.jit(
            on_mesh(self._finite_outputs, in_specs=(self.weight_specs, BY_RANK, BY_RANK), out_specs=SAME)
        )
        self.changes = jax.jit(on_mesh(_changes, in_specs=STATE_SPEC, out_specs=SAME))

    def _step(self, state: State, inputs: Inputs, rope: Array, lr: Array) -> tuple[State, Any]:
        optim = self._config.optim
        losses, gradients = self._accumulate(self.sharding.gather(state.weights | state.frozen), _mine(inputs), rope[0])
        with jax.named_scope("reduce"):
            gradients = self.sharding.reduce(gradients)
        with jax.named_scope("clip"):
            losses, squares = jax.lax.psum((losses, _squares(gradients)), AXES)
            norm = jnp.sqrt(sum(by_layer.sum() for by_layer in squares.values()))
            finite = jnp.isfinite(jnp.stack([*losses.values(), norm])).all()
            if optim.grad_clip:
                factor = jnp.minimum(1, optim.grad_clip / (norm + CLIP_EPSILON))
                gradients = {name: x * factor for name, x in gradients.items()}
        with jax.named_scope("optimizer"):
            updated = update(optim, self.sharding.stacks, state, gradients, lr)
            weights, adam = jax.tree.map(partial(jnp.where, finite), updated[:2], state[:2])
            return State(weights, adam, state.frozen), (losses, norm, finite, squares)

    def _accumulate(self, weights: Weights, inputs: Inputs, rope: Array) -> tuple[dict[str, Array], Weights]:
        model = self._config.model
        outer = {name: x for name, x in weights.items() if "." not in name}
        llama = partial(Llama, model, self._precision)
        stacked = llama(weights).layers.get_value()
        step_tokens = inputs.targets.size * jax.lax.axis_size(AXES)
        gradients = partial(logit_gradients, z_weight=self._config.loss.z_weight)
        policy = _kept_for_backward(self._config.speed)
        layers = Layers(
            model, self._run_block, policy, stacked, self.sharding.by_block, self._loop, self._config.speed.offload
        )

        def micro_batch(state: tuple[Carried, Weights], inputs: Inputs) -> tuple[Any, dict[str, Array]]:
            carried, total = state
            where = Where.of(inputs, rope)
            with jax.named_scope("forward"):
                x, back_to_embedding = jax.vjp(lambda outer: llama(outer).before_blocks(inputs.tokens), outer)
                carried, x = layers.forward(carried, x, where)
                (hidden, head), back_from_head = jax.vjp(lambda outer, x: llama(outer).after_blocks(x), outer, x)
            with jax.named_scope("loss"):
                # With this scale, a sum over tokens and ranks is the mean.
                scale = 1 / step_tokens if inputs.scale is None else inputs.scale
                rows = hidden.reshape(-1, model.d_model)
                targets = inputs.targets.ravel()
                arguments = (rows, head, targets, scale, self._chunk_tokens, self._head_in_fp8, gradients)
                if inputs.scale is None:
                    sums, drows, dhead = head_loss(*arguments)
                else:
                    sums, drows, dhead = counted_head_loss(*arguments, head_trains(model))
            with jax.named_scope("backward"):
                after, dx = back_from_head((drows.reshape(hidden.shape), dhead))
                carried, dx = layers.backward(carried, dx, where)
                (before,) = back_to_embedding(dx)
                return (carried, {name: total[name] + after[name] + before[name] for name in total}), sums

        first = _mine(inputs)
        carried = layers.start(llama(outer).before_blocks(first.tokens), Where.of(first, rope))
        zeros = {name: widen(jnp.zeros_like(x)) for name, x in outer.items() if not name.endswith(FROZEN)}
        (carried, total), sums = jax.lax.scan(micro_batch, (carried, zeros), inputs)
        in_blocks = {f"layers.{leaf}": x for leaf, x in layers.finish(carried).items()}
        return jax.tree.map(jnp.sum, sums), total | in_blocks

    def _score(self, masters: Weights, inputs: Inputs, rope: Array) -> tuple[Array, ...]:
        inputs = _mine(_mine(inputs))
        hidden, head = self._forward(self.sharding.gather(masters), inputs, rope[0])
        mine = score_tokens(hidden, head, inputs.targets.ravel(), self._chunk_tokens, self._head_in_fp8)
        return tuple(jax.lax.all_gather(values.reshape(inputs.targets.shape), AXES) for values in mine)

    def _finite_outputs(self, masters: Weights, inputs: Inputs, rope: Array) -> Array:
        """Of the embedding and of each block, on all ranks."""
        model = self._config.model
        inputs = _mine(_mine(inputs))
        where = Where.of(inputs, rope[0])
        llama = Llama(model, self._precision, self.sharding.gather(masters))

        def run_block(kind: LayerKind, layer: Array, weights: Weights, state: Any) -> Any:
            x = self._run_block(kind, self.sharding.gather_block(weights, kind), state[0], where)
            return x, state[1].at[layer + 1].set(jnp.isfinite(x).all())

        x = llama.before_blocks(inputs.tokens)
        start: Any = x, jnp.full(model.n_layers + 1, jnp.isfinite(x).all())
        return jax.lax.psum(~over_blocks(model, llama.layers.get_value(), start, run_block)[1], AXES) == 0

    def _forward(self, weights: Weights, inputs: Inputs, rope: Array) -> tuple[Array, Array]:
        where = Where.of(inputs, rope)

        def run_block(kind: LayerKind, _layer: Array, weights: Weights, x: Array) -> Array:
            return self._run_block(kind, self.sharding.gather_block(weights, kind), x, where)

        hidden, head = Llama(self._config.model, self._precision, weights).by_kind(inputs.tokens, run_block)
        return hidden.reshape(-1, hidden.shape[-1]), head

    def _run_block(
        self,
        kind: LayerKind,
        weights: Weights,
        x: Array,
        where: Where,
        after_attention: Callable[[Array], Array] = lambda out: out,
    ) -> Array:
        def attend(q: Array, k: Array, v: Array) -> Array:
            return after_attention(self._attention.with_window(kind.window)(q, k, v, where.documents))

        with jax.named_scope("layer"):
            config = self._config
            block = block_class()(config.model, self._precision, weights, config.speed.mlp_chunk_tokens, kind)
            return block(x, Context(where.rope[0], where.rope[1], attend))


def _squares(stacks: Weights) -> Weights:
    """This rank's share of each layer's squared norm. Replicas hold the same values, which must count once."""
    return {name: jnp.sum(x * x, axis=1) / jax.lax.axis_size("replica") for name, x in stacks.items()}


def _changes(before: Weights, after: Weights) -> tuple[Weights, Weights]:
    """The squared norms of the weights, and of how they moved."""
    return jax.lax.psum((_squares(before), _squares(jax.tree.map(jnp.subtract, after, before))), AXES)


def _mine(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: x[0], inputs)


def _kept_for_backward(speed: SpeedConfig) -> Any:
    """Even `none` redoes the pointwise work, as a fusing compiler would: autodiff alone keeps every fp32 temporary."""
    products = ("qkv", "wo", "exchanged") + (() if speed.mlp_chunk_tokens else ("mlp",))
    names = {"none": ("attention", *products), "selective": ("attention",), "full": ()}[speed.recompute]
    return jax.checkpoint_policies.save_only_these_names(*names, fp8.SCALES)

"""One training step, and the scores of a micro-batch, for a single rank. torch_impl/step.py matches it.

Each is one jitted program; stage_step.py cuts the step into several for a pipeline. A step has four parts:

    accumulate   forward, loss and backward for each micro-batch, in passes.py; the gradients add up in fp32
    reduce       the ranks sum their gradients, and each keeps the part that it updates
    clip         one all-reduce gives every rank the loss and the gradients' norm
    update       the optimizer changes this rank's part, unless something was not finite
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from common.config.schema import Config
from common.mesh.pipeline import stages_of
from common.model.parameters import stack_name
from common.model.table import parameters
from common.step.backend import Outcome
from common.step.choices import loss_chunk_tokens
from common.step.inputs import Inputs
from common.step.objective import LookAhead, Objective, Terms, Tokens
from jax_impl.attention.op import Attention
from jax_impl.delta_rule import delta_rule
from jax_impl.host import map_rows
from jax_impl.layers import Buffers, Layers, stacked
from jax_impl.linear import Arrays, Runtime, Weights
from jax_impl.loops import Layer
from jax_impl.loss import Head, Loss
from jax_impl.model import Context, Transformer
from jax_impl.optimizer import Orders, State, clip_factor, update
from jax_impl.parallel.mesh import AXES
from jax_impl.parallel.sharding import Sharding
from jax_impl.passes import Passes, Streams, Teacher

T = TypeVar("T")
BY_RANK, SAME = PartitionSpec(AXES), PartitionSpec()


class Programs:
    def __init__(
        self,
        config: Config,
        objective: Objective,
        mesh: Mesh,
        runtime: Runtime,
        attention: Attention,
        device: str,
        teacher: "Programs | None" = None,
        stage: int = 0,
    ) -> None:
        """With a `teacher`, `step` takes that one's weights and RoPE table too."""
        self._objective = objective
        self.teacher = teacher
        self.stage = stages_of(config)[stage]
        self.config = config
        self.attention = attention
        self.device = device
        self._layout = attention.transport.layout
        table = self._layout.slices_at(0, filter(self.stage.holds, parameters(config.model)))  # alike on all ranks
        self.trained = [entry for entry in table if entry.trains]
        self.sharding = Sharding(config, runtime.precision, mesh, self.stage)
        self.model = Transformer(runtime, self.stage, table, self.sharding.gather_block)
        self.delta_rule = delta_rule(runtime, self._layout, device)
        self._loss = Loss(objective, runtime, loss_chunk_tokens(config, device))

        # Without check_vma, no collective is implied: a gradient is this rank's own until we reduce it.
        self.on_mesh = partial(jax.shard_map, mesh=mesh, check_vma=False)
        specs, frozen = self.sharding.specs, self.sharding.frozen_specs
        self.weight_specs = specs | frozen
        adam = optax.ScaleByAdamState(SAME, specs, specs)
        self.state_specs = state = State(specs, adam, frozen, self.sharding.sum_specs)  # type: ignore[arg-type]
        self.teacher_specs = of_teacher = (teacher.weight_specs, BY_RANK) if teacher else ()
        step = self.on_mesh(self._step, in_specs=(state, BY_RANK, BY_RANK, SAME, *of_teacher), out_specs=(state, SAME))
        self.step = jax.jit(step, donate_argnums=0)
        self.fetch = jax.jit(self.on_mesh(self.sharding.fetch, in_specs=(specs,), out_specs=specs))
        forward_only = partial(self.on_mesh, in_specs=(self.weight_specs, BY_RANK, BY_RANK, BY_RANK))
        self.score = jax.jit(forward_only(self._score, out_specs=SAME if self.stage.is_last else BY_RANK))
        self.finite_outputs = jax.jit(forward_only(self._finite_outputs, out_specs=(BY_RANK, SAME)))
        self.changes = jax.jit(self.on_mesh(self._changes, in_specs=(specs, specs), out_specs=SAME))

    def _step(
        self, state: State, micro_batches: Inputs, rope: Array, lr: Array, *of_teacher: Any
    ) -> tuple[State, Outcome]:
        arrays = self.sharding.gather(self.sharding.fetch(state.weights) | state.frozen)
        (losses, counts), gradients = self._accumulate(arrays, state.sums, first_of(micro_batches), rope[0], of_teacher)
        with jax.named_scope("reduce"):
            gradients = self.sharding.reduce(gradients)
        with jax.named_scope("clip"):
            losses, counts, squares = jax.lax.psum((losses, counts, self.squares(gradients)), AXES)
            clip, finite = clip_factor(self.config.optim, losses, squares, jnp)
        with jax.named_scope("optimizer"):
            state = state._replace(sums={name: gradients[name] for name in state.sums})
            if self.sharding.offloads:  # or XLA would keep the masters that it fetched at the start
                state, finite = jax.lax.optimization_barrier((state, finite))
            state, changes = self.update(state, gradients, Orders(lr, clip, finite))
        squares = squares[None]
        if self.sharding.offloads:  # every step is measured, since the masters pass only once
            squares = jnp.concatenate([squares, self.norms_of(changes)])
        return state, Outcome(losses, finite, squares, counts)

    def _accumulate(
        self, arrays: Arrays, on_host: Arrays, micro_batches: Inputs, rope: Array, of_teacher: Sequence[Any]
    ) -> tuple[Any, Arrays]:
        """Returns this rank's share of the loss terms and of the tokens that each expert got, and its gradients."""
        passes = self.passes(arrays, rope, of_teacher)

        def micro_batch(state: tuple[Buffers, Arrays], inputs: Inputs) -> tuple[Any, Any]:
            buffers, streams, routing = passes.forward(state[0], inputs, Streams())
            buffers, total, _, terms = passes.backward(buffers, state[1], inputs, streams, routing, None)
            return (buffers, total), terms

        nothing = passes.start(first_of(micro_batches), on_host), passes.zeros()
        (buffers, total), terms = jax.lax.scan(micro_batch, nothing, micro_batches)
        return jax.tree.map(partial(jnp.sum, axis=0), terms), total | stacked(passes.layers.settled(buffers))

    def passes(self, arrays: Arrays, rope: Array, of_teacher: Sequence[Any]) -> Passes:
        layers = Layers(self.config, self.device, self.model, arrays, self.sharding.by_block)
        ends = {name: x for name, x in arrays.items() if "." not in name}
        teacher = self.teacher.as_teacher(*of_teacher) if self.teacher else None
        return Passes(self.model, layers, ends, teacher, partial(self.context, rope=rope), self.loss, self.balance)

    def update(self, state: State, gradients: Arrays, orders: Orders) -> tuple[State, Arrays]:
        return update(self.config.optim, self.sharding.stacks, state, gradients, orders)

    def norms_of(self, changes: Arrays) -> Array:
        """From what `update` gives, the squared norms of the weights and of how they moved."""
        return jax.lax.psum(self._by_parameter(changes).T, AXES)

    def loss(
        self, arrays: Arrays, hidden: Array, routing: Array, inputs: Inputs, taught: tuple[Array, Head] | None = None
    ) -> tuple[Terms, tuple[Any, ...]]:
        """This rank's share of the terms, and their gradients for the hidden states, the head and the routing."""
        sums, dhidden, dhead = self._head_gradients(hidden, self.model.output_head(arrays), inputs, taught)
        drouting = routing
        if len(routing):
            sums["balance_loss"], drouting = self.balance(routing, inputs.balance_factors)
        return sums, (dhidden.reshape(hidden.shape), dhead, drouting)

    def _head_gradients(
        self, hidden: Array, head: Head, inputs: Inputs, taught: tuple[Array, Head] | None
    ) -> tuple[Terms, Array, Array | None]:
        tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights)

        def losses() -> Array:
            return self._loss.scores(tokens, head, inputs.counted)[0].reshape(inputs.weights.shape)

        shares, by_token = self._objective.shares(inputs.extras, LookAhead(jnp, losses, self._group_sums))
        teacher_hidden, teacher_head = taught or (None, None)
        tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights, shares, teacher_hidden)
        sums, dhidden, dhead = self._loss.gradients(tokens, head, inputs.counted, teacher_head)
        is_first = self.model.runtime.tp.index == 0  # tp's ranks all have the same
        return sums | {name: values.sum() * is_first for name, values in by_token.items()}, dhidden, dhead

    def _group_sums(self, values_BT: Array, groups_BT: Array) -> Array:
        """A row has no more groups than tokens."""
        places = jnp.arange(len(values_BT))[:, None], groups_BT
        sums = jnp.zeros((len(values_BT), self._layout.seq_len), values_BT.dtype).at[places].add(values_BT)
        return jax.lax.psum(sums, AXES, axis_index_groups=self._layout.sequence_groups())[places]

    def balance(self, routing: Array, factors_B: Array) -> tuple[Array, Array]:
        """This rank's term of the balance loss, and its gradient. common/model/experts.py explains it."""
        counts = jax.lax.psum(routing[:, 0], AXES, axis_index_groups=self._layout.sequence_groups())
        gradient = jnp.stack([jnp.zeros_like(counts), factors_B[:, None] * counts], axis=1)
        return (gradient * routing).sum(), gradient

    def context(self, inputs: Inputs, rope: Array) -> Context:
        """`rope` is cosines over sines. The result is a pytree, so it can pass through `jit` and `checkpoint`."""
        cos, sin = rope if inputs.positions is None else rope[:, inputs.positions]
        attend = jax.tree_util.Partial(self.attention, documents=inputs.documents, parts=inputs.parts)
        recur = jax.tree_util.Partial(self.delta_rule, spans=inputs.spans)
        return Context(cos, sin, attend, inputs.dropout_keys, inputs.is_real, recur)

    def as_teacher(self, masters: Arrays, rope: Array) -> Teacher:
        return Teacher(
            lambda inputs, arrived: self.teach(inputs, arrived, masters, rope),
            lambda: self.model.output_head(self.sharding.gather(masters)),
        )

    def teach(self, inputs: Inputs, arrived: Array | None, masters: Arrays, rope: Array) -> Array:
        """As the teacher of another model, within the step of that one, which has these inputs."""
        with jax.named_scope("teacher"):
            context = self.context(inputs._replace(dropout_keys=None), rope[0])
            return self.model(self.sharding.gather(masters), inputs.tokens, context, arrived)[0]

    def _score(self, masters: Arrays, inputs: Inputs, rope: Array, arrived: Array | None) -> list[Array] | Array:
        """Each token's loss and likeliest successor, [ranks, rows, tokens]; or what goes to the next stage."""
        inputs = first_of(first_of(inputs))
        arrays = self.sharding.gather(masters)
        hidden, _ = self.model(arrays, inputs.tokens, self.context(inputs, rope[0]), arrived)
        if not self.stage.is_last:
            return hidden
        tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights)
        mine = self._loss.scores(tokens, self.model.output_head(arrays), inputs.counted)
        return [jax.lax.all_gather(values.reshape(inputs.targets.shape), AXES) for values in mine]

    def _finite_outputs(
        self, masters: Arrays, inputs: Inputs, rope: Array, arrived: Array | None
    ) -> tuple[Array, Array]:
        """The stream; and whether it was finite on all ranks, where it entered and after each block."""
        model = self.model
        inputs = first_of(first_of(inputs))
        arrays = self.sharding.gather(masters)
        context = self.context(inputs, rope[0])

        def run(layer: Layer, weights: Weights, state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, _ = model.run_block(model.kinds[layer.like], weights, state[0], context)
            return x, state[1].at[layer.number + 1].set(jnp.isfinite(x).all())

        x = model.entering(arrays, inputs.tokens, arrived)
        x, finite = model.over_blocks(arrays, run, (x, jnp.full(len(model.kinds) + 1, jnp.isfinite(x).all())))
        return x, jax.lax.psum(~finite, AXES) == 0

    def _changes(self, before: Arrays, after: Arrays) -> Array:
        """The squared norms of the weights, and of how they moved."""
        changes = jax.tree.map(jnp.subtract, after, before)
        return jax.lax.psum(jnp.stack([self.squares(before), self.squares(changes)]), AXES)

    def squares(self, arrays: Arrays) -> Array:
        """This rank's share of each parameter's squared norm."""
        return self._by_parameter({name: map_rows(lambda x: jnp.sum(x * x, axis=1), x) for name, x in arrays.items()})

    def _by_parameter(self, squares: Arrays) -> Array:
        if not squares:  # a pipeline's stage may be frozen throughout
            return jnp.zeros(0)
        by_name = self.sharding.counted_once(squares)
        starts = dict(zip(by_name, accumulate(map(len, by_name.values()), initial=0), strict=False))
        places = [starts[stack_name(entry)] + self.sharding.row_of(entry) for entry in self.trained]
        return jnp.concatenate(list(by_name.values()))[jnp.array(places)]


def first_of(by_rank: T) -> T:
    """Inside `shard_map`, an array that is stacked by rank has one row, this rank's."""
    return jax.tree.map(lambda x: x[0], by_rank)

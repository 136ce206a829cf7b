"""The JAX backend's own step as a program: traced on shapes alone, and its operations counted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np
import optax
from jax.sharding import NamedSharding

from common.config.models import teacher_of
from common.config.schema import Config
from common.mesh.layout import Layout
from common.model.precision import Precision
from common.model.rope import rope_tables
from common.planning.tensors import in_flight
from common.step.choices import objective_of
from common.step.inputs import Inputs, Splitter
from experiments.counting.tally import Tally
from experiments.counting.workload import Workload
from jax_impl.attention.kernels.cudnn import Cudnn
from jax_impl.attention.kernels.interface import Kernel
from jax_impl.attention.op import Attention
from jax_impl.attention.transport import Transport
from jax_impl.grouped import TileByTile
from jax_impl.grouped_choice import kernel_for
from jax_impl.linear import Runtime
from jax_impl.optimizer import State
from jax_impl.parallel.mesh import AXES, make_mesh
from jax_impl.parallel.tensor import TensorParallel
from jax_impl.passes import Streams
from jax_impl.stage_step import Given, StagePrograms
from jax_impl.step import BY_RANK, SAME, Programs

_KERNEL = "dot_product_attention"
_COLLECTIVES = ("ppermute", "all_gather", "reduce_scatter", "all_to_all", "psum")


class _OnHost(NamedSharding):
    """A card that is not there has no memories, and a plain sharding for it would drop the kind."""

    memory_kind = "pinned_host"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnHost) and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self.mesh, self.spec, self.memory_kind))


class Traced(NamedTuple):
    """A rank's step: one program, or under `parallel.pp` its stage's forward and backward ones."""

    programs: list[Any]
    calls: int = 1  # of each
    # For a stage, whose programs each see only a part of it:
    state_bytes: int = 0
    held_bytes: int = 0  # between programs at the fullest, with the state


def trace_step(
    config: Config,
    kernel: Kernel,
    devices: Sequence[Any] | None = None,
    grouped: TileByTile | None = None,
    stage: int = 0,
) -> Traced:
    """Needs as many devices, virtual or not, as a stage has ranks."""
    layout, precision = replace(Layout.of(config), pp=1), Precision.of(config.precision, "cuda")
    mesh = make_mesh(layout, devices)

    def array(shape: tuple[int, ...], dtype: Any, spec: Any, place: type = NamedSharding) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=place(mesh, spec))

    def programs_of(config: Config, teacher: Programs | None = None) -> Programs:
        attention = Attention.of(config, kernel, Transport(layout, AXES))
        tp = TensorParallel(layout.tp, pieces=config.parallel.pieces)
        precision, for_experts = Precision.of(config.precision, "cuda"), grouped or kernel_for(config, "cuda")
        runtime = Runtime(
            config.model, config.rope, precision, tp, layout.ep, config.speed.mlp_chunk_tokens, for_experts
        )
        return Programs(config, objective_of(config), mesh, runtime, attention, "cuda", teacher, stage)

    def frozen_of(programs: Programs) -> dict[str, Any]:
        specs = programs.sharding.frozen_specs
        return {name: array(stack.shape, stack.dtype, specs[name]) for name, stack in programs.sharding.frozen.items()}

    def rope_of(programs: Programs) -> Any:
        table = rope_tables(programs.config.rope, programs.config.model, layout.reachable_positions(0))
        return array((layout.world, *table.shape), precision.wide, BY_RANK)

    of_teacher = teacher_of(config)
    teacher = programs_of(of_teacher) if of_teacher else None
    programs = programs_of(config, teacher)
    place = _OnHost if config.speed.offload_optimizer else NamedSharding
    stacks = programs.sharding.stacks
    arrays = {name: array(stack.shape, precision.wide, stack.spec, place) for name, stack in stacks.items()}
    sums = {name: arrays[name] for name in programs.sharding.sum_specs}
    state = State(arrays, optax.ScaleByAdamState(array((), np.int32, SAME), arrays, arrays), frozen_of(programs), sums)
    inputs = jax.tree.map(lambda x: array((layout.world, *x.shape), x.dtype, BY_RANK), _inputs(config, precision.wide))
    rope, taught = rope_of(programs), (frozen_of(teacher), rope_of(teacher)) if teacher else ()
    if config.parallel.pp == 1:
        return Traced([programs.step.trace(state, inputs, rope, array((), precision.wide, SAME), *taught)])
    return _trace_stage(programs, state, Given({}, state.weights | state.frozen, inputs, rope, taught), array)


def _trace_stage(programs: Programs, state: State, stored: Given, array: Callable[..., Any]) -> Traced:
    """As jax_impl/pipeline.py calls them."""
    config, stage, of_stage = programs.config, programs.stage, StagePrograms(programs)
    layout, wide = Layout.of(config), stored.rope.dtype

    def results(traced: Any) -> Any:
        return jax.tree.map(lambda x: array(x.shape, x.dtype, BY_RANK), traced.out_info)

    def stream(of: Programs) -> Any:
        rows = layout.stage_size * config.train.micro_batch_size
        return array((rows, layout.local_length // layout.tp, of.config.model.d_model), wide, BY_RANK)

    masters = dict(stored.masters)
    gathered = results(of_stage.gather.trace({name: masters.pop(name) for name in of_stage.once}))
    given, number = stored._replace(gathered=gathered, masters=masters), array((), np.int32, SAME)
    sums = results(of_stage.zeros.trace(given))
    arrived = None if stage.is_first else Streams(stream(programs), programs.teacher and stream(programs.teacher))
    forward = of_stage.forward.trace(given, number, arrived)
    (_, kept), dx = results(forward), None if stage.is_last else stream(programs)
    backward = of_stage.backward.trace(given, number, sums, kept, dx)
    state_bytes = _on_a_card(state, stored.micro_batches, stored.rope, stored.of_teacher)
    held = state_bytes + _on_a_card(gathered, sums, arrived, dx) + in_flight(config, layout, stage) * _on_a_card(kept)
    return Traced([forward, backward], layout.micro_batches(config.train), state_bytes, held)


def _on_a_card(*trees: Any) -> int:
    arrays = (x for x in jax.tree.leaves(trees) if not isinstance(x.sharding, _OnHost))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def _inputs(config: Config, wide: str) -> Inputs:
    """One rank's. Only their shapes and types reach the program, so any data will do."""
    layout = Layout.of(config)
    inputs = Splitter(config, layout, objective_of(config), wide).for_training(Workload().batch(config, 1), 0)
    by_ring_rank = (len(inputs.tokens), layout.ring_size, config.train.micro_batch_size, layout.ring_length)
    masks = {name: x for name in ("documents", "parts") if (x := getattr(inputs, name)) is not None}
    return inputs._replace(**{name: x.reshape(by_ring_rank) for name, x in masks.items()})


def count_operations(config: Config, stage: int = 0) -> Tally:
    """With the cuDNN kernel. All ranks of a stage run the same programs."""
    from jax._src.interpreters.partial_eval import dce_jaxpr

    traced = trace_step(config, Cudnn(), stage=stage)
    tally = Tally(graphs=len(traced.programs))
    for program in (one.jaxpr.jaxpr for one in traced.programs):
        _walk(dce_jaxpr(program, [True] * len(program.outvars))[0], tally, traced.calls)
    return tally


def _can_overlap(transfer: Any, equations: list[Any]) -> bool:
    """Whether a matmul or a kernel in the same body neither feeds the transfer nor needs it."""

    def reached(steps: list[Any], sources: str, targets: str) -> set[int]:
        found, variables = set(), set(map(id, getattr(transfer, targets)))
        for equation in steps:
            if variables & set(map(id, getattr(equation, sources))):
                found.add(id(equation))
                variables |= set(map(id, getattr(equation, targets)))
        return found

    tied = reached(equations, "invars", "outvars") | reached(equations[::-1], "outvars", "invars")
    return any(id(other) not in tied and _has_kernel(other) for other in equations)


def _has_kernel(equation: Any) -> bool:
    inner = (step for body in jax.extend.core.jaxprs_in_params(equation.params) for step in body.eqns)
    return equation.primitive.name.startswith((_KERNEL, "dot_general")) or any(map(_has_kernel, inner))


def _walk(jaxpr: Any, tally: Tally, times: int) -> None:
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [variable.aval for variable in equation.invars]
        if name == "dot_general":
            summed = math.prod(inputs[0].shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            tally.matmuls += times
            tally.matmul_flops += times * 2 * summed * equation.outvars[0].aval.size
        elif name.startswith(_KERNEL):
            causal = "CAUSAL" in equation.params["mask_type"].name
            tally.add_attention(inputs[0].shape, inputs[1].shape[1], causal, "bwd" in name, times)
            tally.order.append("kernel")
        elif name in _COLLECTIVES:
            whole = [variable.aval for variable in equation.outvars] if name == "all_gather" else inputs
            tally.bytes_by_exchange[name] += times * sum(x.size * x.dtype.itemsize for x in whole)
            is_exposed = name == "ppermute" and not _can_overlap(equation, jaxpr.eqns)
            tally.order.append(f"{'exposed' if is_exposed else 'post'} {name}")
        elif "callback" in name:
            tally.order.append("host callback")
        bodies = list(jax.extend.core.jaxprs_in_params(equation.params))
        for inner in bodies[-1:] if name == "cond" else bodies:  # a visit from an earlier rank stands for both kinds
            _walk(inner, tally, times * equation.params["length"] if name == "scan" else times)

"""The JAX backend: one process for all local devices, or one for each rank of a launched job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from common.backend.decoding import Decoding, resized
from common.backend.devices import PROBE_SIZE, cpu_name, fastest_of_two, host_memory
from common.mesh.layout import EP_AXES
from common.mesh.ring_plan import ring_documents, ring_parts
from common.model.parameters import KINDS, Kind, Parameter, StateReader, stack_name
from common.model.precision import Precision
from common.model.rope import rope_tables
from common.model.slices import joined
from common.profiling.summary import Span
from common.step.backend import Feed, Memory, Outcome, Platform, Scores, Setup, StepResult
from common.step.batch import Batch
from common.step.inputs import Inputs, Splitter
from common.step.objective import Likelihood
from jax_impl import fp8
from jax_impl.attention.kernels.choice import pick_kernel
from jax_impl.attention.op import Attention
from jax_impl.attention.transport import Transport
from jax_impl.checkpoint import start_save
from jax_impl.decode import Decoder
from jax_impl.grouped_choice import pick_grouped
from jax_impl.linear import Arrays, Runtime
from jax_impl.optimizer import Orders, State
from jax_impl.parallel.mesh import AXES
from jax_impl.parallel.tensor import TensorParallel
from jax_impl.step import BY_RANK, SAME, Programs
from jax_impl.tracing import start_trace


def for_likelihoods(setup: Setup, rows: int, length: int) -> Setup:
    config, layout = resized(setup.config, setup.layout, rows, length)
    return replace(setup, config=config, layout=layout, objective=Likelihood())


class JaxBackend:
    """Under `parallel.pp` this is one stage, on its own mesh, and pipeline.py drives it."""

    _state: State
    _inputs: Inputs  # of the last step
    _fetched: Arrays | None = None  # from masters on the host, to score and decode with until the next step

    def __init__(self, setup: Setup, mesh: Mesh, device: str, stage: int = 0, like: "JaxBackend | None" = None) -> None:
        """It takes the kernels of the stage that it is `like`."""
        config, layout = setup.config, replace(setup.layout, pp=1)
        precision = Precision.of(config.precision, device)
        self._kernels: Any = (
            like._kernels if like else (*pick_kernel(setup, precision.attention), pick_grouped(setup, device))
        )
        kernel_name, kernel, grouped = self._kernels
        of_teacher = setup.of_teacher()
        self.teacher: JaxBackend | None = (
            JaxBackend(of_teacher, mesh, device, stage, like and like.teacher) if of_teacher else None
        )
        self._setup = setup
        self._config = config
        self._layout = layout
        self._mesh = mesh
        self.splitter = Splitter(config, layout, setup.objective, precision.wide)
        self._wide = np.dtype(precision.wide)
        self._progress = setup.progress
        self._first_rank = stage * layout.world
        self._processes = range(setup.peers.world)
        transport = Transport(layout, AXES, self._note_hop if config.watchdog.trace_ring else None)
        tp = TensorParallel(layout.tp, self._trace if config.watchdog.trace_ring else None, config.parallel.pieces)
        runtime = Runtime(config.model, config.rope, precision, tp, layout.ep, config.speed.mlp_chunk_tokens, grouped)
        attention = Attention.of(config, kernel, transport)
        teacher = self.teacher.programs if self.teacher else None
        self.programs: Programs = Programs(config, setup.objective, mesh, runtime, attention, device, teacher, stage)
        self._ranks = [rank for rank, d in enumerate(mesh.devices.flat) if d.process_index == jax.process_index()]
        reachable = map(layout.reachable_positions, self._ranks)
        tables = [rope_tables(config.rope, config.model, positions) for positions in reachable]
        self._rope = self._by_rank(np.array(tables, self._wide))
        self._replicate = jax.jit(
            lambda x, row: jax.device_put(x, jax.memory.Space.Device)[row], out_shardings=NamedSharding(mesh, SAME)
        )
        self._decoder_for = cache(partial(Decoder, self.programs))
        self._fp8_unchecked = bool(precision.fp8_groups)
        device_name = cpu_name() if device == "cpu" else jax.local_devices()[0].device_kind
        self.platform = Platform("jax", device, device_name, kernel_name, {"jax": jax.__version__})

    def load(self, read: StateReader, adam_steps: int) -> None:
        self.__dict__.pop("_state", None)  # free the old state before the new one arrives
        self._fetched = None
        sharding = self.programs.sharding
        weights, first, second = (sharding.load(read, kind) for kind in KINDS)
        steps = jax.make_array_from_callback((), NamedSharding(self._mesh, SAME), lambda _: np.int32(adam_steps))
        adam = optax.ScaleByAdamState(steps, first, second)
        self._state = State(weights, adam, sharding.load_frozen(read), sharding.room_for_sums())

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        outcome = self._step(batch, lr)
        return self._result(batch, outcome._replace(squares=outcome.squares[:1]))

    def measured_step(self, batch: Batch, lr: float) -> StepResult:
        """The step updates the weights in place. Their copy waits on the host, so that the peak is no higher."""
        if self.programs.sharding.offloads:  # that step measures by itself
            return self._result(batch, self._step(batch, lr))
        shardings = {name: x.sharding for name, x in self._state.weights.items()}
        on_host = {name: sharding.with_memory_kind("pinned_host") for name, sharding in shardings.items()}
        before = jax.block_until_ready(jax.device_put(self._state.weights, on_host, may_alias=False))
        outcome = self._step(batch, lr)
        before = jax.device_put(before, shardings)
        more = self._run("the layers' norms", self.programs.changes, before, self._state.weights)
        return self._result(batch, outcome._replace(squares=np.concatenate([outcome.squares, more])))

    def _result(self, batch: Batch, outcome: Outcome) -> StepResult:
        return self.splitter.result(batch, outcome.result(self.programs.trained, {}))

    def _step(self, batch: Batch, lr: float) -> Outcome:
        self._fetched = None
        self._inputs = self._on_devices(self.splitter.for_training, batch)
        self._progress.enter("step")
        if self._fp8_unchecked:
            fp8.require_kernels(self._program_text())
            self._fp8_unchecked = False
        with self._progress.exchange("the step's program", self._processes, "device"):
            self._state, outcome = self.programs.step(*self._arguments(lr))
            return jax.device_get(outcome)  # the step's one wait

    def _arguments(self, lr: float) -> tuple[Any, ...]:
        return self._state, self._inputs, self._rope, self._wide.type(lr), *self._of_teacher

    @property
    def _of_teacher(self) -> tuple[Any, ...]:
        return (self.teacher._masters, self.teacher._rope) if self.teacher else ()

    def finite_outputs(self, batch: Batch) -> np.ndarray:
        return self._run("the search for a fault", lambda: self.checking(batch, None)[1])

    def score(self, batch: Batch) -> Scores:
        return self.splitter.scores(batch, *self._run("the scoring program", self.scoring, batch, None))

    def scorer(self, rows: int, length: int) -> Callable[[Batch], Scores]:
        return self.with_setup(for_likelihoods(self._setup, rows, length)).score

    def with_setup(self, setup: Setup) -> "JaxBackend":
        """Other programs over the same weights."""
        other = JaxBackend(setup, self._mesh, self.platform.device, self.programs.stage.index, like=self)
        other._state = self._state
        return other

    def prefill(self, prompts: Sequence[Sequence[int]], length: int, most: int) -> Feed:
        decoding = Decoding(self._config, self._layout, self._wide.name, prompts, length, most)
        with self._progress.exchange("the prompts' program", self._processes, "device"):
            _, feed = self.prefilling(decoding, None)
        return lambda tokens: decoding.logits(self._run("the decoding program", feed, tokens, None))

    # What follows leaves its results on the devices. `arrived` is the stream from the stage before, if there is one.

    def checking(self, batch: Batch, arrived: Array | None) -> tuple[Array, Array]:
        inputs = self._on_devices(self.splitter.for_scoring, batch)
        return self.programs.finite_outputs(self._masters, inputs, self._rope, arrived)

    def scoring(self, batch: Batch, arrived: Array | None) -> Any:
        return self.programs.score(
            self._masters, self._on_devices(self.splitter.for_scoring, batch), self._rope, arrived
        )

    def prefilling(self, decoding: Decoding, arrived: Array | None) -> tuple[Array | None, Callable[..., Array]]:
        decoder, fed = self._decoder_for(replace(decoding.layout, pp=1)), count()
        prompts = self._on_mesh([*map(decoding.prompts, self._ranks)])
        leaving, caches = jax.block_until_ready(decoder.prefill(self._masters, prompts, arrived))

        def feed(tokens: np.ndarray, arrived: Array | None) -> Array:
            nonlocal caches
            number = next(fed)
            new = self._on_mesh([decoding.new_tokens(rank, number, tokens) for rank in self._ranks])
            caches, result = decoder.feed(self._masters, caches, new, arrived)
            return result

        return leaving, feed

    def for_step(self, batch: Batch) -> tuple[State, Inputs, Array, tuple[Any, ...]]:
        self._fetched = None
        return self._state, self._on_devices(self.splitter.for_training, batch), self._rope, self._of_teacher

    def update(self, program: Callable[..., tuple[State, Array]], gradients: Arrays, orders: Orders) -> Array:
        self._state, squares = program(self._state, gradients, orders)
        return squares

    def zero_stream(self, rows: int, tokens: int) -> Array:
        shape = self._layout.world * rows, tokens // self._layout.tp, self._config.model.d_model
        return jax.numpy.zeros(shape, self._wide, device=NamedSharding(self._mesh, BY_RANK))

    @property
    def _masters(self) -> Arrays:
        """On the device. Those from the host are rounded already."""
        if self.programs.sharding.offloads and self._fetched is None:
            self._fetched = self.programs.fetch(self._state.weights)
        return (self._fetched or self._state.weights) | self._state.frozen

    def _run(self, name: str, program: Callable[..., Any], *arguments: Any) -> Any:
        """And waits for its results, where the watchdog sees it."""
        with self._progress.exchange(name, self._processes, "device"):
            return jax.device_get(program(*arguments))

    def _note_hop(self, name: str, rank: Array, hop: Array, _witness: Array) -> None:
        ring = next(ring for ring in self._layout.ring_groups() if int(rank) in ring)
        self._progress.post(f"{name}, hop {int(hop)}", self._in_job(ring), "ring").finish()

    def _trace(self, name: str, result: Array) -> None:
        """Tells the watchdog of an exchange of tp or ep, once it is over."""
        groups = self._layout.groups_over(EP_AXES if name.startswith("all-to-all") else ("tp",))

        def note(rank: Array, _witness: Array) -> None:
            self._progress.post(
                name, self._in_job(next(group for group in groups if int(rank) in group)), name
            ).finish()

        jax.debug.callback(note, jax.lax.axis_index(AXES), result.ravel()[0])

    def _in_job(self, ranks: list[int]) -> list[int]:
        return [self._first_rank + rank for rank in ranks]

    def _on_devices(self, share: Callable[[Batch, int], Inputs], batch: Batch) -> Inputs:
        """The documents go as the ring's plan, since a program cannot follow a list."""

        def of_rank(rank: int) -> Inputs:
            inputs = share(batch, rank)
            if inputs.documents is None:
                return inputs
            masks = [inputs.documents] if inputs.parts is None else [inputs.documents, inputs.parts]
            documents = np.stack([*map(partial(ring_documents, self._layout), *masks)])
            parts = None if inputs.parts is None else np.stack([*map(partial(ring_parts, self._layout), *masks)])
            return inputs._replace(documents=documents, parts=parts)

        return self._on_mesh([*map(of_rank, self._ranks)])

    def _on_mesh(self, by_rank: list[Any]) -> Any:
        """From a pytree of arrays for each of this process's ranks."""
        return jax.tree.map(lambda *mine: self._by_rank(np.stack(mine)), *by_rank)

    def _by_rank(self, local: np.ndarray) -> Array:
        return jax.make_array_from_process_local_data(NamedSharding(self._mesh, BY_RANK), local)

    def _arrays(self, kind: Kind) -> Arrays:
        return dict(zip(KINDS, (self._state.weights, self._state.adam.mu, self._state.adam.nu), strict=True))[kind]

    def read(self, kind: Kind, parameter: Parameter) -> np.ndarray:
        flat = np.array(
            self._replicate(self._arrays(kind)[stack_name(parameter)], self.programs.sharding.row_of(parameter))
        )
        split = self._layout.split
        return joined(parameter, split, flat.reshape(split.of(parameter).slices, -1))

    def start_save(self, folder: Path, kinds: Sequence[Kind]) -> Callable[[], None]:
        arrays = {f"{kind}.{name}": x for kind in kinds for name, x in self._arrays(kind).items()}
        if self.programs.sharding.offloads:  # Orbax copies only from a device, and the next step writes over these
            arrays = jax.device_put(arrays, {name: x.sharding for name, x in arrays.items()}, may_alias=False)
        of_stage = {device.process_index for device in self._mesh.devices.flat}
        return start_save(
            folder, arrays, self._config.watchdog, of_stage if len(of_stage) < len(self._processes) else None
        )

    def start_trace(self, folder: Path) -> Callable[[], list[Span]]:
        return start_trace(folder, self._program_text)

    def _program_text(self) -> str:
        """JAX keeps the compiled step, so this and a call of the step compile it once between them."""
        lowered = self.programs.step.lower(*self._arguments(0))
        return lowered.compile().as_text() or ""

    def probe(self) -> float:
        square = jax.numpy.ones((PROBE_SIZE[self.platform.device],) * 2, np.float32)
        return fastest_of_two(lambda: (square @ square).block_until_ready())

    def memory(self) -> Memory:
        if self.platform.device == "cpu":
            return host_memory()
        statistics = [self._mesh.devices.flat[rank].memory_stats() or {} for rank in self._ranks]
        live = max(entry.get("peak_bytes_in_use", 0) for entry in statistics)
        held = max(entry.get("peak_pool_bytes", live) for entry in statistics)
        return Memory(live / 2**20, held / 2**20)

    def close(self) -> None:
        jax.distributed.shutdown()

"""The JAX backend under `parallel.pp`: a backend for each stage, and the host to take them through the schedule.

One process drives all stages, or else each has one rank of one stage. The host waits for a step's gradients, adds up
the stages' norms, and then orders the update. A process with one rank also waits for each pass and each trade, which
block its device anyway. So the watchdog can tell a stage that is stuck from those that wait for it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from common.backend.decoding import Decoding
from common.checkpoints.manifest import stage_folder
from common.cluster.progress import LINK
from common.mesh.pipeline import Backward, Forward, Op, Stage, Trade, in_one_order, schedule, stages_of
from common.model.parameters import Kind, Parameter, StateReader
from common.model.precision import Precision
from common.model.table import trained
from common.profiling.summary import Span
from common.step.backend import Feed, Memory, Outcome, Scores, Setup, StepResult
from common.step.batch import Batch
from common.step.inputs import Inputs
from jax_impl import fp8
from jax_impl.backend import JaxBackend, for_likelihoods
from jax_impl.linear import Arrays
from jax_impl.optimizer import Orders, State, clip_factor
from jax_impl.parallel.relay import moved, swapped
from jax_impl.passes import Streams
from jax_impl.stage_step import Given, StagePrograms
from jax_impl.tracing import start_trace


def start_stages(setup: Setup, everyone: Mesh, device: str) -> "Pipeline":
    meshes = [Mesh(devices, everyone.axis_names) for devices in np.split(everyone.devices, setup.layout.pp)]
    backends: dict[int, JaxBackend] = {}
    for index, mesh in enumerate(meshes):
        if mesh.local_devices:
            backends[index] = JaxBackend(setup, mesh, device, index, backends.get(index - 1))
    return Pipeline(setup, meshes, backends)


class _Passes:
    """One stage's step while it is under way. Messages wait in the order in which they came."""

    def __init__(
        self, stage: Stage, programs: StagePrograms, state: State, micro_batches: Inputs, rope: Array, of_teacher: Any
    ) -> None:
        self._programs, self._stage = programs, stage
        masters = state.weights | state.frozen
        gathered = programs.gather({name: masters.pop(name) for name in programs.once})
        self._given = Given(gathered, masters, micro_batches, rope, of_teacher)
        self._sums = programs.zeros(self._given)
        self._kept: dict[int, Any] = {}
        self.count = micro_batches.tokens.shape[1]
        self.terms: list[Any] = []
        self.outbox: dict[int, Streams] = {}
        self.inbox: defaultdict[int, deque[Streams]] = defaultdict(deque)

    def run(self, op: Forward | Backward) -> Any:
        """Returns results by which to wait for it."""
        stage, number = self._stage, np.int32(op.micro_batch)
        before, after = stage.index - 1, stage.index + 1
        if isinstance(op, Forward):
            arrived = None if stage.is_first else self.inbox[before].popleft()
            self.outbox[after], self._kept[op.micro_batch] = self._programs.forward(self._given, number, arrived)
            return self._kept[op.micro_batch]
        dx = None if stage.is_last else self.inbox[after].popleft().own
        kept = self._kept.pop(op.micro_batch)
        self._sums, dx, terms = self._programs.backward(self._given, number, self._sums, kept, dx)
        self.outbox[before] = Streams(dx)
        self.terms.append(terms)
        return dx, self._sums

    def gradients(self) -> Arrays:
        sums = self._sums
        del self._sums, self._given
        return self._programs.reduce(sums)


class Pipeline:
    def __init__(self, setup: Setup, meshes: Sequence[Mesh], backends: dict[int, JaxBackend]) -> None:
        """`backends` has those of this process, by stage."""
        self._setup, self._meshes, self._backends = setup, meshes, backends
        self._stages = stages_of(setup.config)
        self._trained = trained(setup.config.model)
        self._programs = {index: StagePrograms(backend.programs) for index, backend in backends.items()}
        self._any = next(iter(backends.values()))
        self._has_all_stages = setup.peers.world == 1
        self._micro_batch = setup.config.train.micro_batch_size, setup.layout.local_length  # a rank's rows and tokens
        self._wide = np.dtype(Precision.of(setup.config.precision, self._any.platform.device).wide)
        self._fp8_unchecked = bool(setup.config.precision.fp8_layers)
        self.platform = self._any.platform
        self.teacher = None
        if of_teacher := setup.of_teacher():
            teachers = {index: backend.teacher for index, backend in backends.items() if backend.teacher}
            self.teacher = Pipeline(of_teacher, meshes, teachers)
        elif not self._has_all_stages:
            self._connect()

    def load(self, read: StateReader, adam_steps: int) -> None:
        for backend in self._backends.values():
            backend.load(read, adam_steps)

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        return self._step(batch, lr, measured=False)

    def measured_step(self, batch: Batch, lr: float) -> StepResult:
        return self._step(batch, lr, measured=True)

    def _step(self, batch: Batch, lr: float, measured: bool) -> StepResult:
        self._setup.progress.enter("step")
        gradients, sums = self._gradients(batch)
        if self._fp8_unchecked:
            fp8.require_kernels("".join(programs.text() for programs in self._programs.values()))
            self._fp8_unchecked = False
        terms, squares = zip(*self._of_all_stages("the stages' sums", sums), strict=True)
        losses: dict[str, float] = defaultdict(float)
        for of_stage, _ in terms:
            losses |= {name: losses[name] + value for name, value in of_stage.items()}
        counts = [row for _, of_stage in terms for row in of_stage or ()]
        all_squares = self._by_parameter([[row] for row in squares])

        clip, finite = clip_factor(self._setup.config.optim, losses, all_squares, np)
        orders = Orders(self._wide.type(lr), self._wide.type(clip), finite)
        with self._watched("the update"):
            changes = {}
            for index, backend in self._backends.items():
                changes[index] = backend.update(self._programs[index].update, gradients.pop(index), orders)
            changes = jax.device_get(changes)
        if measured:
            more = self._by_parameter(self._of_all_stages("the layers' norms", changes))
            all_squares = np.concatenate([all_squares, more])
        outcome = Outcome(losses, finite, all_squares, np.array(counts) if counts else None)
        return self._any.splitter.result(batch, outcome.result(self._trained, {}))

    def _gradients(self, batch: Batch) -> tuple[dict[int, Arrays], dict[int, Any]]:
        """By stage: each rank's share of the gradients; and on the host, what `StagePrograms.measure` gives."""
        given = {index: backend.for_step(batch) for index, backend in self._backends.items()}
        with self._watched("the gathering of the weights"):
            passes = {index: _Passes(self._stages[index], self._programs[index], *given[index]) for index in given}
        for index, op in self._order(next(iter(passes.values())).count):
            if not isinstance(op, Trade):
                self._run(f"the {type(op).__name__.lower()} pass", passes[index].run, op)
            elif self._has_all_stages:
                passes[op.peer].inbox[index].append(moved(passes[index].outbox.pop(op.peer), self._meshes[op.peer]))
            else:
                self._trade(passes[index], index, op)
        gradients = {index: self._run("the gradients' sum", one.gradients) for index, one in passes.items()}
        gradients = self._with_tied_sums(gradients)
        with self._watched("the gradient norm"):
            sums = {index: self._programs[index].measure(gradients[index], one.terms) for index, one in passes.items()}
            return gradients, jax.device_get(sums)

    def _order(self, micro_batches: int) -> list[tuple[int, Op]]:
        if self._has_all_stages:
            return list(in_one_order(len(self._stages), micro_batches))
        (index,) = self._backends
        return [(index, op) for op in schedule(len(self._stages), micro_batches, ahead=False)[index]]

    def _trade(self, passes: _Passes, index: int, trade: Trade) -> None:
        """Both ways have one shape, so zeros stand in for what either side lacks."""
        backend = self._backends[index]
        own, taught = (None, None) if trade.sends is None else passes.outbox.pop(trade.peer)
        if own is None:
            own = backend.zero_stream(*self._micro_batch)
        if taught is None and backend.teacher:
            taught = backend.teacher.zero_stream(*self._micro_batch)
        arrived = self._swapped(Streams(own, taught), index, trade.peer)
        if trade.receives is not None:
            passes.inbox[trade.peer].append(arrived)

    def _with_tied_sums(self, gradients: dict[int, Arrays]) -> dict[int, Arrays]:
        names = [entry.name for entry in self._trained if self._stages[0].shares(entry)]
        if not names:
            return gradients
        last = len(self._stages) - 1
        ends = {index: {name: gradients[index][name] for name in names} for index in (0, last) if index in gradients}
        for index, mine in ends.items():
            other = last - index
            if self._has_all_stages:
                theirs = moved(ends[other], self._meshes[index])
            else:
                theirs = self._swapped(mine, index, other)
            gradients[index] |= jax.tree.map(jnp.add, mine, theirs)
        return gradients

    def _by_parameter(self, by_stage: Sequence[Any]) -> np.ndarray:
        """From [rows, the parameters that a stage trains], to [rows, all of them]. A tied one counts once."""
        columns: dict[str, np.ndarray] = {}
        for stage, rows in zip(self._stages, by_stage, strict=True):
            held = [entry.name for entry in self._trained if stage.holds(entry)]
            columns |= dict(zip(held, np.array(rows).T, strict=True))
        return np.array([columns[entry.name] for entry in self._trained]).T

    def finite_outputs(self, batch: Batch) -> np.ndarray:
        found = {}

        def check(index: int, x: Array | None) -> Array:
            x, found[index] = self._backends[index].checking(batch, x)
            return x

        self._through("the search for a fault", check, *self._micro_batch)
        first, *others = self._of_all_stages("the layers' faults", jax.device_get(found))
        return np.concatenate([first, *(finite[1:] for finite in others)])

    def score(self, batch: Batch) -> Scores:
        shape = batch.tokens[:, 1:].shape
        scores = Scores(np.zeros(shape, self._wide), np.zeros(shape, np.int32))
        by_rank = self._through("the scoring", lambda i, x: self._backends[i].scoring(batch, x), *self._micro_batch)
        if by_rank is not None:
            scores = self._any.splitter.scores(batch, *jax.device_get(by_rank))
        return Scores(*self._from_stage(-1, (scores.loss, scores.predicted.astype(np.int32))))

    def scorer(self, rows: int, length: int) -> Callable[[Batch], Scores]:
        setup = for_likelihoods(self._setup, rows, length)
        backends = {index: backend.with_setup(setup) for index, backend in self._backends.items()}
        return Pipeline(setup, self._meshes, backends).score

    def prefill(self, prompts: Sequence[Sequence[int]], length: int, most: int) -> Feed:
        config, layout = self._setup.config, self._setup.layout
        decoding = Decoding(config, layout, self._wide.name, prompts, length, most)
        rows, feeds = len(prompts) // layout.dp, {}

        def read_prompts(index: int, x: Array | None) -> Array | None:
            x, feeds[index] = self._backends[index].prefilling(decoding, x)
            return x

        def feed(tokens: np.ndarray) -> np.ndarray:
            logits = np.zeros((len(prompts), config.model.vocab_size), self._wide)
            by_rank = self._through("the decoding", lambda index, x: feeds[index](tokens, x), rows, layout.tp)
            return self._from_stage(-1, logits if by_rank is None else decoding.logits(jax.device_get(by_rank)))

        self._through("the pass over the prompts", read_prompts, rows, decoding.layout.local_length)
        return feed

    def _through(self, name: str, run: Callable[[int, Any], Any], rows: int, tokens: int) -> Any:
        """One pass forward. Returns what `run` gives on the last stage, or None if another process has that."""
        last, x = len(self._stages) - 1, None
        for index, backend in self._backends.items():
            if index and self._has_all_stages:
                x = moved(x, self._meshes[index])
            elif index:
                x = self._swapped(backend.zero_stream(rows, tokens), index, index - 1)
            with self._watched(name):
                x = jax.block_until_ready(run(index, x))
            if index < last and not self._has_all_stages:
                self._swapped(x, index, index + 1)
        return x if last in self._backends else None

    def _swapped(self, arrays: Any, index: int, other: int) -> Any:
        stages, size = sorted((index, other)), self._setup.layout.stage_size
        pair = [stage * size + self._setup.peers.rank % size for stage in stages]
        with self._setup.progress.exchange(f"the trade between stages {stages[0]} and {stages[1]}", pair, LINK):
            return jax.block_until_ready(swapped(arrays, [self._meshes[stage] for stage in stages]))

    def _connect(self) -> None:
        """gloo connects on first use and waits only 30 s, which a stage that compiles for longer would miss."""
        ((index, backend),) = self._backends.items()
        last = len(self._stages) - 1
        self._setup.peers.gather("the stages' links", None)
        for pair in dict.fromkeys((*pairwise(range(last + 1)), (0, last))):
            if index in pair:
                self._swapped(backend.zero_stream(1, self._setup.layout.tp), *pair)

    def _from_stage(self, index: int, values: Any) -> Any:
        """On every process. Those of the other stages give zeros of the same shapes."""
        if self._has_all_stages:
            return values
        is_source = self._meshes[index].devices.flat[0] in jax.local_devices()
        with self._setup.progress.exchange("the broadcast of a stage's results", range(self._setup.peers.world), "all"):
            return multihost_utils.broadcast_one_to_all(values, is_source)

    def _of_all_stages(self, topic: str, mine: dict[int, Any]) -> list[Any]:
        """From small arrays on the host, by stage, to lists on every process."""
        peers, listed = self._setup.peers, [jax.tree.map(lambda x: x.tolist(), mine[index]) for index in sorted(mine)]
        speaks = peers.rank % self._setup.layout.stage_size == 0
        return [one for of_rank in peers.gather(topic, listed if speaks else []) for one in of_rank]

    def _run(self, name: str, program: Callable[..., Any], *arguments: Any) -> Any:
        """One process for all stages must not wait, or they would not run side by side."""
        with self._watched(name):
            results = program(*arguments)
            return results if self._has_all_stages else jax.block_until_ready(results)

    def _watched(self, name: str) -> AbstractContextManager[Any]:
        """For programs within this process's stage."""
        of_stage = [0] if self._has_all_stages else self._setup.layout.stage_groups()[min(self._backends)]
        return self._setup.progress.exchange(name, of_stage, "device")

    def read(self, kind: Kind, parameter: Parameter) -> np.ndarray:
        index = next(stage.index for stage in self._stages if stage.holds(parameter))
        backend = self._backends.get(index)
        values = backend.read(kind, parameter) if backend else np.zeros(parameter.shape, self._wide)
        return self._from_stage(index, values)

    def start_save(self, folder: Path, kinds: Sequence[Kind]) -> Callable[[], None]:
        learning = [index for index, backend in self._backends.items() if backend.programs.trained]
        writers = [self._backends[index].start_save(stage_folder(folder, index), kinds) for index in learning]

        def write() -> None:
            for writer in writers:
                writer()

        return write

    def start_trace(self, folder: Path) -> Callable[[], list[Span]]:
        return start_trace(folder, self._programs[min(self._programs)].text)  # of the device that the summary is of

    def probe(self) -> float:
        return self._any.probe()

    def memory(self) -> Memory:
        return Memory(*map(max, zip(*(backend.memory() for backend in self._backends.values()), strict=True)))

    def close(self) -> None:
        self._any.close()

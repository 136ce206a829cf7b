"""What the loop needs from a framework. The loop never sees a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.models import teacher_of
from common.config.schema import Config
from common.mesh.layout import Layout
from common.model.experts import fullest_load
from common.model.parameters import Kind, Parameter, StateReader
from common.profiling.summary import Span
from common.step.batch import Batch
from common.step.objective import Objective

BACKENDS = ("torch", "jax")
PHASES = ("data", "forward", "loss", "backward", "reduce", "clip", "optimizer")
CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class Setup:
    """What a backend is built from."""

    config: Config
    objective: Objective
    layout: Layout
    peers: Peers
    progress: Progress
    warn: Callable[[str], None]
    earlier_kernel: str | None = None  # what speed.attention=auto chose before a resume

    def of_teacher(self) -> "Setup | None":
        config = teacher_of(self.config)
        return replace(self, config=config, objective=Objective()) if config else None


@dataclass(frozen=True)
class Platform:
    backend: str
    device: str  # cpu or cuda
    device_name: str
    kernel: str
    versions: dict[str, str]


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]  # `loss` first, and then the objective's other columns
    grad_norm: float
    updated: bool  # False: the loss or a gradient was not finite, and no state changed
    phases_ms: dict[str, float] = field(default_factory=dict)  # only those that the backend can really measure
    # By the name of each parameter that trains. The gradient's norm is before clipping, and comes with every step.
    grad_norms: dict[str, float] = field(default_factory=dict)
    weight_norms: dict[str, float] = field(default_factory=dict)  # before the update
    update_norms: dict[str, float] = field(default_factory=dict)
    expert_load: float | None = None  # the tokens of the fullest expert, over the mean


class Outcome(NamedTuple):
    """What a step leaves on the device, in either framework's arrays."""

    losses: dict[str, Any]
    finite: Any
    # [1 or 3, parameters that train]: the squared norms of the gradients, and in a measured step those of the weights
    # and of their changes.
    squares: Any
    expert_counts: Any  # [layers, experts], or None

    def result(self, table: Sequence[Parameter], phases_ms: dict[str, float]) -> StepResult:
        """Once it has been copied to the host."""
        names = [entry.name for entry in table]
        losses = {
            name: float(self.losses[name]) for name in sorted(self.losses, key=lambda name: (name != "loss", name))
        }
        squares = np.asarray(self.squares, np.float64)
        by_name = [dict(zip(names, row, strict=True)) for row in np.sqrt(squares).tolist()]
        load = None if self.expert_counts is None else fullest_load(self.expert_counts)
        norm = float(np.sqrt(squares[0].sum()))
        return StepResult(losses, norm, bool(self.finite), phases_ms, *by_name, expert_load=load)  # type: ignore[arg-type, misc]


class Scores(NamedTuple):
    """By token, [rows, seq_len]."""

    loss: np.ndarray
    predicted: np.ndarray  # the likeliest next token, where the target counts


# Given each row's next token, it returns the logits that follow, [rows, vocabulary]. Rows are as for `score`.
Feed = Callable[[np.ndarray], np.ndarray]


class Memory(NamedTuple):
    peak_mb: float
    reserved_mb: float


class Backend(Protocol):
    """Every process calls these together, with the whole batch; each takes its own share."""

    platform: Platform

    @property
    def teacher(self) -> "Backend | None":
        """The frozen model that a training step also runs. Load it before the first."""

    def load(self, read: StateReader, adam_steps: int) -> None:
        """Replace the weights and the optimizer's state."""

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        """Accumulate over the micro-batches, reduce, clip and update. Returns once the device has finished."""

    def measured_step(self, batch: Batch, lr: float) -> StepResult:
        """The same step, with the norms of the weights and of their changes too."""

    def finite_outputs(self, batch: Batch) -> np.ndarray:
        """Whether the output of the embedding, and of each block, is finite on all ranks. Rows are as for `score`."""

    def score(self, batch: Batch) -> Scores:
        """One micro-batch for each data-parallel rank: dp x micro_batch_size rows."""

    def scorer(self, rows: int, length: int) -> Callable[[Batch], Scores]:
        """As `score`, for batches of another shape and without documents. It holds until the weights change.

        Its losses are those of `Likelihood`. `rows` is a multiple of dp.
        """

    def prefill(self, prompts: Sequence[Sequence[int]], length: int, most: int) -> Feed:
        """Reads prompts of up to `length` tokens, which need not be `data.seq_len`, into a cache of keys and values.

        The result can be called `most` times, and first with each prompt's last token.
        """

    def read(self, kind: Kind, parameter: Parameter) -> np.ndarray:
        """One whole master weight or moment, gathered from the ranks."""

    def start_save(self, folder: Path, kinds: Sequence[Kind]) -> Callable[[], None]:
        """Copy this state to host memory. The returned call, made from another thread, ends with it on disk."""

    def start_trace(self, folder: Path) -> Callable[[], list[Span]]:
        """Start this process's profiler. The returned call stops it, and writes a trace and a memory snapshot."""

    def probe(self) -> float:
        """Seconds that this process's device takes for a small fixed matmul, with no other rank involved."""

    def memory(self) -> Memory: ...

    def close(self) -> None: ...


class Gpu(NamedTuple):
    name: str
    memory_bytes: float  # 0 if the framework does not say


@dataclass(frozen=True)
class Engine:
    """A backend before its framework is imported, which `--help` and most refusals never need."""

    name: str
    process_per_rank: bool  # on a plain start; otherwise one process drives every local device
    count_gpus: Callable[[], int]
    start: Callable[[Setup], Backend]
    compiler_files: tuple[str, ...]  # a stack that passes through one of these is compiling, which is no hang
    flight_record: Callable[[], Any] = lambda: None  # the transport's own log of its last operations
    gpu_bytes: Callable[[], int] = lambda: 0  # the memory of the GPU in use
    find_gpus: Callable[[], list[Gpu]] = list  # the visible ones; this process initialises none of them

"""One rank's first two steps on PyTorch's CUDA build, over the mock runtime. The first compiles; the second counts."""

import multiprocessing
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import torch._dynamo
import torch._inductor.config
import torch.distributed as dist
import torch.distributed.fsdp  # once, and not in each rank's process

from common.cluster.job import Job
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.schema import Config
from common.errors import InputError
from common.kernels.choice import LAST_RESORT, Unavailable
from common.mesh.layout import EP_AXES, Layout
from common.model.experts import expert_layers
from common.step.backend import Setup
from common.step.choices import objective_of
from common.step.preference import REWARDS
from common.training.workload import dealt_by_cost
from common.wording import count_of
from experiments.counting.mock_cuda import runtime
from experiments.counting.torch_tally import CountedKernel, TorchTally, tallied
from experiments.counting.workload import Workload
from torch_impl import backend as torch_backend
from torch_impl import experts, grouped
from torch_impl.attention.kernels.choice import KERNELS, make_kernel
from torch_impl.attention.kernels.interface import Kernel
from torch_impl.parallel import mesh
from torch_impl.step import LOSS_TERMS, MUON_SHARDS

T = TypeVar("T")
_SOURCE = Path(torch_backend.__file__).parent


@dataclass(frozen=True)
class Step:
    kernel: str
    peak_bytes: int
    state_bytes: int  # what stays between steps
    host_bytes: int  # offloaded
    reserved_gb: float
    launches: int
    host_waits: int
    waits_by_line: Counter[str]  # those that PyTorch reports, under our innermost line
    compilations: int
    tally: TorchTally
    nccl_log: str  # from the start of the process
    terms: list[str]  # of the loss, as it told the other stages

    def counts(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("tally", "nccl_log", "terms")}
        return own | {"peak_gb": self.peak_bytes / 1e9} | vars(self.tally)

    def describe(self, planned_gb: float) -> str:
        tally = self.tally
        waits = ", ".join(f"{count:,} in {line}" for line, count in self.waits_by_line.items())
        memory = f"{self.peak_bytes / 1e9:.1f} GB, planned {planned_gb:.1f}; {self.reserved_gb:.1f} reserved"
        rows = [
            ("attention", f"{tally.attention_flops / 1e12:,.1f} TFLOP in {self.kernel}"),
            ("matmuls", f"{tally.matmul_flops / 1e12:,.1f} TFLOP in {count_of(tally.matmuls, 'call', ',')}"),
            ("other launches", f"{self.launches:,}"),
            ("the host's waits", f"{self.host_waits:,}: {waits}"),
            ("graphs compiled", f"{self.compilations}, of {tally.graphs} in both steps"),
            *(
                (name, f"{tally.exposed_by_exchange[name] / 1e9:,.2f} of {size / 1e9:,.2f} GB exposed")
                for name, size in tally.bytes_by_exchange.items()
                if size >= 5e6
            ),
            ("peak memory", memory),
            ("pinned host memory", f"{self.host_bytes / 1e9:.1f} GB"),
        ]
        return "\n".join(f"{label:<40}{text}" for label, text in rows)


def count(config: Config, ranks: list[int], workload: Workload) -> list[Step]:
    config = replace(config, run=replace(config.run, device="cuda"), speed=replace(config.speed, compile_cache=None))
    # Only the last stage knows all terms of the loss, so it goes first. Without it, these are what a result needs.
    terms = ["loss", *(REWARDS if config.data.pairs else ()), *(["balance_loss"] if expert_layers(config) else [])]
    answers: dict[str, list[Any]] = {LOSS_TERMS: [terms]}
    if config.optim.kind == "muon":
        everyone = range(Layout.of(config).world)
        answers[MUON_SHARDS] = [_in_new_process(_muon_shards, config, rank) for rank in everyone]
    steps = {}
    for rank in sorted(ranks, reverse=True):
        steps[rank] = _in_new_process(_second_step, config, rank, answers, workload)
        answers[LOSS_TERMS].append(steps[rank].terms)
    return [steps[rank] for rank in ranks]


def _in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    """A rank needs an allocator and NCCL's communicators of its own. A fork spares it the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def _second_step(config: Config, rank: int, answers: dict[str, list[Any]], workload: Workload) -> Step:
    layout = Layout.of(config)
    tally, peers = TorchTally(), _AbsentPeers(rank, layout.world, answers)
    backend = _start(config, peers, tally)

    def train(step: int) -> None:
        batch = workload.batch(config, step)
        with np.errstate(all="ignore"):  # no kernel has run, so the results are whatever lay in memory
            backend.train_step(dealt_by_cost(batch, layout, config.train.micro_batch_size), lr=1e-3)

    with _made_up_routing(config, rank, workload.expert_load):
        train(0)
        state_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        before = _counters()
        with tallied(tally), _lines_that_wait() as lines:
            train(1)
    counts = _counters() - before
    tally.matmuls += counts["matmuls"]
    tally.matmul_flops += counts["matmul_flops"]
    tally.graphs = _counters()["graphs"]
    return Step(
        kernel=backend.platform.kernel,
        peak_bytes=torch.cuda.max_memory_allocated(),
        state_bytes=state_bytes,
        host_bytes=runtime.counter("pinned_bytes"),
        reserved_gb=torch.cuda.max_memory_reserved() / 1e9,
        launches=counts["launches"],
        host_waits=counts["host_waits"],
        waits_by_line=lines,
        compilations=counts["graphs"],
        tally=tally,
        nccl_log=runtime.nccl_log(),
        terms=peers.terms,
    )


def _counters() -> Counter[str]:
    counts = Counter({name: runtime.counter(name) for name in ("launches", "host_waits", "matmuls", "matmul_flops")})
    counts["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return counts


def _start(config: Config, peers: Peers, tally: TorchTally) -> torch_backend.TorchBackend:
    torch._inductor.config.triton.autotune_pointwise = False  # every candidate would take the same time
    with (
        patch.object(mesh, "_start_process_group", _start_process_group_alone),
        patch.object(torch_backend, "pick_kernel", partial(_unchecked_kernel, tally)),
    ):
        return torch_backend.start(Setup(config, objective_of(config), Layout.of(config), peers, Progress(), print))


class _AbsentPeers(Peers):
    """The other ranks say what this one says, unless there are `answers` on the topic."""

    def __init__(self, rank: int, world: int, answers: dict[str, list[Any]]) -> None:
        super().__init__(Job(rank=rank, world=world))
        self._answers = answers
        self.terms: list[str] = []

    def gather(self, topic: str, value: Any, note_late: Any = None) -> list[Any]:
        if topic == LOSS_TERMS:
            self.terms = value
            return [value, *self._answers[topic]]
        return self._answers.get(topic, [value] * self.world)


def _muon_shards(config: Config, rank: int) -> Any:
    """What this rank tells the others that it holds."""
    with patch("torch_impl.step.WholeMatrices") as planned:
        _start(config, _AbsentPeers(rank, Layout.of(config).world, {}), TorchTally())
    _, held, *_ = planned.call_args.args
    return held[rank]


def _start_process_group_alone(setup: Setup, device: torch.device) -> None:
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=5))
    for key in ("default_pg/0//cuda//0", "0//cuda//0"):
        store.set(key, bytes(128))  # type: ignore[arg-type]  # NCCL's id, which rank 0 would publish
    dist.init_process_group("nccl", store=store, rank=setup.peers.rank, world_size=setup.peers.world, device_id=device)


def _unchecked_kernel(tally: TorchTally, setup: Setup, device: torch.device, dtype: str) -> tuple[str, Kernel]:
    """The check at the start compares values, and `auto` times; here `auto` is the first of torch's own that serves."""
    asked = setup.config.speed.attention
    if asked not in ("auto", *KERNELS):
        raise InputError(f"speed.attention={asked} is not a kernel of this backend; use auto, {', '.join(KERNELS)}")
    for name in ("cudnn", "aten_flash", LAST_RESORT) if asked == "auto" else [asked]:
        try:
            kernel = make_kernel(name, device, getattr(torch, dtype), setup.config.data.document_mask)
            return name, CountedKernel(kernel, tally)
        except Unavailable as reason:
            problem = f"speed.attention={name} {reason}; use speed.attention=auto"
    raise InputError(problem)


@contextmanager
def _made_up_routing(config: Config, rank: int, load: float) -> Iterator[None]:
    """The first rank of `parallel.ep` gets `load` times the mean number of rows, and each of the others fewer."""
    layout = Layout.of(config)
    shares = np.linspace(load, 2 - load, layout.ep).cumsum() / layout.ep
    place = next(ranks.index(rank) for ranks in layout.groups_over(EP_AXES) if rank in ranks)
    exchange, read, read_ends = experts.on_their_ranks, experts.rows_by_rank, grouped.group_ends

    def on_their_ranks(weights: Any, pieces: list[Any]) -> list[torch.Tensor]:
        leaving = [np.diff((shares * len(one.rows_MD)).round(), prepend=0).astype(int).tolist() for one in pieces]

        def rows_by_rank(counts_2RPE: torch.Tensor) -> tuple[list[list[int]], list[list[int]]]:
            read(counts_2RPE)  # the host waits as it would
            return leaving, [[of_piece[place]] * layout.ep for of_piece in leaving]

        with patch.object(experts, "rows_by_rank", rows_by_rank):
            return exchange(weights, pieces)

    def group_ends(ends_E: torch.Tensor, rows: int) -> list[int]:
        read_ends(ends_E, rows)
        return [rows * (expert + 1) // len(ends_E) for expert in range(len(ends_E) - 1)]

    with patch.object(experts, "on_their_ranks", on_their_ranks), patch.object(grouped, "group_ends", group_ends):
        yield


@contextmanager
def _lines_that_wait() -> Iterator[Counter[str]]:
    lines: Counter[str] = Counter()
    show = warnings.showwarning

    def note(message: Warning | str, *where: Any) -> None:
        if "called a synchronizing CUDA operation" not in str(message):
            return show(message, *where)
        frames = [frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(_SOURCE)]
        lines[f"{Path(frames[-1].filename).relative_to(_SOURCE.parent)}:{frames[-1].name}"] += 1

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        yield lines
        torch.cuda.set_sync_debug_mode("default")

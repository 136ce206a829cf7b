"""The PyTorch backend: one process for each rank."""

import gc
import os
import socket
import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from common.backend.decoding import Decoding, resized
from common.backend.devices import PROBE_SIZE, compile_cache, fastest_of_two, keep_freed_memory
from common.mesh.layout import Layout
from common.model.layers import layer_kinds
from common.model.parameters import Kind, Parameter, StateReader
from common.model.precision import Precision
from common.model.rope import rope_tables
from common.model.slices import joined, slice_of, slicing
from common.profiling.summary import Span
from common.step.backend import Feed, Memory, Outcome, Platform, Scores, Setup, StepResult
from common.step.batch import Batch
from common.step.choices import compiles
from common.step.inputs import Inputs, Splitter
from torch_impl.attention.kernels.choice import pick_kernel
from torch_impl.checkpoint import Saver
from torch_impl.decode import Decoder, eagerly
from torch_impl.devices import name_of, peak_memory, to_device, use_expandable_segments
from torch_impl.parallel.mesh import Mesh, join
from torch_impl.step import Programs, Teacher
from torch_impl.tracing import start_trace


def start(setup: Setup) -> "TorchBackend":
    speed = setup.config.speed
    if speed.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    mesh = join(setup)
    if mesh.device.type == "cpu":
        keep_freed_memory()
    elif not setup.config.parallel.symmetric_memory:  # whose pools cannot grow
        use_expandable_segments()
    torch.set_float32_matmul_precision("highest")  # fp32 means fp32, not TF32
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # which Inductor would recommend
    compiled = compiles(setup.config, mesh.device.type)
    if compiled:
        # Each kind of block is a program of its own.
        kinds = [set(layer_kinds(one.config.model)) for one in (setup, setup.of_teacher()) if one]
        torch._dynamo.config.recompile_limit *= sum(map(len, kinds))
        setup.peers.agree("the compile cache", lambda: _use_cache(speed.compile_cache))
    # To save a little memory, Inductor would put the wait for each piece of tp's exchanges right after its post.
    options: Any = {"reorder_for_peak_memory": False} if setup.layout.tp > 1 else None
    compiler = partial(torch.compile, fullgraph=True, dynamic=False, options=options) if compiled else lambda f: f
    return TorchBackend(setup, mesh, compiler)


def _use_cache(setting: str | None) -> None:
    """Each host has its own folder: on a shared file system, their writes would race."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets this variable to its default.
    user_chose_cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "") not in ("", default_cache_dir())
    if user_chose_cache and not setting:
        return
    if folder := compile_cache(setting, "torch"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / socket.gethostname())
    else:
        torch.compiler.config.force_disable_caches = True


def _to_host(outcome: Outcome) -> Outcome:
    """In one copy, which is the step's one wait."""
    leaves, structure = tree_flatten(outcome)
    tensors = [x for x in leaves if x is not None]
    parts = iter(torch.cat([x.flatten() for x in tensors]).cpu().split([x.numel() for x in tensors]))
    return tree_unflatten([x if x is None else next(parts).view(x.shape).numpy() for x in leaves], structure)


class TorchBackend:
    def __init__(self, setup: Setup, mesh: Mesh, compiler: Callable) -> None:
        config, layout = setup.config, setup.layout
        device = mesh.device
        precision = Precision.of(config.precision, device.type)
        kernel_name, kernel = pick_kernel(setup, device, precision.attention)
        of_teacher = setup.of_teacher()
        self.teacher = TorchBackend(of_teacher, mesh, compiler) if of_teacher else None
        self._config = config
        self._layout = layout
        self._mesh = mesh
        self._rank = mesh.world.index
        self._wide = precision.wide
        self.splitter = Splitter(config, layout, setup.objective, precision.wide)
        self.programs: Programs = Programs(
            setup,
            mesh,
            precision,
            kernel,
            compiler,
            Teacher(self.teacher._teach, self.teacher.programs.model) if self.teacher else None,
        )
        self._optimizer = self.programs.optimizer
        self._rope = self._rope_for(layout)
        self._has_garbage = device.type == "cuda"  # compiling leaves some of the first step's tensors in cycles
        self._saver = Saver(mesh, config.watchdog)
        self.platform = Platform("torch", device.type, name_of(device), kernel_name, {"torch": str(torch.__version__)})

    def _rope_for(self, layout: Layout) -> Tensor:
        tables = rope_tables(self._config.rope, self._config.model, layout.reachable_positions(self._rank))
        return torch.tensor(tables.astype(self._wide), device=self._mesh.device)

    def load(self, read: StateReader, adam_steps: int) -> None:
        read = slicing(read)
        self._optimizer.load(read, adam_steps)
        for piece, master in zip(self._optimizer.pieces, self._optimizer.state["weights"], strict=True):
            piece.weights.copy_(master)
        for piece in self.programs.sharding.frozen:
            piece.weights.copy_(torch.tensor(read("weights", piece.parameter, piece.start, piece.stop)))
        self.programs.sharding.gather()

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        return self._step(batch, lr, measured=False)

    def measured_step(self, batch: Batch, lr: float) -> StepResult:
        return self._step(batch, lr, measured=True)

    def _step(self, batch: Batch, lr: float, measured: bool) -> StepResult:
        micro_batches = self._on_device(self.splitter.for_training(batch, self._rank))
        outcome = _to_host(self.programs.step(micro_batches, self._rope, lr, measured))
        self._optimizer.steps += int(outcome.finite)
        if self._has_garbage:
            gc.collect()
            self._has_garbage = False
        return self.splitter.result(batch, outcome.result(self.programs.trained, self.programs.timer.collect()))

    def _teach(self, inputs: Inputs, arrived: Tensor | None) -> Tensor:
        return self.programs.teach(inputs, self._rope, arrived)

    def finite_outputs(self, batch: Batch) -> np.ndarray:
        return self.programs.finite_outputs(self._for_scoring(batch), self._rope).cpu().numpy()

    def score(self, batch: Batch) -> Scores:
        by_rank = self.programs.score(self._for_scoring(batch), self._rope)
        return self.splitter.scores(batch, *(values.cpu().numpy() for values in by_rank))

    def scorer(self, rows: int, length: int) -> Callable[[Batch], Scores]:
        config, layout = resized(self._config, self._layout, rows, length)
        other = copy(self)
        other.splitter = replace(self.splitter, config=config, layout=layout)
        other.programs = self.programs.for_likelihoods(config, layout)
        other._rope = self._rope_for(layout)
        return eagerly(other.score)

    def prefill(self, prompts: Sequence[Sequence[int]], length: int, most: int) -> Feed:
        decoding = Decoding(self._config, self._layout, self._wide, prompts, length, most)
        return Decoder(self.programs, self._mesh, decoding).feed

    def _for_scoring(self, batch: Batch) -> Inputs:
        (inputs,) = self._on_device(self.splitter.for_scoring(batch, self._rank))
        return inputs

    def _on_device(self, inputs: Inputs) -> list[Inputs]:
        """By micro-batch. The documents, their parts and the count stay on the host, which plans from them."""
        as_indices = {name: getattr(inputs, name).astype(np.int64) for name in ("tokens", "targets")}
        on_host = {name: getattr(inputs, name) for name in ("documents", "parts", "counted")}
        leaving = inputs._replace(**as_indices, **dict.fromkeys(on_host))
        moved = tree_map_only(np.ndarray, partial(to_device, device=self._mesh.device), leaving)._replace(**on_host)
        if inputs.spans and (crossings := inputs.spans.crossings):
            moved = moved._replace(spans=moved.spans._replace(on_host=(crossings.entering, crossings.leaving)))
        return [tree_map_only((Tensor, np.ndarray), itemgetter(i), moved) for i in range(len(inputs.tokens))]

    def read(self, kind: Kind, parameter: Parameter) -> np.ndarray:
        split = self._layout.split
        shape = (split.of(parameter).slices, slice_of(parameter, split).size)
        by_slice = torch.zeros(shape, dtype=getattr(torch, self._wide), device=self._mesh.device)
        held = zip(self._optimizer.pieces, self._optimizer.state[kind], self.programs.replicas, strict=True)
        for piece, tensor, replicas in held:
            if piece.parameter.name == parameter.name and replicas.index == 0:
                by_slice[piece.parameter.slice_number, piece.start : piece.stop] = tensor
        self._mesh.world.all_reduce(by_slice, parameter.name)()
        return joined(parameter, split, by_slice.cpu().numpy())

    def start_save(self, folder: Path, kinds: Sequence[Kind]) -> Callable[[], None]:
        state = {kind: self._optimizer.state[kind] for kind in kinds}
        return self._saver.start(folder, self._optimizer.pieces, state, self.programs.replicas)

    def start_trace(self, folder: Path) -> Callable[[], list[Span]]:
        return start_trace(folder, self._mesh.device)

    def probe(self) -> float:
        device = self._mesh.device
        square = torch.ones((PROBE_SIZE[device.type],) * 2, device=device)
        return fastest_of_two(lambda: (square @ square)[0, 0].item())

    def memory(self) -> Memory:
        return peak_memory(self._mesh.device)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

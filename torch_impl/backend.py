"""The PyTorch backend: one process for each rank."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from common.backend.devices import PROBE_SIZE, compile_cache, fastest_of_two, keep_freed_memory
from common.backend.interface import CLIP_EPSILON, Memory, Platform, Scores, Setup, StepResult
from common.context.plan import ring_plan
from common.data.batch import Batch
from common.model.flops import loss_chunk_tokens
from common.model.parameters import Kind, Parameter, StateReader
from common.model.precision import Precision
from common.model.rope import rope_tables
from common.profiling.summary import Span
from torch_impl import fp8
from torch_impl.attention.allgather import AllGather
from torch_impl.attention.buffers import Buffer, TwoInboxes
from torch_impl.attention.kernels.choice import pick_kernel
from torch_impl.attention.kernels.interface import Kernel
from torch_impl.attention.op import Attention
from torch_impl.attention.ring import Ring
from torch_impl.attention.sums import Sums
from torch_impl.checkpoint import Saver
from torch_impl.devices import name_of, peak_memory
from torch_impl.loss import Products, add_terms, head_loss, logit_gradients, score_tokens
from torch_impl.model import Context, Llama
from torch_impl.optimizer import AdamW
from torch_impl.parallel.apply import parallelize
from torch_impl.parallel.mesh import Mesh, join
from torch_impl.timer import PhaseTimer
from torch_impl.tracing import start_trace


def start(setup: Setup) -> "TorchBackend":
    speed = setup.config.speed
    if speed.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    mesh = join(setup)
    if mesh.device.type == "cpu":
        keep_freed_memory()
    torch.set_float32_matmul_precision("highest")  # fp32 means fp32, not TF32
    precision = Precision.of(setup.config.precision, mesh.device.type)
    name, kernel = pick_kernel(setup, mesh.device, precision.attention)
    compiled = mesh.device.type == "cuda" if speed.compile is None else speed.compile
    if compiled:
        setup.peers.agree("the compile cache", lambda: _use_cache(speed.compile_cache))
    compiler = partial(torch.compile, fullgraph=True, dynamic=False) if compiled else lambda function: function
    return TorchBackend(setup, mesh, precision, name, kernel, compiler)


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


class TorchBackend:
    def __init__(
        self, setup: Setup, mesh: Mesh, precision: Precision, kernel_name: str, kernel: Kernel, compiler: Callable
    ) -> None:
        config, device = setup.config, mesh.device
        self._config, self._layout, self._mesh, self._kernel = config, setup.layout, mesh, kernel
        self.model = Llama(config.model, precision, config.speed.mlp_chunk_tokens)
        self._sharding = parallelize(self.model, config, mesh, precision, compiler)
        self._optimizer = AdamW(config.optim, self._sharding.pieces, device)
        self._logit_gradients = compiler(logit_gradients)
        self._head_in_fp8 = None
        if "head" in precision.fp8_groups:
            self._head_in_fp8 = Products(compiler(fp8.forward), compiler(fp8.backward))
        # In fp32, eager operations already work in place.
        fuses = precision.attention != precision.wide and setup.layout.ring_size > 1
        self._sums = Sums(compiler if fuses else None, setup.layout.sums_over_hops)
        self._inboxes, self._outbox = TwoInboxes(mesh.ring), Buffer()
        self._chunk_tokens = loss_chunk_tokens(config, device.type)
        self._wide = getattr(torch, precision.wide)
        tables = rope_tables(config.rope, config.model.head_dim, setup.layout.reachable_positions(mesh.world.index))
        self._cos, self._sin = (torch.from_numpy(table).to(device, self._wide) for table in tables)
        self._timer = PhaseTimer(device, setup.progress)
        self._saver = Saver(mesh, config.watchdog)
        self.platform = Platform("torch", device.type, name_of(device), kernel_name, {"torch": str(torch.__version__)})

    def load(self, read: StateReader, adam_steps: int) -> None:
        self._optimizer.load(read, adam_steps)
        self._sharding.publish()

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        losses, norm, finite = self.launch_step(batch, lr)
        *values, grad_norm, updated = torch.stack([*losses.values(), norm, finite]).tolist()  # the step's one wait
        self._optimizer.steps += int(updated)
        return StepResult(dict(zip(losses, values, strict=True)), grad_norm, bool(updated), self._timer.collect())

    def launch_step(self, batch: Batch, lr: float) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Queues a whole step on the device. Returns the loss terms, the gradient norm, and whether all is finite."""
        optimizer, mesh, clip = self._optimizer, self._mesh, self._config.optim.grad_clip
        losses = self._accumulate(batch)
        with self._timer("reduce"):
            gradients = self._sharding.gradients()
        with self._timer("clip"):
            sums = torch.stack([*losses.values(), optimizer.squared_norm(gradients) / mesh.replica.size])
            mesh.world.all_reduce(sums, "the loss and the gradient norm")()
            norm, finite = sums[-1].sqrt(), sums.isfinite().all()
            if clip:
                optimizer.scale(gradients, (clip / (norm + CLIP_EPSILON)).clamp(max=1))
        with self._timer("optimizer"):
            optimizer.update(gradients, lr, finite)
            self._sharding.publish()
        return dict(zip(losses, sums[:-1], strict=True)), norm, finite

    def _accumulate(self, batch: Batch) -> dict[str, Tensor]:
        inputs, targets, attentions, positions = self._share(batch)
        scale = 1 / self._config.train.global_batch_tokens  # so that every sum over tokens and ranks is the mean
        losses: dict[str, Tensor] = {}
        for index, attention in enumerate(attentions):
            with self._timer("forward"):
                hidden, head = self.model(inputs[index], self._context(attention, positions[index]))
            with self._timer("loss"):
                sums, dhidden, dhead = head_loss(
                    hidden.flatten(0, 1),
                    head,
                    targets[index].flatten(),
                    scale,
                    self._chunk_tokens,
                    self._logit_gradients,
                    self._head_in_fp8,
                )
                losses = add_terms(losses, sums)
            with self._timer("backward"):
                self._sharding.before_backward(first=index == 0, last=index == len(attentions) - 1)
                torch.autograd.backward([hidden, head], [dhidden.view_as(hidden), dhead])
            del hidden, head, dhidden, dhead  # or they would sit through the next forward pass
        return losses

    @torch.no_grad()
    def score(self, batch: Batch) -> Scores:
        (inputs,), (targets,), (attention,), (positions,) = self._share(batch)
        hidden, head = self.model(inputs, self._context(attention, positions))
        mine = score_tokens(hidden.flatten(0, 1), head, targets.flatten(), self._chunk_tokens, self._head_in_fp8)
        by_rank = (self._mesh.world.gather(values.view_as(targets), "scores")() for values in mine)
        return Scores(*(self._layout.join(values.cpu().numpy(), batch.documents) for values in by_rank))

    def _share(self, batch: Batch) -> tuple[Tensor, Tensor, list[Attention], Tensor]:
        """This rank's inputs, targets, attention and positions, for each micro-batch."""
        layout, mesh, size = self._layout, self._mesh, self._config.train.micro_batch_size
        rank = mesh.world.index
        rows, positions = layout.places(rank, len(batch.tokens), size, batch.documents)
        mine = (*layout.share(rank, batch.tokens, size, batch.documents), positions)
        on_host = torch.from_numpy(np.stack(mine, dtype=np.int64))
        if mesh.device.type == "cuda":
            on_host = on_host.pin_memory()
        inputs, targets, where = on_host.to(mesh.device, non_blocking=True)
        attentions = [self._attention(None if batch.documents is None else batch.documents[r]) for r in rows[..., 0]]
        return inputs, targets, attentions, where

    def _attention(self, documents: np.ndarray | None) -> Attention:
        layout, mesh = self._layout, self._mesh
        plan = ring_plan(layout, mesh.ring.index, documents)
        exchange: Ring | AllGather = Ring(self._kernel, self._inboxes, plan, self._sums, self._outbox)
        if self._config.parallel.cp_mode == "allgather" and layout.ring_size > 1:
            exchange = AllGather(self._kernel, mesh.ring, plan, self._sums)
        return Attention(exchange, mesh.all_to_all, layout.kv_repeats(self._config.model.n_kv_heads))

    def _context(self, attention: Attention, positions_BT: Tensor) -> Context:
        if self._layout.moves_with_documents:
            return Context(self._cos[positions_BT], self._sin[positions_BT], attention.route())
        return Context(self._cos, self._sin, attention.route())

    def read(self, kind: Kind, parameter: Parameter) -> np.ndarray:
        whole = torch.zeros(parameter.size, dtype=self._wide, device=self._mesh.device)
        for piece, tensor in zip(self._optimizer.pieces, self._optimizer.state[kind], strict=True):
            if piece.parameter == parameter:
                whole[piece.start : piece.stop] = tensor
        self._mesh.shard.all_reduce(whole, parameter.name)()
        return whole.cpu().numpy().reshape(parameter.shape)

    def start_save(self, folder: Path, kinds: Sequence[Kind]) -> Callable[[], None]:
        return self._saver.start(folder, self._optimizer.pieces, {kind: self._optimizer.state[kind] for kind in kinds})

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

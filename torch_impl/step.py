"""One training step, and the scores of a micro-batch, for a single rank. jax_impl/step.py matches it.

A step has four parts. The host only queues them, and waits once, for the results.

    accumulate   forward, loss and backward for each micro-batch; the gradients add up in fp32
    reduce       the ranks sum their gradients, and each keeps the part that it updates
    clip         one all-reduce gives every rank the loss and the gradients' norm
    update       the optimizer changes this rank's part, unless something was not finite
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from common.backend.interface import CLIP_EPSILON, Setup
from common.model.flops import loss_chunk_tokens
from common.model.precision import Precision
from torch_impl import fp8
from torch_impl.attention.op import Attention
from torch_impl.loss import Products, add_terms, head_loss, logit_gradients, score_tokens
from torch_impl.model import Context, Llama
from torch_impl.optimizer import Optimizer
from torch_impl.parallel.apply import parallelize
from torch_impl.parallel.mesh import Mesh
from torch_impl.timer import PhaseTimer

Rope = tuple[Tensor, Tensor]  # cosines and sines


class Inputs(NamedTuple):
    """This rank's share of one micro-batch."""

    tokens: Tensor
    targets: Tensor
    attention: Attention
    positions: Tensor | None  # None where they are the same in every row
    counted: int  # of its targets

    def context(self, rope: Rope) -> Context:
        cos, sin = rope if self.positions is None else (table[self.positions] for table in rope)
        return Context(cos, sin, self.attention.route())


class Programs:
    def __init__(self, setup: Setup, mesh: Mesh, precision: Precision, compiler: Callable) -> None:
        config = setup.config
        self._mesh = mesh
        self._grad_clip = config.optim.grad_clip
        self.model = Llama(config.model, precision, config.speed.mlp_chunk_tokens)
        self.sharding = parallelize(self.model, config, mesh, precision, compiler)
        self.optimizer = Optimizer(config.optim, self.sharding.pieces, mesh.device)
        self.timer = PhaseTimer(mesh.device, setup.progress)
        self._chunk_tokens = loss_chunk_tokens(config, mesh.device.type)
        self._logit_gradients = compiler(logit_gradients)
        self._head_in_fp8 = None
        if "head" in precision.fp8_groups:
            self._head_in_fp8 = Products(compiler(fp8.forward), compiler(fp8.backward))

    def step(
        self, micro_batches: list[Inputs], rope: Rope, scale: Tensor, lr: float
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Returns the loss terms, the gradient norm, and whether all is finite.

        `scale` is one over the step's counted targets, so that a sum over tokens and ranks is the mean.
        """
        losses = self._accumulate(micro_batches, rope, scale)
        with self.timer("reduce"):
            gradients = self.sharding.gradients()
        with self.timer("clip"):
            # Replicas hold the same gradients, which the norm must count once.
            squares = self.optimizer.squared_norm(gradients) / self._mesh.replica.size
            sums = torch.stack([*losses.values(), squares])
            self._mesh.world.all_reduce(sums, "the loss and the gradient norm")()
            norm = sums[-1].sqrt()
            finite = sums.isfinite().all()
            if self._grad_clip:
                self.optimizer.scale(gradients, (self._grad_clip / (norm + CLIP_EPSILON)).clamp(max=1))
        with self.timer("optimizer"):
            self.optimizer.update(gradients, lr, finite)
            self.sharding.publish()
        return dict(zip(losses, sums[:-1], strict=True)), norm, finite

    def _accumulate(self, micro_batches: list[Inputs], rope: Rope, scale: Tensor) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for index, inputs in enumerate(micro_batches):
            with self.timer("forward"):
                hidden, head = self.model(inputs.tokens, inputs.context(rope))
            with self.timer("loss"):
                sums, dhidden, dhead = head_loss(
                    hidden.flatten(0, 1),
                    head,
                    inputs.targets.flatten(),
                    scale,
                    self._chunk_tokens,
                    self._logit_gradients,
                    self._head_in_fp8,
                    counted=inputs.counted,
                    head_trains=head.requires_grad,
                )
                losses = add_terms(losses, sums)
            with self.timer("backward"):
                self.sharding.before_backward(first=index == 0, last=index == len(micro_batches) - 1)
                pairs = [(x, dx.view_as(x)) for x, dx in ((hidden, dhidden), (head, dhead)) if x.requires_grad]
                torch.autograd.backward([x for x, _ in pairs], [dx for _, dx in pairs])
            del hidden, head, dhidden, dhead, pairs  # or they would sit through the next forward pass
        return losses

    @torch.no_grad()
    def score(self, inputs: Inputs, rope: Rope) -> list[Tensor]:
        """Each token's loss and likeliest successor, [ranks, rows, tokens]."""
        hidden, head = self.model(inputs.tokens, inputs.context(rope))
        targets = inputs.targets
        mine = score_tokens(hidden.flatten(0, 1), head, targets.flatten(), self._chunk_tokens, self._head_in_fp8)
        return [self._mesh.world.gather(values.view_as(targets), "scores")() for values in mine]

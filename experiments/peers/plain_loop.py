"""What a researcher would write without a trainer: a `transformers` model, SDPA and fused AdamW.

`torch_cp` adds PyTorch's own context parallelism, DistributedDataParallel and ZeroRedundancyOptimizer.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from common.errors import InputError
from common.step.batch import Batch
from experiments.helpers.clock import LEARNING_RATE
from experiments.peers.job import Job, Trained, inputs_and_targets


def train(job: Job) -> Trained:
    if job.config.model.is_recurrent and (job.config.data.document_mask or job.peer == "torch_cp"):
        raise InputError(f"{job.peer} runs DeltaNet over a whole row on one rank; drop +documents and +cp to time it")
    loop, losses = _Loop(job), []
    for batch in job.batches:
        job.clock.start()
        losses.append(loop.step(batch))
        job.end_step()
    return Trained("sdpa", losses)


class _Loop:
    def __init__(self, job: Job) -> None:
        self._job, self._model = job, job.hf_model("sdpa")
        if job.config.speed.recompute != "none":
            self._model.gradient_checkpointing_enable()
        self._run: Any = torch.compile(self._model) if job.peer == "transformers_compiled" else self._model
        optim, self._mesh = job.config.optim, None
        groups = [
            {"params": [p for p in self._model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, optim.weight_decay), (False, 0.0))
        ]
        settings: Any = {"lr": LEARNING_RATE, "betas": (optim.beta1, optim.beta2), "eps": optim.eps, "fused": True}
        self._optimizer: Any = torch.optim.AdamW(groups, **settings)
        if job.peer == "torch_cp":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._mesh = DeviceMesh(job.device.type, list(range(job.config.parallel.cp)))
            self._run = torch.nn.parallel.DistributedDataParallel(self._model)
            self._optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **settings)

    def step(self, batch: Batch) -> float:
        config, device = self._job.config, self._job.device
        self._optimizer.zero_grad()
        size, total = config.train.micro_batch_size, torch.zeros((), device=device)
        for first in range(0, len(batch.tokens), size):
            rows = slice(first, first + size)
            inputs, targets = (x.to(device) for x in inputs_and_targets(Batch(batch.tokens[rows])))
            positions = torch.arange(inputs.shape[1], device=device).repeat(len(inputs), 1)
            mask = None
            if batch.documents is not None:
                ids = torch.from_numpy(batch.documents[rows]).to(device)
                mask = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
            with self._context_parallel([inputs, targets, positions]):
                with torch.autocast(device.type, torch.bfloat16, enabled=self._job.in_bf16):
                    # Positions that jump would make transformers build a mask for packed sequences; a 2-D mask of
                    # ones keeps it on the plain causal path.
                    split = {"position_ids": positions, "attention_mask": torch.ones_like(inputs)}
                    given = split if self._mesh else {"attention_mask": mask}
                    loss = self._run(
                        input_ids=inputs, labels=targets, shift_labels=targets, use_cache=False, **given
                    ).loss
                    loss = loss * size / len(batch.tokens)
                loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), config.optim.grad_clip or torch.inf)
        self._optimizer.step()
        return total.item()

    def _context_parallel(self, buffers: list[Tensor]) -> Any:
        if self._mesh is None:
            return contextlib.nullcontext()
        from torch.distributed.tensor.experimental import context_parallel

        return context_parallel(self._mesh, buffers=buffers, buffer_seq_dims=[1] * len(buffers))

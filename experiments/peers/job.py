"""What a peer is given, and what it hands back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from common.config.schema import Config
from common.errors import InputError
from common.model.families import require_family, to_hf_config
from common.model.initial import initial_state
from common.model.parameters import read_whole
from common.model.precision import Precision
from common.model.table import parameters
from common.step.batch import Batch
from experiments.helpers.clock import Clock


class Trained(NamedTuple):
    kernel: str
    losses: list[float]


@dataclass(frozen=True)
class Job:
    peer: str
    config: Config
    device: torch.device
    batches: Sequence[Batch]
    clock: Clock
    folder: Path  # for whatever the peer writes

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def in_bf16(self) -> bool:
        return bool(Precision.of(self.config.precision, self.device.type).bf16_groups)

    @property
    def compiles(self) -> bool:
        return self.on_gpu if self.config.speed.compile is None else self.config.speed.compile

    def end_step(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
        self.clock.stop()

    def flash_versions(self) -> list[int]:
        """The releases of flash-attn that suit this device, the fastest first."""
        if not (self.on_gpu and self.in_bf16):
            return []
        generation, _ = torch.cuda.get_device_capability()
        return [3, 4, 2] if generation == 9 else [4, 2] if generation > 9 else [2]

    def flash_versions_over_sdpa(self, documents: bool) -> list[int]:
        """SDPA is at least as fast as flash-attn 2 on plain text, but needs a dense mask for documents."""
        return [version for version in self.flash_versions() if documents or version > 2]

    def hf_config(self) -> Any:
        config = self.config
        return transformers.AutoConfig.for_model(**to_hf_config(config.model, config.rope, config.data.seq_len))

    def hf_weights(self) -> dict[str, Tensor]:
        """Our initial weights, under the names of `transformers`."""
        family, read = require_family(self.config.model), initial_state(self.config.run.seed)
        weights: dict[str, Tensor] = {}
        for entry in parameters(self.config.model):
            rest = read_whole(read, "weights", entry).ravel()
            for tensor in family.tensors(entry):
                values, rest = np.split(rest, [tensor.size])
                weights[tensor.name] = torch.tensor(tensor.store("weights", values)).reshape(tensor.shape)
        return weights

    def hf_model(self, attention: str) -> Any:
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(self.hf_config(), attn_implementation=attention)
        for name, values in self.hf_weights().items():
            model.get_parameter(name).detach().copy_(values)
        return model

    def start_process_group(self) -> None:
        """Of this rank alone. FSDP needs one."""
        os.environ.update(LOCAL_RANK=str(self.device.index), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)

    def require_same_work(self, builds_own_model: bool) -> None:
        """Refuses what this peer's set-up would silently leave out."""
        config, model = self.config, self.config.model
        asked = {
            "lora.rank": model.lora.rank,
            "train.freeze": model.freeze,
            "optim.kind": config.optim.kind != "adamw",
            "precision.fp8_layers": config.precision.fp8_layers,
        }
        if builds_own_model:
            asked |= {
                "model.biases": model.biases,
                "model.delta_layers": model.is_recurrent,
                "model.attention_gate": model.attention_gate,
                "model.rope_dim": model.rope_dim,
                "model.windows": any(model.windows),
                "model.rope_layers": not all(model.rope_layers),
                "model.n_experts": model.n_experts,
                "model.tie_embeddings": model.tie_embeddings,
                "rope.scaling": config.rope.scaling not in ("none", "yarn"),
            }
        if keys := [key for key, is_set in asked.items() if is_set]:
            raise InputError(f"{self.peer} is not set up for this {', '.join(keys)}; to time it, take the default")


def document_lengths(batch: Batch) -> list[list[int]]:
    """By row. Without the mask, a row is one document."""
    if batch.documents is None:
        return [[length] for length in batch.lengths().tolist()]
    return [np.bincount(row).tolist() for row in batch.documents]


def inputs_and_targets(batch: Batch) -> tuple[Tensor, Tensor]:
    tokens = torch.from_numpy(batch.tokens).long()
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()

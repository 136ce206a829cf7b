"""OLMo-core's `Trainer`; on a GPU as its official scripts have it: compiled, under FSDP, and with flash-attn."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from olmo_core.config import DType
from olmo_core.data import DataLoaderBase
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.hf.convert import convert_state_from_hf
from olmo_core.nn.rope import YaRNRoPEScalingConfig
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode as Recompute
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, OptimGroupOverride
from olmo_core.train import Duration, TrainerConfig, train_module
from olmo_core.train.callbacks import Callback
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.nn.utils.rnn import pad_sequence

from common.errors import InputError
from experiments.helpers.clock import LEARNING_RATE
from experiments.peers.job import Job, Trained, document_lengths, inputs_and_targets


def train(job: Job) -> Trained:
    job.require_same_work(builds_own_model=True)
    attention, timed = _attention(job), _Timed(job)
    if job.on_gpu:
        job.start_process_group()
    module = _module(job).build(_model(job, attention).build(init_device="meta"), device=job.device)
    description = job.hf_config()
    weights = convert_state_from_hf(description, job.hf_weights(), model_type=description.model_type)
    set_model_state_dict(module.model, weights, options=StateDictOptions(full_state_dict=True))
    del weights
    settings = TrainerConfig(
        save_folder=str(job.folder),
        device=str(job.device),
        max_duration=Duration.steps(len(job.batches)),
        callbacks={"timed": timed},
        no_checkpoints=True,
        no_evals=True,
    )
    settings.build(module, _Batches(job)).fit()
    return Trained("sdpa" if attention == "torch" else str(attention), timed.losses)


def _attention(job: Job) -> AttentionBackendName:
    """Its `torch` backend is SDPA."""
    documents = job.config.data.document_mask
    for version in job.flash_versions_over_sdpa(documents):
        with contextlib.suppress(RuntimeError):
            backend = AttentionBackendName(f"flash_{version}")
            backend.assert_supported()
            return backend
    if documents:
        raise InputError("olmo_core keeps documents apart only with flash-attn, on a GPU in bf16")
    return AttentionBackendName.torch


def _model(job: Job, attention: AttentionBackendName) -> TransformerConfig:
    model, rope = job.config.model, job.config.rope
    yarn = None
    if rope.scaling == "yarn":
        yarn = YaRNRoPEScalingConfig(factor=rope.factor, old_context_len=rope.original_context)
    return TransformerConfig.llama_like(
        d_model=model.d_model,
        vocab_size=model.vocab_size,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        n_kv_heads=model.n_kv_heads,
        head_dim=model.head_dim,
        feed_forward=FeedForwardConfig(hidden_size=model.ffn_hidden, bias=False),
        qk_norm=model.qk_norm,
        use_head_qk_norm=True,
        layer_norm_eps=model.norm_eps,
        rope_theta=rope.theta,
        rope_scaling=yarn,
        attn_backend=attention,
    )


def _module(job: Job) -> Any:
    config, optim = job.config, job.config.optim
    recompute = train_module.TransformerActivationCheckpointingConfig
    fsdp = train_module.TransformerDataParallelConfig(
        name=DataParallelType.fsdp, param_dtype=DType.bfloat16 if job.in_bf16 else None, reduce_dtype=DType.float32
    )
    return train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=config.train.micro_batch_size * config.data.seq_len,
        max_sequence_length=config.data.seq_len,
        optim=AdamWConfig(
            lr=LEARNING_RATE,
            betas=(optim.beta1, optim.beta2),
            eps=optim.eps,
            weight_decay=optim.weight_decay,
            group_overrides=[OptimGroupOverride(params=["*norm*"], opts={"weight_decay": 0.0})],
            fused=True,
        ),
        max_grad_norm=optim.grad_clip or None,
        compile_model=job.compiles,
        dp_config=fsdp if job.on_gpu else None,
        autocast_precision=DType.bfloat16 if job.in_bf16 and not job.on_gpu else None,
        ac_config={
            "selective": recompute(mode=Recompute.selected_modules, modules=["blocks.*.feed_forward"]),
            "full": recompute(mode=Recompute.full),
        }.get(config.speed.recompute),
    )


class _Batches(DataLoaderBase):
    total_batches = None

    def __init__(self, job: Job) -> None:
        super().__init__(work_dir=job.folder, global_batch_size=job.config.train.global_batch_tokens)
        self._batches = job.batches

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        for batch in self._batches:
            inputs, targets = inputs_and_targets(batch)
            given: dict[str, Any] = {"input_ids": inputs, "labels": targets}
            if batch.documents is not None:
                rows = document_lengths(batch)
                given["doc_lens"] = pad_sequence([torch.tensor(row, dtype=torch.int32) for row in rows], True)
                given["max_doc_lens"] = [max(row) for row in rows]
            yield given

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        self._epoch = epoch

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # the trainer then skips its dry run, for which the warm-up steps stand

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        """Nothing is saved."""


class _Timed(Callback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self.losses: list[float] = []

    def pre_step(self, _batch: Any) -> None:
        self._job.clock.start()

    def post_step(self) -> None:
        self._job.end_step()

    def log_metrics(self, _step: int, metrics: dict[str, float]) -> None:
        self.losses.append(metrics["train/CE loss"])

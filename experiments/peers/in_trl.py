"""TRL's `SFTTrainer` with packing; on a GPU with flash-attn and Liger's kernels, where those are installed.

The rows come packed, in the form that TRL's own packing gives them, so that a step has our tokens. TRL shifts the
labels itself, and so does not score the target that follows a document or a row.
"""

import contextlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import datasets
import tokenizers
import transformers
import trl

from experiments.helpers.clock import LEARNING_RATE
from experiments.peers.job import Job, Trained, document_lengths


def train(job: Job) -> Trained:
    job.require_same_work(builds_own_model=False)
    no_text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    trainer = trl.SFTTrainer(
        with_fastest_attention(job.hf_model, job, job.config.data.document_mask),
        _arguments(job),
        train_dataset=_packed_rows(job),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=no_text, eos_token="<end>"),
        callbacks=[Timed(job)],
    )
    trainer.train()
    return Trained(kernel_of(trainer), logged(trainer, "loss"))


def with_fastest_attention(load: Callable[[str], Any], job: Job, documents: bool) -> Any:
    """`load` makes a model from the name of its attention."""
    for version in job.flash_versions_over_sdpa(documents):
        with contextlib.suppress(ImportError, OSError, ValueError):  # not installed, nor cached by `kernels`
            return load(f"flash_attention_{version}")
    return load("flex_attention" if documents and job.on_gpu else "sdpa")


def kernel_of(trainer: Any) -> str:
    return trainer.model.config._attn_implementation + (", Liger" if trainer.args.use_liger_kernel else "")


def logged(trainer: Any, name: str) -> list[float]:
    """By step."""
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def _arguments(job: Job) -> Any:
    config = job.config
    return configure(
        trl.SFTConfig,
        job,
        packing=True,
        packing_strategy="bfd" if config.data.document_mask else "wrapped",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=config.data.seq_len,
        per_device_train_batch_size=config.train.micro_batch_size,
        gradient_accumulation_steps=len(job.batches[0].tokens) // config.train.micro_batch_size,
        max_steps=len(job.batches),
        learning_rate=LEARNING_RATE,
    )


def configure(kind: Any, job: Job, **own: Any) -> Any:
    """A config of TRL's, with what all its trainers share."""
    config, optim = job.config, job.config.optim
    arguments = kind(
        output_dir=str(job.folder),
        use_cpu=not job.on_gpu,
        bf16=job.in_bf16,
        use_liger_kernel=job.on_gpu and find_spec("liger_kernel") is not None,
        gradient_checkpointing=config.speed.recompute != "none",
        gradient_checkpointing_kwargs={"selective": config.speed.recompute == "selective"},
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        adam_beta1=optim.beta1,
        adam_beta2=optim.beta2,
        adam_epsilon=optim.eps,
        weight_decay=optim.weight_decay,
        max_grad_norm=optim.grad_clip,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # TRL refuses a process that sees several
    return arguments


def _packed_rows(job: Job) -> Any:
    columns = {"input_ids": [row[:-1].tolist() for batch in job.batches for row in batch.tokens]}
    if job.config.data.document_mask:
        columns["seq_lengths"] = [row for batch in job.batches for row in document_lengths(batch)]
    return datasets.Dataset.from_dict(columns)


class Timed(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.on_step_begin = lambda *_, **__: job.clock.start()
        self.on_step_end = lambda *_, **__: job.end_step()

"""Repeats our runs on pairs in TRL's `DPOTrainer`, from their model, their optimizer and the pairs of each step.

TRL reads the pairs as text, and renders and tokenizes them itself. Its rate is a constant `schedule.max_lr`.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

# Before the Hub's client is imported, or TRL reports each run there.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import torch
import transformers
import trl

from common.cluster.entry import exit_after
from common.config.build import load_config
from common.config.flags import ToolParser
from common.errors import InputError
from common.files import write_outputs
from common.runs.run_folder import CONFIG
from common.tools.cli import batch
from common.wording import count_of
from experiments.helpers.clock import Clock
from experiments.helpers.harness import Row
from experiments.peers.in_trl import Timed, configure, kernel_of, logged, with_fastest_attention
from experiments.peers.job import Job
from torch_impl.devices import name_of, peak_memory

_LOSSES = {"dpo": "sigmoid", "ipo": "ipo"}


def main() -> None:
    parser = ToolParser("python -m experiments.peers.in_trl_dpo", __doc__)
    parser.flag("runs", Path, help="run folders; their shards PREFIX were made of PREFIX.jsonl", nargs="+")
    parser.flag("--out", Path, required=True)
    parser.flag("--lean_head", bool, help="on a CPU too, run the head on the answers alone, as TRL does on a GPU")
    options = parser.options()
    lean_head = mock.patch("trl.trainer.utils._use_triton", lambda _: True)  # that module asks only for this choice
    with lean_head if options.lean_head else contextlib.nullcontext():
        write_outputs({options.out: json.dumps([repeat(run) for run in options.runs])})


def repeat(run: Path) -> Row:
    config = load_config(str(run / CONFIG))
    device = torch.device("cuda" if config.run.device != "cpu" and torch.cuda.is_available() else "cpu")

    def load(attention: str) -> Any:
        source = config.checkpoint.init_from
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation=attention)

    with tempfile.TemporaryDirectory() as folder:
        job = Job("trl", config, device, (), Clock(), Path(folder))
        job.require_same_work(builds_own_model=False)
        pairs = _pairs_in_order(run, job)
        trainer = _Trainer(
            with_fastest_attention(load, job, documents=False),  # its rows are whole sequences
            args=_arguments(job, len(pairs)),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=transformers.AutoTokenizer.from_pretrained(config.checkpoint.init_from),
            callbacks=[Timed(job)],
        )
        trainer.train()
    return {
        "losses": logged(trainer, "loss"),
        "margins": logged(trainer, "rewards/margins"),
        "step_s": job.clock.seconds,
        "reference_s": sum(trainer.reference_clock.seconds),
        "peak_mb": peak_memory(device).peak_mb,
        "device": name_of(device),
        "kernel": kernel_of(trainer),
    }


def _pairs_in_order(run: Path, job: Job) -> list[Row]:
    lines = Path(f"{job.config.data.train[0]}.jsonl").read_text().splitlines()
    steps = []
    for step in range(job.config.train.steps):
        batch.run([str(run), f"--step={step}", f"--out={job.folder / 'batch.npz'}"])
        with np.load(job.folder / "batch.npz") as arrays:
            steps.append(arrays["records"].tolist())
    if len(sizes := set(map(len, steps))) > 1:
        raise InputError(
            f"the steps of {run} have {min(sizes)} to {count_of(max(sizes), 'pair')}; TRL needs as many in each"
        )
    return [json.loads(lines[record]) for records in steps for record in records]


def _arguments(job: Job, pairs: int) -> Any:
    config, train = job.config, job.config.train
    micro_batches = train.global_batch_tokens // config.data.seq_len // train.micro_batch_size
    return configure(
        trl.DPOConfig,
        job,
        loss_type=[_LOSSES[config.preference.kind]],
        beta=config.preference.beta,
        precompute_ref_log_probs=True,
        max_length=None,
        per_device_train_batch_size=pairs // train.steps // micro_batches,
        gradient_accumulation_steps=micro_batches,
        max_steps=train.steps,
        learning_rate=config.schedule.max_lr,
    )


class _Trainer(trl.DPOTrainer):
    """Times the reference's forward passes, which the constructor runs."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.reference_clock = Clock()
        super().__init__(*arguments, **options)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        self.reference_clock.start()
        found = super().compute_ref_log_probs(model, inputs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.reference_clock.stop()
        return found


if __name__ == "__main__":
    exit_after(main)

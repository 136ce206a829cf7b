"""The top two levels: the trainer's own command line on a token file, and the other backend's resume of that run."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from common.backend.choice import engine_of
from common.checkpoints.catalog import CHECKPOINTS, checkpoint_name
from common.config.keys import Settings, show
from common.model.table import trained
from common.planning.choice import USUAL_LAYOUT
from common.runs.tables import METRICS, read_rows
from common.step.backend import Backend, Setup, StepResult
from common.step.batch import Batch
from common.step.preference import REWARDS
from common.training.main import run
from parity_tests.case import Case, other
from parity_tests.records import Records, Tensors, digest, stacked

_IN_FOLDER = {  # what the trainer must find there by itself
    "lora.init_from": ("lora.rank", "lora.alpha", "lora.targets", "lora.tokens"),
    "distill.teacher": ("distill.model", "distill.rope"),
}


def _settings(case: Case, backend: str, job: str, records: Records) -> Settings:
    settings = USUAL_LAYOUT | case.settings  # on GPUs the planner would choose what the case leaves out
    settings |= {
        "run.dir": str(records.run_folder(backend, job)),
        "data.train": str(records.shard_of_pairs if case.config.data.pairs else records.stream),
        "data.shuffle": False,
        "checkpoint.every": case.handover_step if job == "training" and "handover" in case.levels else 0,
        "checkpoint.keep": 0,
    }
    if case.config.lora.rank:  # a stored model would bring other defaults than the oracle was given
        settings["checkpoint.init_from"] = str(records.base)
        settings["schedule.max_lr"] = case.config.schedule.max_lr
        settings["loss.balance_weight"] = case.config.loss.balance_weight
    for name, folder in {"lora.init_from": records.adapter, "distill.teacher": records.teacher}.items():
        if folder.exists():
            settings = {key: value for key, value in settings.items() if key not in _IN_FOLDER[name]}
            settings[name] = str(folder)
    if job == "handover":
        source = records.run_folder(other(backend), "training") / CHECKPOINTS / checkpoint_name(case.handover_step)
        settings |= case.takeover | {"checkpoint.resume_from": str(source)}
    return settings


def run_trainer(case: Case, backend: str, job: str, records: Records) -> int:
    engine, steps = engine_of(backend), list[Tensors]()
    watched = replace(engine, start=lambda setup: _Watched(engine.start(setup), setup, steps))
    flags = [f"--{name}={show(value)}" for name, value in _settings(case, backend, job, records).items()]
    status = run(watched, "train", [f"--config={os.devnull}", *flags])  # no file would mean the demo preset
    if not status and os.environ.get("RANK", "0") == "0":
        rates = np.array([float(row["lr"]) for row in read_rows(records.run_folder(backend, job) / METRICS)])
        records.save(backend, job, {"lr": rates, **stacked(steps)})
    return status


class _Watched:
    """The backend, with a note of each step. Only fp64 keeps runs close enough to compare more than their losses."""

    def __init__(self, backend: Backend, setup: Setup, steps: list[Tensors]) -> None:
        self._backend, self._config, self._steps = backend, setup.config, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def train_step(self, batch: Batch, lr: float) -> StepResult:
        result = self._backend.train_step(batch, lr)
        # The rewards start from 0, where their rounding is all there is to compare. The single steps check them.
        noted = {name: np.array(value) for name, value in result.losses.items() if name not in REWARDS}
        if self._config.precision.compute == "fp64":
            noted["grad_norm"] = np.array(result.grad_norm)
            for entry in trained(self._config.model):
                noted[entry.name] = digest(self._backend.read("weights", entry))
        self._steps.append(noted)
        return result

"""From an origin and the job to a `Start`: the final config, the data and the first state. It changes no file."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from common.checkpoints.adapters import peft_reader
from common.checkpoints.state import RunState
from common.cluster.job import Job
from common.cluster.launch import ranks_of_task
from common.config.checks import check_config, divisors, mesh_keys
from common.config.schema import Config
from common.data.corpus import open_corpus, reopen_corpus
from common.data.sources import Corpus
from common.data.validation import validation_keys
from common.errors import InputError
from common.files import user_path
from common.hub import is_hub_name
from common.model.families import check_family
from common.model.initial import initial_state
from common.model.parameters import Kind, Parameter, StateReader
from common.model.table import check_frozen
from common.planning.limits import require_local_ranks, require_room
from common.planning.patience import LEAST_TIMEOUT_S, planned_timeout_s
from common.step.backend import Engine
from common.training.start.origin import Origin
from common.training.start.resume import attends_differently, starting_state, with_steps_of_epochs
from common.wording import count_of


@dataclass(frozen=True)
class Start:
    origin: Origin
    config: Config
    corpus: Corpus
    state: RunState  # training works on a copy
    warnings: tuple[str, ...]

    @property
    def source_name(self) -> str | None:
        """As checkpoints record it. A Hub model goes by its name, since its place in the cache differs by machine."""
        origin, asked = self.origin, self.config.checkpoint.init_from
        if origin.kind == "init" and asked and is_hub_name(asked):
            return asked
        return str(origin.source.absolute()) if origin.source else None

    @property
    def parent(self) -> str | None:
        if resumed := self.origin.resumed:
            return resumed.parent
        return self.source_name if self.origin.kind == "branch" else None

    @property
    def validates_first(self) -> bool:
        if resumed := self.origin.resumed:
            return attends_differently(resumed.saved_config(), self.config)
        return self.origin.stored is not None

    def reader(self, warn: Callable[[str], None] = lambda _: None) -> StateReader:
        """Of the first weights and moments. The plugins must be loaded."""
        origin, config = self.origin, self.config
        check_frozen(config.model)
        fresh = adapters = initial_state(config.run.seed)
        if origin.stored is None:
            if config.lora.rank:
                raise InputError(
                    f"lora.rank={config.lora.rank} would freeze random weights; give the model to adapt as "
                    "checkpoint.init_from, or train all weights with --lora.rank=0"
                )
            return fresh
        if origin.kind == "init":
            stored = origin.stored.plain_reader()
            if config.lora.init_from:
                folder = user_path(config.lora.init_from)
                adapters = peft_reader(folder, config.model, stored, origin.stored.family, warn)
        else:
            stored = adapters = origin.stored.reader(origin.keeps_moments)
        new = {entry.name for entry in origin.stored.new_parameters()}
        if new and origin.kind != "init":
            raise InputError(f"{origin.source} lacks {min(new)}, which a plugin adds; start with checkpoint.init_from")
        if new:
            added = count_of(len(new), "parameter")
            warn(f"{added} that a plugin adds, such as {min(new)}, will start from initial values")

        def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
            chosen = adapters if parameter.is_adapter else fresh if parameter.name in new else stored
            return chosen(kind, parameter, start, stop)

        return read


def resolve(origin: Origin, engine: Engine, job_size: int | None = None, local_ranks: int | None = None) -> Start:
    """Without `job_size` it is a plain start, which puts all ranks on this machine. It reads no weights."""
    config = config_for_job(origin, job_size, engine.count_gpus)
    require_room(config, engine.name, local_ranks or config.parallel.ranks, engine.count_gpus)
    corpus = open_data(origin, config)
    config = with_steps_of_epochs(origin, config, corpus)
    config = with_planned_timeout(origin, config, engine.name)
    passed_over = origin.stored.passed_over if origin.stored else ()
    warnings = [f"{damage}; going back to an older checkpoint" for _, damage in passed_over]
    state = starting_state(origin, config, corpus, warnings.append)
    return Start(origin, config, corpus, state, tuple(warnings))


def open_data(origin: Origin, config: Config) -> Corpus:
    if manifest := origin.continued:
        before = manifest.saved_config().data
        same_val = validation_keys(before) == validation_keys(config.data)
        return reopen_corpus(config.data, config.model.vocab_size, manifest.data_fingerprint, before.weights, same_val)
    return open_corpus(config.data, config.model.vocab_size)


def with_planned_timeout(origin: Origin, config: Config, backend: str) -> Config:
    """The watchdog allows for the planned step, which a new mesh may have lengthened."""
    if not is_timeout_ours(origin, config):
        return config
    timeout_s = max(config.watchdog.timeout_s, planned_timeout_s(config, backend))
    return replace(config, watchdog=replace(config.watchdog, timeout_s=timeout_s))


def is_timeout_ours(origin: Origin, config: Config) -> bool:
    """One that the user gives stands, and so does a short one that they gave when the run began."""
    return "watchdog.timeout_s" not in origin.asked and config.watchdog.timeout_s >= LEAST_TIMEOUT_S


def fit_to_job(config: Config, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    """Settles `parallel.dp`, and checks the whole config."""
    return _checked(_with_dp(config, job_size, count_gpus))


def config_for_job(origin: Origin, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    """The same for a run, whose batch may follow from the job."""
    return _checked(origin.leeway.apply(_with_dp(origin.config(), job_size, count_gpus)))


def _with_dp(config: Config, job_size: int | None, count_gpus: Callable[[], int]) -> Config:
    dp = config.parallel.dp
    per_replica = config.parallel.ranks_per_replica
    if job_size is None:
        dp = dp or max(1, (0 if config.run.device == "cpu" else count_gpus()) // per_replica)
    elif job_size % per_replica or dp not in (None, job_size // per_replica):
        meshes = " or ".join(f"{job_size // size} x {size}" for size in divisors(job_size))
        raise InputError(
            f"the job has {count_of(job_size, 'rank')}, but {mesh_keys(config.parallel)} "
            f"is {dp or 'auto'} x {per_replica}; try {meshes}"
        )
    else:
        dp = job_size // per_replica
    return replace(config, parallel=replace(config.parallel, dp=dp))


def _checked(config: Config) -> Config:
    check_config(config)
    check_family(config.model, config.rope)
    return config


def share_of_node(config: Config, dp: int | None, task: Job, engine: Engine) -> int:
    """How many ranks this task must start, once it is clear that the node can hold them."""
    count_gpus = engine.count_gpus if config.run.device != "cpu" else lambda: 0
    ranks = ranks_of_task(task, dp, config.parallel.ranks_per_replica, count_gpus)
    require_local_ranks(
        replace(config, parallel=replace(config.parallel, dp=ranks, cp=1, tp=1, ep=1, pp=1)), True, count_gpus
    )
    return ranks

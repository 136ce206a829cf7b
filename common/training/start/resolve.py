"""From an origin and the job to a `Start`: the final config, the data and the first state. It changes no file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.checkpoints.adapters import peft_reader
from common.checkpoints.state import RunState
from common.config.schema import Config
from common.data.corpus import open_corpus, reopen_corpus
from common.data.sources import Corpus
from common.data.validation import validation_keys
from common.errors import InputError
from common.files import user_path
from common.hub import is_hub_name
from common.model.initial import initial_state
from common.model.parameters import Kind, Parameter, StateReader
from common.model.table import check_frozen
from common.planning.limits import require_room
from common.step.backend import Engine
from common.training.start.fitting import config_for_job, with_planned_timeout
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

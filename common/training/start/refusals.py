"""Refuses settings that contradict the weights or the run that a start goes on from."""

from pathlib import Path

from common.checkpoints.stored import Stored
from common.checkpoints.trained import Trained
from common.config.build import assemble
from common.config.keys import KEYS, Settings, settings_of, show
from common.config.models import FREE_OF_THE_WEIGHTS
from common.config.schema import ModelConfig
from common.config.stretch import check_stretch
from common.errors import InputError
from common.files import user_path
from common.model.families import FAMILIES
from common.model.families.base import Wrapper
from common.training.start.origin import STARTING_POINTS, Origin


def same_place(asked: str, recorded: str | None) -> bool:
    """The source of a run may be long gone, so this does not need it to exist."""
    return recorded is not None and user_path(asked).resolve() == Path(recorded).resolve()


def require_same_start(asked: Settings, inherited: Settings, folder: Path | None) -> None:
    for name in STARTING_POINTS:
        source, recorded = asked.get(name), inherited.get(name)
        if source and not same_place(source, recorded):
            raise InputError(
                f"{folder} holds a run that started {f'from {recorded}' if recorded else f'without {name}'}, not from "
                f"{name}={source}; drop that key to resume the run, or give a new run.dir"
            )


def require_sound_branch(origin: Origin, stored: Stored) -> None:
    if not (origin.continued and origin.kind == "branch"):
        return
    init_from = origin.asked.get("checkpoint.init_from")
    if init_from and not same_place(init_from, origin.inherited.get("checkpoint.init_from")):
        raise InputError(
            "checkpoint.init_from and checkpoint.resume_from are both set; "
            "keep init_from for the weights alone, or resume_from for the whole state"
        )
    if origin.keeps_moments and not origin.continued.has_moments:
        raise InputError(
            f"checkpoint.resume_from={stored.path} holds weights only; give a full checkpoint, or add "
            "--checkpoint.reset_optimizer to go on without the optimizer's state"
        )


def require_sound_stretch(origin: Origin, stored: Stored) -> None:
    """What a stored run has trained with stands."""
    config = origin.config()
    if origin.continued:
        before = origin.continued.saved_config()
        if (before.rope, before.data.seq_len) == (config.rope, config.data.seq_len):
            return
    check_stretch(stored.settings, origin.asked, Trained(stored).context, config.data.seq_len)


def require_same_model(origin: Origin, stored: Stored) -> None:
    config = origin.config()
    if origin.continued and _what_trains(origin.continued.saved_config().model) != _what_trains(config.model):
        raise InputError(
            f"{stored.path} was trained with other lora.rank, lora.alpha, lora.targets, lora.tokens or train.freeze; "
            "drop those keys, or start from its weights with checkpoint.init_from and a new run.dir"
        )
    before, now = settings_of(assemble(stored.settings)), settings_of(config)
    for name in KEYS:
        if name.startswith("model.") and name not in FREE_OF_THE_WEIGHTS and before[name] != now[name]:
            raise InputError(
                f"{name}={show(now[name])}, but the weights in {stored.path} have {show(before[name])}; "
                "drop that key, or train a new model in a new run.dir"
            )
    stored.require_same_rope_tables(now)


def require_something_to_carry(origin: Origin) -> None:
    family = FAMILIES.get(origin.settings.get("model.family", ""))
    if isinstance(family, Wrapper) and not (origin.stored and origin.stored.carries_into(origin.config().model)):
        raise InputError(
            f"model.family={family.name} needs {family.carried} of a model that the run starts from; "
            f"give such a checkpoint.init_from, or use model.family={family.text_type}"
        )


def _what_trains(model: ModelConfig) -> tuple[object, ...]:
    lora = model.lora
    adapters = (lora.rank, lora.scale, set(lora.targets), set(lora.tokens)) if lora.rank else None
    return adapters, set(model.freeze)

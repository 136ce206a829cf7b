"""Where a run starts from, and the config that follows from that and from the command line."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from common.checkpoints.adapters import peft_settings
from common.checkpoints.catalog import Verify, candidates, list_checkpoints, manifest_only, newest_sound
from common.checkpoints.stored import Stored, open_weights
from common.checkpoints.trained import Trained, require_newest
from common.config.build import assemble
from common.config.keys import KEYS, Settings, settings_of, show
from common.config.schema import Config, ModelConfig
from common.config.sources import Request, is_preset, overlay, read_config
from common.config.stretch import check_stretch
from common.data.corpus import absolute_patterns, holds_conversations
from common.data.validation import USUAL_TOKENS
from common.errors import InputError
from common.files import user_path
from common.plugins import is_file, load_plugins
from common.training.start.defaults import (
    BATCH,
    DECAY,
    EPOCHS_OF_CONVERSATIONS,
    WARMUP,
    Leeway,
    from_a_trained_model,
    gave_way,
)
from common.training.start.start_copy import find_start_copy

_AXES = ("parallel.dp", "parallel.cp", "parallel.tp", "parallel.ep")
_MESH = (*_AXES, "parallel.all_to_all_size", "parallel.shard_size")
_THIS_START_ONLY = ("run.dir", "run.plugins", "train.stop_at", "data.restart", "data.allow_other_tokenizer")
_SIZES = ("model.d_model", "model.n_layers", "model.ffn_hidden")
_FREE_OF_THE_WEIGHTS = ("model.norm_eps", "model.windows", "model.family", "model.init_std", "model.init_depth_scaling")
_STARTING_POINTS = ("checkpoint.init_from", "checkpoint.resume_from")


@dataclass(frozen=True)
class Origin:
    kind: Literal["fresh", "init", "branch", "resume"]
    stored: Stored | None
    asked: Settings  # by the file and the flags
    inherited: Settings  # from `stored`
    original: Path | None = None  # the checkpoint of which `stored` is this run's own copy
    implied: Settings = field(default_factory=dict)  # by the source, an adapter, or conversations
    preset: Settings = field(default_factory=dict)  # as it is, under the flags
    said: Settings = field(default_factory=dict)  # `asked`, less what only a preset says

    @property
    def source(self) -> Path | None:
        return self.original or (self.stored.path if self.stored else None)

    @property
    def asked_start(self) -> Path | None:
        """As the user named it."""
        name = self.asked.get("checkpoint.resume_from") or self.asked.get("checkpoint.init_from")
        return user_path(name) if name else None

    @property
    def settings(self) -> Settings:
        return overlay(self.inherited, self.implied, self.asked)

    @property
    def leeway(self) -> Leeway:
        return Leeway(self.settings, self.said, self.inherited | self.preset, self.kind in ("fresh", "init"))

    def config(self) -> Config:
        """As far as it is known without the job and the data."""
        return self.leeway.apply(assemble(self.settings))

    def request_again(self) -> Settings:
        """Settings that ask for this same run from a file, where all would count as the user's own."""
        asked = self.asked if self.stored else self.settings
        fitted = settings_of(self.config())
        return asked | {name: fitted[name] for name in (BATCH, WARMUP, DECAY) if name in asked}

    def overridden(self, config: Config) -> list[str]:
        """The stored settings that this start changes."""
        if self.stored is None:
            return []
        carries_on = self.stored.manifest and self.kind != "init"
        stored = self.stored.manifest.config if self.stored.manifest and carries_on else self.stored.settings
        before = settings_of(assemble(stored))
        now = settings_of(config)
        comparable = [name for name in before if name in stored and name not in (*_THIS_START_ONLY, *_STARTING_POINTS)]
        return [
            f"{name}: {show(before[name])} -> {show(now[name])}" for name in comparable if before[name] != now[name]
        ]


def find_origin(request: Request, folder: Path | None, backend: str, job_size: int | None, verify: Verify) -> Origin:
    """The run's own checkpoints come first, so that a requeued job can repeat its command unchanged."""
    asked = _with_absolute_paths(request.settings)
    if folder and list_checkpoints(folder):
        origin = _own_last_checkpoint(asked, folder, backend, job_size, verify)
    elif asked.get("checkpoint.resume_from"):
        origin = _another_run(asked, folder, backend, verify)
    elif asked.get("checkpoint.init_from"):
        origin = _stored_weights(asked, folder, verify, with_arrays=not request.dry_run)
    else:
        origin = Origin("fresh", None, asked, {} if request.config else read_config("demo"))
    if request.config and is_preset(request.config):
        origin = replace(origin, preset=read_config(request.config), said=request.flags)
    else:
        origin = replace(origin, said=request.settings)
    if origin.stored and origin.stored.manifest and origin.kind == "resume":
        for name in gave_way(origin.preset, origin.stored.manifest.saved_config()):
            if name not in origin.said:
                del origin.asked[name], origin.preset[name]
    origin = replace(origin, implied=_implied(origin, request.flags))
    origin = replace(origin, implied=origin.implied | _defaults(origin))
    if origin.stored:
        origin.stored.require_plugins(asked.get("run.plugins", ()), weights_only=origin.kind == "init")
        _require_same_model(origin, origin.stored)
        _require_sound_stretch(origin, origin.stored)
        origin = replace(origin, stored=replace(origin.stored, base_at=origin.settings.get("checkpoint.base")))
    return origin


def _defaults(origin: Origin) -> Settings:
    """Those that depend on where the run starts, and on what it reads."""
    settings = origin.settings
    chosen: Settings = {}
    if origin.stored and origin.kind == "init":
        chosen |= from_a_trained_model(origin.stored, settings.get("lora.rank", 0))
    has_length = "train.steps" in settings or "train.epochs" in settings
    if not has_length and holds_conversations(settings.get("data.train", ())):
        chosen["train.epochs"] = EPOCHS_OF_CONVERSATIONS
    chosen = {name: value for name, value in chosen.items() if name not in settings}
    if not (settings.get("eval.tokens") or settings.get("eval.batches")):
        origin.asked.pop("eval.tokens", None)
        origin.asked.pop("eval.batches", None)
        chosen["eval.tokens"] = USUAL_TOKENS
    return chosen


def _require_sound_stretch(origin: Origin, stored: Stored) -> None:
    """What a stored run has trained with stands."""
    config = origin.config()
    if stored.manifest and origin.kind != "init":
        before = stored.manifest.saved_config()
        if (before.rope, before.data.seq_len) == (config.rope, config.data.seq_len):
            return
    check_stretch(stored.settings, origin.asked, Trained(stored).context, config.data.seq_len)


def _implied(origin: Origin, flags: Settings) -> Settings:
    implied: Settings = {}
    data = origin.asked.get("data.train")
    if data and data != origin.inherited.get("data.train") and holds_conversations(data):
        implied["data.document_mask"] = True
    settings = origin.settings
    if (
        origin.stored
        and settings.get("rope.scaling") in ("yarn", "llama3")
        and not settings.get("rope.original_context")
    ):
        origin.asked.pop("rope.original_context", None)
        implied["rope.original_context"] = Trained(origin.stored).context
    if not (adapter := origin.asked.get("lora.init_from")):
        return implied
    if origin.kind == "fresh":
        raise InputError("lora.init_from needs the adapter's base model; give that as checkpoint.init_from")
    if origin.kind == "init":
        implied |= peft_settings(user_path(adapter))
    elif not _same_place(adapter, origin.inherited.get("lora.init_from")):
        raise InputError(f"{origin.source} did not start from lora.init_from={adapter}; drop that key")
    adapters = settings_of(assemble(origin.inherited | implied))
    for name in ("lora.rank", "lora.alpha", "lora.targets", "lora.tokens"):
        if flags.get(name, adapters[name]) != adapters[name]:
            raise InputError(f"{name}={show(flags[name])}, but {adapter} has {show(adapters[name])}; drop that key")
        origin.asked.pop(name, None)  # a preset's gives way
    return implied


def _own_last_checkpoint(asked: Settings, folder: Path, backend: str, job_size: int | None, verify: Verify) -> Origin:
    stored = Stored.of(newest_sound(list_checkpoints(folder), verify))
    origin = Origin("resume", stored, asked, _inherit(stored, backend, _keeps_mesh(stored, asked, job_size)))
    _require_same_start(origin, folder)
    return origin


def _another_run(asked: Settings, folder: Path | None, backend: str, verify: Verify) -> Origin:
    source = user_path(asked["checkpoint.resume_from"])
    moments = not asked.get("checkpoint.reset_optimizer")
    copy = find_start_copy(folder, source) if folder else None
    paths = [copy.readable] if copy else candidates(source, "checkpoint.resume_from")
    stored = Stored.of(newest_sound(paths, verify, moments))
    require_newest(stored.passed_over, f"--checkpoint.resume_from={stored.path}")
    inherited = _inherit(stored, backend, keeps_mesh=False) | {"checkpoint.reset_optimizer": False}
    origin = Origin("branch", stored, asked, inherited, copy.original if copy else None)
    _check_branch(origin, stored, moments)
    return origin


def _stored_weights(asked: Settings, folder: Path | None, verify: Verify, with_arrays: bool) -> Origin:
    source = asked["checkpoint.init_from"]
    copy = find_start_copy(folder, user_path(source)) if folder else None
    stored = open_weights(str(copy.readable) if copy else source, "checkpoint.init_from", verify, with_arrays)
    require_newest(stored.passed_over, f"--checkpoint.init_from={stored.path}")
    return Origin("init", stored, asked, stored.settings, copy.original if copy else None)


def settings_to_plan(request: Request, backend: str, warn: Callable[[str], None]) -> Settings:
    """For tools that only count: the request's settings, over those of the model or run that it starts from."""
    load_plugins(request.settings.get("run.plugins", ()))
    folder = user_path(name) if (name := request.settings.get("run.dir")) else None
    try:
        origin = find_origin(replace(request, dry_run=True), folder, backend, None, manifest_only)
    except InputError as error:
        start = request.settings.get("checkpoint.resume_from") or request.settings.get("checkpoint.init_from")
        if not start or user_path(start).exists() or any(size not in request.settings for size in _SIZES):
            raise
        warn(f"the model's shape is the config's own, unchecked: {error}")
        return request.settings
    if not (origin.stored or request.config):
        origin = replace(origin, inherited={})  # the defaults, and not the demo
    fitted = settings_of(origin.config())
    return origin.settings | {name: fitted[name] for name in (BATCH, WARMUP, DECAY)}


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that a resume from another working directory means the same files."""
    patterns = {name: absolute_patterns(settings[name]) for name in ("data.train", "data.val") if name in settings}
    starts = {
        name: user_path(settings[name])
        for name in (*_STARTING_POINTS, "checkpoint.base", "lora.init_from", "eval.haystack")
        if settings.get(name)
    }
    absolute = settings | patterns | {name: str(path.absolute()) for name, path in starts.items() if path.exists()}
    if plugins := settings.get("run.plugins"):
        absolute["run.plugins"] = tuple(str(user_path(name).absolute()) if is_file(name) else name for name in plugins)
    return absolute


def _keeps_mesh(stored: Stored, asked: Settings, job_size: int | None) -> bool:
    assert stored.manifest is not None
    before = settings_of(stored.manifest.saved_config())
    unchanged = all(asked.get(name, before[name]) == before[name] for name in _AXES)
    return unchanged and job_size in (None, stored.manifest.saved_config().parallel.ranks)


def _inherit(stored: Stored, backend: str, keeps_mesh: bool) -> Settings:
    assert stored.manifest is not None
    dropped = {*_THIS_START_ONLY, *(() if keeps_mesh else _MESH)}
    if stored.manifest.backend != backend:
        dropped.add("speed.attention")  # each backend has kernels of its own
    return {name: value for name, value in stored.manifest.config.items() if name not in dropped}


def _same_place(asked: str, recorded: str | None) -> bool:
    """The source of a run may be long gone, so this does not need it to exist."""
    return recorded is not None and user_path(asked).resolve() == Path(recorded).resolve()


def _require_same_start(origin: Origin, folder: Path) -> None:
    for name in _STARTING_POINTS:
        asked, recorded = origin.asked.get(name), origin.inherited.get(name)
        if asked and not _same_place(asked, recorded):
            raise InputError(
                f"{folder} holds a run that started {f'from {recorded}' if recorded else f'without {name}'}, not from "
                f"{name}={asked}; drop that key to resume the run, or give a new run.dir"
            )
        origin.asked.pop(name, None)


def _check_branch(origin: Origin, stored: Stored, moments: bool) -> None:
    assert stored.manifest is not None
    init_from = origin.asked.get("checkpoint.init_from")
    if init_from and not _same_place(init_from, origin.inherited.get("checkpoint.init_from")):
        raise InputError(
            "checkpoint.init_from and checkpoint.resume_from are both set; "
            "keep init_from for the weights alone, or resume_from for the whole state"
        )
    if moments and not stored.manifest.has_moments:
        raise InputError(
            f"checkpoint.resume_from={stored.path} holds weights only; give a full checkpoint, or add "
            "--checkpoint.reset_optimizer to go on without the optimizer's state"
        )


def _require_same_model(origin: Origin, stored: Stored) -> None:
    before, now = settings_of(assemble(stored.settings)), settings_of(origin.config())
    if stored.manifest and origin.kind != "init":
        _require_same_tuning(stored, stored.manifest.saved_config().model, origin.config().model)
    for name in KEYS:
        if name.startswith("model.") and name not in _FREE_OF_THE_WEIGHTS and before[name] != now[name]:
            raise InputError(
                f"{name}={show(now[name])}, but the weights in {stored.path} have {show(before[name])}; "
                "drop that key, or train a new model in a new run.dir"
            )


def _require_same_tuning(stored: Stored, before: ModelConfig, now: ModelConfig) -> None:
    def essence(model: ModelConfig) -> tuple[object, ...]:
        lora = model.lora
        adapters = (lora.rank, lora.scale, set(lora.targets), set(lora.tokens)) if lora.rank else None
        return adapters, set(model.freeze)

    if essence(before) != essence(now):
        raise InputError(
            f"{stored.path} was trained with other lora.rank, lora.alpha, lora.targets, lora.tokens or train.freeze; "
            "drop those keys, or start from its weights with checkpoint.init_from and a new run.dir"
        )

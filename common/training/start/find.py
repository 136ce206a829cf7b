"""Finds the `Origin` that a request means, and fills in the layers of its settings."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from common.checkpoints.adapters import peft_settings
from common.checkpoints.catalog import Verify, candidates, list_checkpoints, manifest_only, newest_sound
from common.checkpoints.manifest import Manifest
from common.checkpoints.stored import Stored, open_weights
from common.checkpoints.trained import Trained, require_newest
from common.config.build import assemble
from common.config.keys import Settings, settings_of, show
from common.config.sources import Request, is_preset, read_config, without
from common.data.corpus import absolute_patterns
from common.data.validation import USUAL_TOKENS
from common.errors import InputError
from common.files import user_path
from common.plugins import is_file, load_plugins, plugin_name
from common.training.start.defaults import defaults_for, following_the_data, gave_way
from common.training.start.origin import STARTING_POINTS, THIS_START_ONLY, Origin, OriginKind, of_layout
from common.training.start.refusals import (
    require_same_model,
    require_same_start,
    require_something_to_carry,
    require_sound_branch,
    require_sound_stretch,
    same_place,
)
from common.training.start.start_copy import find_start_copy
from common.training.start.teacher import OF_THE_TEACHER, TEACHER, described_teacher

_AXES = ("parallel.dp", "parallel.cp", "parallel.tp", "parallel.ep", "parallel.pp")
_SIZES = ("model.d_model", "model.n_layers", "model.ffn_hidden")
_OF_AN_ADAPTER = ("lora.rank", "lora.alpha", "lora.targets", "lora.tokens")
_SHARE = "data.share_prompts"


def find_origin(request: Request, folder: Path | None, backend: str, job_size: int | None, verify: Verify) -> Origin:
    asked = _with_absolute_paths(request.settings)
    kind, stored, original = _find_stored(asked, folder, verify, with_arrays=not request.dry_run)
    if original:  # its source may be gone by now, and a relative path to nothing would pass for a Hub name
        key = "checkpoint.resume_from" if kind == "branch" else "checkpoint.init_from"
        asked = asked | {key: str(user_path(asked[key]).absolute())}
    if stored is None:
        inherited = {} if request.config else read_config("demo")
    elif stored.manifest and kind != "init":
        inherited = _inherited(stored.manifest, kind, asked, backend, job_size)
    else:
        inherited = stored.settings
    preset, by_user = _preset_and_users_own(request)
    if stored and stored.manifest and kind == "resume":  # its command is repeated, but not all of that applies again
        require_same_start(asked, inherited, folder)
        given_up = [name for name in gave_way(preset, stored.manifest.saved_config()) if name not in by_user]
        asked, preset = without(asked, [*STARTING_POINTS, *given_up]), without(preset, given_up)
    if stored:
        stored = replace(stored, base_at=(inherited | asked).get("checkpoint.base"))

    origin = Origin(kind, stored, original, inherited, {}, asked, preset, by_user)
    origin = _with_defaults(_with_adapter(origin, request.flags))
    origin = _with_teacher(_with_prompts_for_plugins(origin, request), request)
    require_something_to_carry(origin)
    if stored:
        require_sound_branch(origin, stored)
        stored.require_plugins(asked.get("run.plugins", ()), weights_only=kind == "init")
        require_same_model(origin, stored)
        require_sound_stretch(origin, stored)
    return origin


def origin_to_plan(request: Request, backend: str, warn: Callable[[str], None], ranks: int | None = None) -> Origin:
    """The model to start from need not be at hand, if the request has its sizes."""
    load_plugins(request.settings.get("run.plugins", ()))
    folder = user_path(name) if (name := request.settings.get("run.dir")) else None
    try:
        origin = find_origin(replace(request, dry_run=True), folder, backend, ranks, manifest_only)
    except InputError as error:
        start = named_start(request.settings)
        if not start or start.exists() or any(size not in request.settings for size in _SIZES):
            raise
        warn(f"the model's shape is the config's own, unchecked: {error}")
        return Origin("init", None, None, {}, {}, request.settings, *_preset_and_users_own(request))
    if origin.stored and (carried := origin.stored.family.carried):
        warn(f"{carried} is carried to the export and never loaded, so no count here includes it")
    return origin if origin.stored or request.config else replace(origin, inherited={})  # the defaults, not the demo


def named_start(settings: Settings) -> Path | None:
    """The checkpoint or model to start from, as the user named it."""
    name = settings.get("checkpoint.resume_from") or settings.get("checkpoint.init_from")
    return user_path(name) if name else None


def _preset_and_users_own(request: Request) -> tuple[Settings, Settings]:
    if request.config and is_preset(request.config):
        return read_config(request.config), request.flags
    return {}, request.settings


def _find_stored(
    asked: Settings, folder: Path | None, verify: Verify, with_arrays: bool
) -> tuple[OriginKind, Stored | None, Path | None]:
    """The run's own checkpoints come first, so that a requeued job can repeat its command unchanged."""
    if folder and (own := list_checkpoints(folder)):
        return "resume", Stored.of(newest_sound(own, verify)), None
    is_branch = bool(asked.get("checkpoint.resume_from"))
    key = "checkpoint.resume_from" if is_branch else "checkpoint.init_from"
    if not (source := asked.get(key)):
        return "fresh", None, None
    held = find_start_copy(folder, user_path(source)) if folder else None
    copy, original = held or (None, None)
    if is_branch:
        paths = [copy] if copy else candidates(user_path(source), key)
        stored = Stored.of(newest_sound(paths, verify, moments=not asked.get("checkpoint.reset_optimizer")))
    else:
        stored = open_weights(str(copy or source), key, verify, with_arrays)
    require_newest(stored.passed_over, f"--{key}={stored.path}")
    return "branch" if is_branch else "init", stored, original


def _inherited(manifest: Manifest, kind: OriginKind, asked: Settings, backend: str, job_size: int | None) -> Settings:
    saved = manifest.saved_config()
    before = settings_of(saved)
    same_axes = all(asked.get(name, before[name]) == before[name] for name in _AXES)
    keeps_mesh = kind == "resume" and same_axes and job_size in (None, saved.parallel.ranks)
    dropped = {*THIS_START_ONLY, *(() if keeps_mesh else of_layout(manifest))}
    if manifest.backend != backend:
        dropped.add("speed.attention")  # each backend has kernels of its own
    inherited = without(manifest.config, dropped)
    return inherited | {"checkpoint.reset_optimizer": False} if kind == "branch" else inherited


def _with_adapter(origin: Origin, flags: Settings) -> Origin:
    """An adapter brings its own shape. A preset's gives way to that, and a flag must agree."""
    if not (adapter := origin.asked.get("lora.init_from")):
        return origin
    if not origin.stored:
        raise InputError("lora.init_from needs the adapter's base model; give that as checkpoint.init_from")
    if origin.continued and not same_place(adapter, origin.inherited.get("lora.init_from")):
        raise InputError(f"{origin.source} did not start from lora.init_from={adapter}; drop that key")
    implied = peft_settings(user_path(adapter), origin.stored.family) if origin.kind == "init" else {}
    theirs = settings_of(assemble(origin.inherited | implied))
    for name in _OF_AN_ADAPTER:
        if flags.get(name, theirs[name]) != theirs[name]:
            raise InputError(f"{name}={show(flags[name])}, but {adapter} has {show(theirs[name])}; drop that key")
    return replace(origin, implied=implied, asked=without(origin.asked, _OF_AN_ADAPTER))


def _with_teacher(origin: Origin, request: Request) -> Origin:
    """A teacher brings its own shape. What a file or a parent run says of another teacher does not apply."""
    teacher = origin.settings.get(TEACHER)
    if not teacher:
        idle = [name for name in origin.asked if name.startswith("distill.")]
        is_meant = TEACHER in origin.asked or "distill.plugins" in origin.asked  # a run's config.toml has every key
        if idle and not (is_meant or request.dry_run):
            raise InputError(f"{idle[0]} does nothing without a teacher; give {TEACHER}")
        return origin
    if origin.kind != "resume" and teacher != origin.inherited.get(TEACHER):  # at a resume it can only have moved
        origin = replace(origin, inherited=without(origin.inherited, OF_THE_TEACHER))
    if teacher != _with_absolute_paths(_of_file(request)).get(TEACHER, teacher):
        origin = replace(origin, asked=without(origin.asked, set(OF_THE_TEACHER) - set(request.flags)))
    described = described_teacher(origin.settings, may_be_absent=request.dry_run)
    completed = {name: value for name, value in described.items() if name in origin.asked}
    return replace(origin, implied=origin.implied | described, asked=origin.asked | completed)


def _with_prompts_for_plugins(origin: Origin, request: Request) -> Origin:
    """A plugin may mix tokens. So answers share a prompt only if a file or a run that knew of the plugin says so."""
    settings = origin.settings
    if not (settings.get("data.pairs") and settings.get("run.plugins")) or _SHARE in request.flags:
        return origin
    file = _of_file(request)
    deciding = file
    if origin.continued and _SHARE not in file:
        deciding = origin.continued.config if origin.continued.config.get("data.pairs") else {}
    known = set(map(plugin_name, deciding.get("run.plugins", ())))
    shares = deciding.get(_SHARE, False) and known >= set(map(plugin_name, settings["run.plugins"]))
    return replace(origin, asked=origin.asked | {_SHARE: shares})


def _of_file(request: Request) -> Settings:
    return read_config(request.config) if request.config else {}


def _with_defaults(origin: Origin) -> Origin:
    stored, data = origin.stored, origin.settings.get("data.train")
    if data and data != origin.inherited.get("data.train"):
        origin = replace(origin, implied=origin.implied | following_the_data(data, origin.settings))
    settings = origin.settings
    chosen = defaults_for(settings, stored, origin.kind == "init")
    automatic = []  # keys that may have been asked for as `auto`
    if stored and settings.get("rope.scaling") in ("yarn", "llama3") and not settings.get("rope.original_context"):
        chosen["rope.original_context"] = Trained(stored).context
        automatic.append("rope.original_context")
    if not (settings.get("eval.tokens") or settings.get("eval.batches")):
        chosen["eval.tokens"] = USUAL_TOKENS
        automatic += ["eval.tokens", "eval.batches"]
    return replace(origin, implied=origin.implied | chosen, asked=without(origin.asked, automatic))


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that a resume from another working directory means the same files."""
    patterns = {name: absolute_patterns(settings[name]) for name in ("data.train", "data.val") if name in settings}
    starts = {
        name: user_path(settings[name])
        for name in (*STARTING_POINTS, "checkpoint.base", "lora.init_from", TEACHER, "eval.haystack", "eval.prompts")
        if settings.get(name)
    }
    absolute = settings | patterns | {name: str(path.absolute()) for name, path in starts.items() if path.exists()}
    if plugins := settings.get("run.plugins"):
        absolute["run.plugins"] = tuple(str(user_path(name).absolute()) if is_file(name) else name for name in plugins)
    return absolute

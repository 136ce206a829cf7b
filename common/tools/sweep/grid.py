"""From `--vary` and the trainer's flags to the points of a grid, each checked as its trainer would check it."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

from common.backend.choice import backend_named
from common.checkpoints.catalog import manifest_only
from common.config.flags import parse_request
from common.config.keys import KEYS, Settings, lookup, show
from common.config.sources import Request
from common.data.corpus import open_corpus
from common.errors import InputError
from common.model.table import check_frozen
from common.plugins import load_plugins
from common.runs.run_folder import read_status, recorded_settings
from common.tools.sweep.point import Point
from common.training.start.find import find_origin
from common.training.start.fitting import config_for_job
from common.training.start.origin import Origin
from common.training.start.resolve import open_data
from common.training.start.resume import starting_state, with_steps_of_epochs

MAX_POINTS = 1000  # also what Slurm allows an array by default
_LIMITS = ("train.stop_at", "train.max_minutes")  # they end one start early, and leave the run the same

Axes = dict[str, list[str]]  # a key, or `backend` -> its values as typed
_open_corpus = lru_cache(maxsize=8)(open_corpus)  # most grids have one corpus


@dataclass(frozen=True)
class GridRun:
    point: Point
    label: str  # its values on the axes
    request: Settings
    limits: list[str]  # flags for this start only


def split_axes(arguments: Sequence[str]) -> tuple[Axes, list[str]]:
    """The axes, and the other words. Each value is a word of its own, so it may hold commas or be a list."""
    axes: Axes = {}
    rest = []
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        flag, equals, attached = word.partition("=")
        if flag != "--vary":
            rest.append(word)
            continue
        words = [attached] if equals else []
        while pending and not pending[0].startswith("--"):
            words.append(pending.pop(0))
        key, values = _axis(words)
        if key in axes:
            raise InputError(f"--vary {key} is given twice; put all its values after one")
        axes[key] = values
    if (size := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"this grid has {size:,} points, and the limit is {MAX_POINTS:,}; vary fewer keys or values")
    return axes, rest


def _axis(words: list[str]) -> tuple[str, list[str]]:
    if len(words) < 2 or "=" in words[0]:
        raise InputError(
            f"--vary {shlex.join(words)[:200]} must be a key and then its values, with spaces between, "
            "as in: --vary schedule.max_lr 1e-3 3e-3"
        )
    name, *values = words
    if name == "backend":
        return name, [backend_named(value) for value in values]
    key = lookup(name)
    for value in values:
        try:
            key.parse(value)
        except InputError as error:
            raise InputError(f"{error}; --vary takes its values with spaces between") from None
    return key.name, values


def plan_grid(axes: Axes, flags: Sequence[str], backend: str | None, out: Path) -> list[GridRun]:
    """The last axis moves fastest. Points that come to the same config are one run."""
    base = parse_request(flags)
    if "run.dir" in axes or base.settings.get("run.dir"):
        raise InputError("a sweep names its run folders itself, under --out; drop run.dir")
    if fixed := [key for key in axes if key in base.flags or (key == "backend" and backend)]:
        raise InputError(f"{fixed[0]} is both varied and set; drop --{fixed[0]}, or its --vary")
    planned: dict[str, GridRun] = {}
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        try:
            one = _plan_point(values, flags, backend_named(values.get("backend", backend)), out)
        except InputError as error:
            raise InputError(f"at {_label(values)}: {error}") from None
        finally:
            load_plugins(())
        planned.setdefault(one.point.name, one)
    return list(planned.values())


def _label(values: dict[str, str]) -> str:
    return " ".join(f"{key}={shlex.quote(value)}" for key, value in values.items())


def _plan_point(values: dict[str, str], flags: Sequence[str], backend: str, out: Path) -> GridRun:
    request = parse_request([*flags, *(f"--{key}={value}" for key, value in values.items() if key != "backend")])
    load_plugins(request.settings.get("run.plugins", ()), backend)
    origin = _pinned_origin(request, backend)
    config = origin.config()
    asked = origin.request_again()

    identity = {key: value for key, value in recorded_settings(config).items() if key not in _LIMITS}
    identity |= {key: asked[key] for key in _LIMITS if key in values}
    point = Point(
        backend,
        {key: show(value) for key, value in identity.items() if value != KEYS[key].default},
        [f"--{key}=auto" for key, value in asked.items() if value is None and key not in (*_LIMITS, "run.dir")],
    )
    if read_status(out / point.name).get("state") != "finished":  # whose data may be gone by now
        _check(origin)
    limits = [f"--{key}={show(asked.get(key))}" for key in _LIMITS]  # also if auto, or a resume would keep the last
    return GridRun(point, _label(values), {key: value for key, value in asked.items() if key not in _LIMITS}, limits)


def _pinned_origin(request: Request, backend: str) -> Origin:
    """A run folder to start from stands for its newest checkpoint as of now, or later points could get a later one."""
    origin = find_origin(replace(request, dry_run=True), None, backend, None, manifest_only)
    if not (origin.stored and origin.stored.manifest):
        return origin
    key = "checkpoint.resume_from" if origin.kind == "branch" else "checkpoint.init_from"
    return replace(origin, asked=origin.asked | {key: str(origin.stored.path.resolve())})


def _check(origin: Origin) -> None:
    """All that needs no device."""
    config = config_for_job(origin, None, lambda: 0)
    check_frozen(config.model)
    is_branch = origin.kind == "branch"
    corpus = open_data(origin, config) if is_branch else _open_corpus(config.data, config.model.vocab_size)
    starting_state(origin, with_steps_of_epochs(origin, config, corpus), corpus, lambda _warning: None)

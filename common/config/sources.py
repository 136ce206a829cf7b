"""Settings in TOML files and presets, and how several sources of them combine."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from common.config.keys import Settings, parse_settings
from common.errors import InputError
from common.files import read_text, user_path

PRESET_FOLDER = Path(__file__).parents[2] / "configs"  # not by import, which would find the user's own configs/
MAX_FILE_MB = 1

# Pairs that say one thing in two ways. The first wins while it is set.
_EXCLUSIVE = {"schedule.min_lr": "schedule.min_lr_ratio", "schedule.decay_steps": "schedule.decay_fraction"}
ALTERNATIVES = _EXCLUSIVE | {"eval.tokens": "eval.batches"}


@dataclass(frozen=True)
class Request:
    """What a command line asks for."""

    config: str | None  # a preset's name or a file
    settings: Settings  # that file, with the flags on top
    dry_run: bool = False
    flags: Settings = field(default_factory=dict)  # alone


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.toml"))


def is_preset(name: str) -> bool:
    return not user_path(name).is_file() and name.replace("-", "_") in preset_names()


def read_config(name: str) -> Settings:
    """The settings in a TOML file, or in the preset of that name."""
    path = PRESET_FOLDER / f"{name.replace('-', '_')}.toml" if is_preset(name) else user_path(name)
    if not path.exists():
        raise InputError(f"--config {name} is neither a file nor a preset; the presets are {', '.join(preset_names())}")
    try:
        document = tomllib.loads(read_text(path, MAX_FILE_MB))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}; fix that line (text needs straight quotes)") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply or holds a huge number; write key = value under [section]") from None
    raw: dict[str, Any] = {}
    for section, content in document.items():
        if isinstance(content, dict):
            raw |= {f"{section}.{name}": value for name, value in content.items()}
        else:
            raw[section] = content
    try:
        return one_spelling(parse_settings(raw))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_toml(settings: Settings) -> str:
    """TOML has no null, so what is `auto` is left out."""
    sections: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        if value is not None:
            section, _, key = name.partition(".")
            sections.setdefault(section, {})[key] = value
    return tomli_w.dumps(sections)


def overlay(*layers: Settings) -> Settings:
    """Later layers win, also when they spell a setting the other way."""
    merged: Settings = {}
    for layer in layers:
        if "train.steps" in layer:  # a run records both: its epochs, and the steps that they came to
            merged.pop("train.epochs", None)
        for absolute, relative in ALTERNATIVES.items():
            if relative in layer:
                merged.pop(absolute, None)
            if layer.get(absolute) is not None:
                merged.pop(relative, None)
        merged |= layer
    return merged


def without(settings: Settings, names: Collection[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def without_shadowed(settings: Settings) -> Settings:
    """Drop each alternative that has no effect, so that the result can be read back as a config."""
    shadowed = {relative for absolute, relative in ALTERNATIVES.items() if settings.get(absolute) is not None}
    return {name: value for name, value in settings.items() if name not in shadowed}


def one_spelling(settings: Settings) -> Settings:
    for absolute, relative in _EXCLUSIVE.items():
        if settings.get(absolute) is not None and relative in settings:
            raise InputError(f"{absolute} and {relative} set the same thing; give only one")
    return settings

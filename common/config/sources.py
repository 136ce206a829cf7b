"""Where settings come from: flags, TOML files and presets."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.config.keys import Settings, lookup, parse_settings
from common.errors import InputError
from common.files import read_text, user_path

PRESET_FOLDER = Path(__file__).parents[2] / "configs"  # not by import, which would find the user's own configs/
MAX_FILE_MB = 1
_MAX_KEY_PARTS = 32  # the parser's time and memory grow with the square of this
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_KEY_PARTS}}}""")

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
    text = read_text(path, MAX_FILE_MB)
    if _LONG_KEY.search(text):
        raise InputError(f"{path} has a key of over {_MAX_KEY_PARTS} parts; write key = value under [section]")
    try:
        document = tomllib.loads(text)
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


def parse_request(arguments: Sequence[str]) -> Request:
    raw: dict[str, str] = {}
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        if not word.startswith("--"):
            raise InputError(f"unexpected argument {word!r}; write --section.key=VALUE, or --config {word} for a file")
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if not equals:
            if pending and not pending[0].startswith("--"):
                value = pending.pop(0)
            elif name == "dry_run" or (name != "config" and lookup(name).kind is bool):
                value = "true"
            else:
                raise InputError(f"--{name} needs a value; write --{name}=VALUE")
        raw[name] = value
    config, dry_run = raw.pop("config", None), raw.pop("dry_run", "false").lower()
    if not re.fullmatch("true|false", dry_run):
        raise InputError(f"--dry_run takes no value, but got {dry_run!r}; write --config {dry_run} for a file")
    flags = one_spelling(parse_settings(raw))
    if flags.get("train.epochs") and "train.steps" in flags:
        raise InputError("train.epochs and train.steps set the same thing; give only one")
    return Request(config, overlay(read_config(config) if config else {}, flags), dry_run == "true", flags)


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


def without_shadowed(settings: Settings) -> Settings:
    """Drop each alternative that has no effect, so that the result can be read back as a config."""
    shadowed = {relative for absolute, relative in ALTERNATIVES.items() if settings.get(absolute) is not None}
    return {name: value for name, value in settings.items() if name not in shadowed}


def one_spelling(settings: Settings) -> Settings:
    for absolute, relative in _EXCLUSIVE.items():
        if settings.get(absolute) is not None and relative in settings:
            raise InputError(f"{absolute} and {relative} set the same thing; give only one")
    return settings

"""A config that remembers what was asked for, since all else may still come from a checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from common.checkpoints.catalog import manifest_only
from common.config.checks import check_config
from common.config.keys import Settings, parse_settings, settings_of
from common.config.schema import Config
from common.config.sources import ALTERNATIVES, Request, one_spelling, overlay, read_config, without_shadowed
from common.files import user_path
from common.training.start.defaults import BATCH, Leeway
from common.training.start.find import find_origin


@dataclass(frozen=True, kw_only=True)
class _Loaded(Config):
    asked: Settings = field(repr=False, compare=False)
    as_loaded: Settings = field(repr=False, compare=False)  # to tell what `dataclasses.replace` has changed since
    has_usual_batch: bool = field(repr=False, compare=False)  # which follows the number of ranks


def load_config(name: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """A preset or a TOML file with dotted keys on top, as the trainer's `--config` and flags would give it.

    What neither sets comes from the checkpoint that the run starts from. With no name and no checkpoint, it comes
    from the `demo` preset.
    """
    source = None if name is None else os.fspath(name)
    flags = one_spelling(parse_settings(dict(overrides or {})))
    asked = overlay(read_config(source) if source else {}, flags)
    folder = user_path(asked["run.dir"]) if asked.get("run.dir") else None
    origin = find_origin(Request(source, asked, dry_run=True, flags=flags), folder, "", None, manifest_only)
    config = origin.config()
    check_config(config)
    asked, has_usual_batch = origin.request_again(), BATCH not in origin.settings
    return _Loaded(**vars(config), asked=asked, as_loaded=settings_of(config), has_usual_batch=has_usual_batch)


def on_ranks(config: Config, ranks: int) -> Config:
    """With the batch that `train` would give it in a job of that size."""
    if isinstance(config, _Loaded) and config.has_usual_batch and BATCH not in asked_settings(config):
        return Leeway({}, {}, {}, is_new=False).on_ranks(config, ranks)
    return config


def asked_settings(config: Config) -> Settings:
    now = settings_of(config)
    if not isinstance(config, _Loaded):
        return without_shadowed(now)
    changed = {name: value for name, value in now.items() if value != config.as_loaded[name]}
    # A key that another one shadows in this config must stay without effect.
    shadowed = {other for first, other in ALTERNATIVES.items() if now[first] is not None}
    return overlay(config.asked, parse_settings({name: changed[name] for name in changed.keys() - shadowed}))

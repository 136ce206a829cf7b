"""From settings to a checked `Config`."""

from dataclasses import fields, replace
from typing import Any, cast, get_args

from common.config.checks import check_config
from common.config.keys import Settings, parse_settings
from common.config.schema import Biased, Config, ModelConfig
from common.config.sources import overlay, read_config
from common.errors import InputError


def assemble(settings: Settings) -> Config:
    """Fill in the defaults and the model's implied sizes. Nothing is checked across keys."""
    sections = {}
    for section in fields(Config):
        prefix = f"{section.name}."
        values = {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
        sections[section.name] = cast(Any, section.type)(**values)
    freeze = tuple(name.strip() for entry in sections["train"].freeze for name in entry.split(","))
    model = _with_head_sizes(sections["model"])
    biases = tuple(group for group in get_args(Biased) if group in model.biases)
    sections["model"] = replace(model, lora=sections["lora"], freeze=freeze, biases=biases)
    return Config(**sections)


def load_config(name: str | None = None, overrides: dict[str, Any] | None = None) -> Config:
    """A preset or TOML file with dotted overrides, checked: `load_config("demo", {"parallel.cp": 1})`."""
    config = assemble(overlay(read_config(name) if name else {}, parse_settings(overrides or {})))
    check_config(config)
    return config


def _with_head_sizes(model: ModelConfig) -> ModelConfig:
    if not model.head_dim and model.d_model % model.n_heads:
        raise InputError(
            f"model.d_model={model.d_model} is not a multiple of model.n_heads={model.n_heads}; "
            "change one, or give model.head_dim"
        )
    return replace(
        model, head_dim=model.head_dim or model.d_model // model.n_heads, n_kv_heads=model.n_kv_heads or model.n_heads
    )

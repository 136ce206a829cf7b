"""Whether two models compute the same, however their keys spell it."""

from dataclasses import fields
from typing import Any

import numpy as np

from common.config.schema import ModelConfig
from common.model.layers import stock_kinds
from common.model.parts.delta_net import DeltaHeads

_NOT_ARCHITECTURE = ("lora", "freeze", "family", "init_std", "init_depth_scaling")
_OF_GROUPS = ("expert_groups", "groups_per_token")
_OF_ROUTING = ("experts_per_token", "normalize_choices", "routing", "routed_scale", *_OF_GROUPS)
_OF_EXPERTS = ("n_experts", "expert_hidden", "expert_layers", *_OF_ROUTING)
_OF_LATENTS = ("kv_latent", "q_latent", "value_dim")
_OF_ATTENTION = ("qk_norm", "qk_norm_across_heads", "attention_gate", "attention_scale", "rope_dim", "sinks")


def canonical_keys(model: ModelConfig) -> dict[str, Any]:
    """The keys that differ from their defaults, spelled so that models which compute the same are equal."""
    kinds = stock_kinds(model)
    attends = not all(kind.recurrent for kind in kinds)
    groups = {"experts" if kind.experts else "mlp" for kind in kinds} | ({"qkv", "wo"} if attends else set())
    scales_queries = model.attention_scale is not None and model.query_scale != 1
    values = {entry.name: getattr(model, entry.name) for entry in fields(model)} | {
        "biases": tuple(sorted(groups.intersection(model.biases))),
        # Families derive these two through a square root, so their last digits may differ.
        "attention_scale": np.float32(model.query_scale) if scales_queries else None,
        "embedding_scale": np.float32(model.embedding_scale),
        "windows": [kind.window for kind in kinds],
        "rope_layers": [kind.rope for kind in kinds],
        "expert_layers": [kind.experts for kind in kinds],
        "expert_hidden": model.expert_width,
        "rope_dim": 0 if model.rope_dim == model.head_dim else model.rope_dim,
        "value_dim": 0 if model.value_dim == model.head_dim else model.value_dim,
        "delta_layers": [kind.recurrent for kind in kinds],
        **{f"delta_{name}": size for name, size in DeltaHeads.of(model)._asdict().items()},
    }
    defaults = {entry.name: entry.default for entry in fields(model)}
    unused = [*_NOT_ARCHITECTURE, "ffn_hidden"]
    if not any(kind.experts for kind in kinds):
        unused += _OF_EXPERTS
    if not model.is_recurrent:
        unused += [name for name in values if name.startswith("delta_")]
    if not attends:
        unused += _OF_ATTENTION + _OF_LATENTS
    if model.groups_per_token == model.expert_groups:
        unused += _OF_GROUPS
    if model.activation != "clamped":
        unused.append("clamp_limit")
    if not any(kind.window and kind.rope for kind in kinds):
        unused.append("window_rope_theta")
    changed = {name: value for name, value in values.items() if name not in unused and value != defaults[name]}
    if not all(kind.experts for kind in kinds):
        changed["ffn_hidden"] = model.ffn_hidden  # last, so that a difference in the experts is named as that
    return changed

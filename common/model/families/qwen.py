"""Qwen2 always has biases on q, k and v. Qwen3 always has QK-norm, and may have experts."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.model.families import config_json
from common.model.families.base import ExpertFamily, Family
from common.model.families.config_json import ConfigJson, Content
from common.model.layers import stock_kinds


class Qwen2(Family):
    name = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        return settings | _read_windows(config, settings["model.n_layers"]) | {"model.biases": ["qkv"]}

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | _write_windows(model)


class Qwen3(Family):
    name = "qwen3"
    architecture = "Qwen3ForCausalLM"
    comes_in_fp8 = True
    defaults = Qwen2.defaults | {"head_dim": 128}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config) | config_json.read_biases(config, "attention_bias")
        return settings | _read_windows(config, settings["model.n_layers"]) | {"model.qk_norm": True}

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | config_json.write_biases(model, "attention_bias") | _write_windows(model)


class Qwen3Moe(ExpertFamily):
    name = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    comes_in_fp8 = True
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
    }
    modules = ExpertFamily.modules | {
        "router": ("mlp.gate",),
        "experts_gate_up": ("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"),
        "experts_down": ("mlp.experts.{expert}.down_proj",),
    }

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config) | config_json.read_biases(config, "attention_bias")
        settings |= config_json.read_one_window(config, switched=True)
        return with_experts(settings, config) | {"model.qk_norm": True}

    def write(self, model: ModelConfig) -> Content:
        attention = config_json.write_biases(model, "attention_bias") | config_json.write_window(model, switched=True)
        return super().write(model) | attention | write_experts(model)


def with_experts(settings: Settings, config: ConfigJson) -> Settings:
    step, dense = config.nonzero("decoder_sparse_step"), config["mlp_only_layers"] or ()
    has_experts = [(layer + 1) % step == 0 and layer not in dense for layer in range(settings["model.n_layers"])]
    return settings | {
        "model.n_experts": settings["model.n_experts"] if any(has_experts) else 0,
        "model.expert_hidden": config["moe_intermediate_size"],
        "model.expert_layers": config_json.pattern(has_experts, usual=True),
        "model.normalize_choices": bool(config["norm_topk_prob"]),
    }


def write_experts(model: ModelConfig) -> Content:
    return {
        "num_experts": model.n_experts,
        "moe_intermediate_size": model.expert_width,
        "num_experts_per_tok": model.experts_per_token,
        "norm_topk_prob": model.normalize_choices,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, kind in enumerate(stock_kinds(model)) if not kind.experts],
    }


def _read_windows(config: ConfigJson, count: int) -> Settings:
    first = config["max_window_layers"] if config["layer_types"] is None else 0
    return config_json.read_layer_types(config, [layer >= first for layer in range(count)], switched=True)


def _write_windows(model: ModelConfig) -> Content:
    """max_window_layers is all that a reader from before layer_types knows."""
    first = next((layer for layer, kind in enumerate(stock_kinds(model)) if kind.window), model.n_layers)
    windows = config_json.write_window(model, switched=True) | config_json.write_layer_types(model)
    return windows | {"max_window_layers": first}

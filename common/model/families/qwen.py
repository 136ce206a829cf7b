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
    always: ClassVar[Settings] = {"model.biases": ["qkv"]}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        first = config["max_window_layers"] if config["layer_types"] is None else 0
        slides = [layer >= first for layer in range(settings["model.n_layers"])]
        return settings | config_json.read_layer_types(config, slides, switched=True)

    def write(self, model: ModelConfig) -> Content:
        """max_window_layers is all that a reader from before layer_types knows."""
        first = next((layer for layer, kind in enumerate(stock_kinds(model)) if kind.window), model.n_layers)
        windows = config_json.write_window(model, switched=True) | config_json.write_layer_types(model)
        return super().write(model) | windows | {"max_window_layers": first}


class Qwen3(Qwen2):
    name = "qwen3"
    architecture = "Qwen3ForCausalLM"
    comes_in_fp8 = True
    defaults = Qwen2.defaults | {"head_dim": 128}
    always: ClassVar = {"model.qk_norm": True}
    bias_keys = ("attention_bias",)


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
    always = Qwen3.always
    bias_keys = Qwen3.bias_keys

    def read(self, config: ConfigJson) -> Settings:
        return with_experts(super().read(config) | config_json.read_one_window(config, switched=True), config)

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | config_json.write_window(model, switched=True) | write_experts(model)


def with_experts(settings: Settings, config: ConfigJson) -> Settings:
    step, dense = config.nonzero("decoder_sparse_step"), config["mlp_only_layers"] or ()
    has_experts = [(layer + 1) % step == 0 and layer not in dense for layer in range(settings["model.n_layers"])]
    return settings | {
        "model.n_experts": settings["model.n_experts"] if any(has_experts) else 0,
        "model.expert_layers": config_json.pattern(has_experts, usual=True),
        "model.normalize_choices": bool(config["norm_topk_prob"]),
    }


def write_experts(model: ModelConfig) -> Content:
    return {
        "norm_topk_prob": model.normalize_choices,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, kind in enumerate(stock_kinds(model)) if not kind.experts],
    }

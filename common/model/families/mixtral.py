"""Mixtral: a Mistral with experts in every layer."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.model.families import config_json
from common.model.families.base import ExpertFamily
from common.model.families.config_json import ConfigJson, Content


class Mixtral(ExpertFamily):
    name = "mixtral"
    architecture = "MixtralForCausalLM"
    count_key, width_key = "num_local_experts", "intermediate_size"
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    modules = ExpertFamily.modules | {
        "router": ("block_sparse_moe.gate",),
        "experts_gate_up": ("block_sparse_moe.experts.{expert}.w1", "block_sparse_moe.experts.{expert}.w3"),
        "experts_down": ("block_sparse_moe.experts.{expert}.w2",),
    }

    def read(self, config: ConfigJson) -> Settings:
        return super().read(config) | config_json.read_one_window(config)

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | config_json.write_window(model)

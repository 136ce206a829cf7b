"""Granite: a Llama with four multipliers. Granite 4's class also has Mamba layers and experts, which we lack."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.errors import InputError
from common.model.families.config_json import ConfigJson, Content
from common.model.families.llama import Llama
from common.model.layers import stock_kinds

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}


class Granite(Llama):
    name = "granite"
    architecture = "GraniteForCausalLM"
    defaults: ClassVar[Content] = dict.fromkeys(_MULTIPLIERS.values(), 1.0)

    def read(self, config: ConfigJson) -> Settings:
        return super().read(config) | {f"model.{ours}": config.nonzero(theirs) for ours, theirs in _MULTIPLIERS.items()}

    def write(self, model: ModelConfig) -> Content:
        multipliers = {theirs: getattr(model, ours) for ours, theirs in _MULTIPLIERS.items()}
        scale = model.attention_scale or (model.head_dim or 1) ** -0.5
        return super().write(model) | multipliers | {"attention_multiplier": scale}


class GraniteHybrid(Granite):
    name = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    defaults = Granite.defaults | {"num_local_experts": 8, "shared_intermediate_size": 1024}
    modules = Granite.modules | {"gate_up": ("shared_mlp.input_linear",), "down": ("shared_mlp.output_linear",)}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        if not set(config["layer_types"] or ["mamba"]) <= {"attention", "full_attention"}:
            raise InputError("it needs Mamba layers, which Twinring lacks")
        if config["num_local_experts"]:
            raise InputError("it has experts, which are not read for this family")
        config.require("normalization_function", None, "rmsnorm")
        config.require("position_embedding_type", None, "nope", "rope")
        config.ignore("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")
        config.ignore("mamba_n_heads", "mamba_d_head", "mamba_conv_bias", "mamba_proj_bias")
        return settings | {
            "model.ffn_hidden": config["shared_intermediate_size"],
            "model.biases": [group for group in settings["model.biases"] if group != "mlp"],
            "model.rope_layers": () if config["position_embedding_type"] == "rope" else (False,),
        }

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | {
            "layer_types": ["attention"] * model.n_layers,
            "position_embedding_type": "rope" if stock_kinds(model)[0].rope else "nope",
            "shared_intermediate_size": model.ffn_hidden,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,  # unused, but the class demands that it divide the width
        }

"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts that sigmoids choose by groups."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.model.families import config_json
from common.model.families.base import ExpertFamily, Family
from common.model.families.config_json import ConfigJson, Content
from common.model.families.tensors import NeverNarrowed, Tensor
from common.model.layers import stock_kinds
from common.model.parameters import Parameter
from common.model.parts.latent import value_size

_OF_ROUTING = {"expert_groups": "n_group", "groups_per_token": "topk_group", "routed_scale": "routed_scaling_factor"}
# transformers passes over these, and computes as the published values say.
_AS_PUBLISHED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_PREDICTION_LAYERS = "num_nextn_predict_layers"


class DeepseekV3(ExpertFamily):
    name = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    carried = "any layer for multi-token prediction"
    comes_in_fp8 = True
    count_key = "n_routed_experts"
    omitted = ("head_dim",)
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    modules = ExpertFamily.modules | {
        "latent_in": ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
        "queries": ("self_attn.q_proj",),
        "q_latent_norm": ("self_attn.q_a_layernorm",),
        "q_b": ("self_attn.q_b_proj",),
        "kv_latent_norm": ("self_attn.kv_a_layernorm",),
        "kv_b": ("self_attn.kv_b_proj",),
        "shared_gate_up": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        "shared_down": ("mlp.shared_experts.down_proj",),
    }
    projections = Family.projections | {
        "qkv": ("q",),
        "latent_in": ("q_a", "kv_a"),
        "q_b": ("q_b",),
        "kv_b": ("kv_b",),
        "shared_gate_up": ("shared_gate", "shared_up"),
        "shared_down": ("shared_down",),
    }

    def read(self, config: ConfigJson) -> Settings:
        settings, rotated = super().read(config), config["qk_rope_head_dim"]
        for name, value in _AS_PUBLISHED.items():
            config.require(name, None, value)
        config.require("rope_interleave", True)
        config.require("attention_bias", None, False)
        config.require("head_dim", None, rotated)  # which RoPE's tables go by
        config.ignore("qk_head_dim", _PREDICTION_LAYERS, "num_mtp_layers")
        config.ignore("auto_map")  # transformers has a class of its own, and takes that
        return settings | {
            **_read_experts(config, settings["model.n_layers"]),
            "model.head_dim": config["qk_nope_head_dim"] + rotated,
            "model.rope_dim": rotated,
            "model.value_dim": config.nonzero("v_head_dim"),
            "model.q_latent": config["q_lora_rank"] or 0,
            "model.kv_latent": config.nonzero("kv_lora_rank"),
        }

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | {
            "q_lora_rank": model.q_latent or None,
            "kv_lora_rank": model.kv_latent,
            "qk_nope_head_dim": model.head_dim - model.rope_dim,
            "qk_rope_head_dim": model.rope_dim,
            "v_head_dim": value_size(model),
            "first_k_dense_replace": sum(not kind.experts for kind in stock_kinds(model)),
            "n_shared_experts": model.shared_expert_hidden // model.expert_width,
            "norm_topk_prob": model.normalize_choices,
            **{theirs: getattr(model, ours) for ours, theirs in _OF_ROUTING.items()},
            **_AS_PUBLISHED,
        }

    def whole_config(self, text: Content, source: Content) -> Content:
        return text | {_PREDICTION_LAYERS: source.get(_PREDICTION_LAYERS, source.get("num_mtp_layers", 0))}

    def tensors(self, parameter: Parameter) -> list[Tensor]:
        layer = f"{self.layers}.{parameter.layer}"
        if parameter.leaf == "router_correction":
            return [NeverNarrowed(f"{layer}.mlp.gate.e_score_correction_bias", parameter.shape)]
        if parameter.projections == ("kv_a",):
            return [Tensor(f"{layer}.{self.adaptable()['kv_a']}.weight", parameter.shape)]
        return super().tensors(parameter)

    def carries(self, tensor: str, model: ModelConfig) -> bool:
        return tensor.startswith(f"{self.layers}.{model.n_layers}.")

    def lacks(self, model: ModelConfig) -> str | None:
        return Family.lacks(self, model) if model.kv_latent else "model.kv_latent"  # it may have no experts


def _read_experts(config: ConfigJson, layers: int) -> Settings:
    has_experts = [layer >= config["first_k_dense_replace"] for layer in range(layers)]
    settings = {f"model.{ours}": config[theirs] for ours, theirs in _OF_ROUTING.items()} | {
        "model.n_experts": config["num_local_experts"] or config["n_routed_experts"],
        "model.routing": "sigmoid",
        "model.expert_layers": config_json.pattern(has_experts, usual=True),
        "model.shared_expert_hidden": config["moe_intermediate_size"] * config["n_shared_experts"],
        "model.normalize_choices": bool(config["norm_topk_prob"]),
    }
    return settings if any(has_experts) else {"model.n_experts": 0, "model.expert_hidden": 0}

"""Qwen3-Next and Qwen3.5: Gated DeltaNet among gated attention. Qwen3.5 is published inside a vision model."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.families import config_json, qwen
from common.model.families.base import ExpertFamily, Family, Wrapper
from common.model.families.config_json import ConfigJson, Content
from common.model.families.tensors import Tensor
from common.model.layers import stock_kinds
from common.model.parameters import Parameter
from common.model.parts.delta_net import DeltaHeads

_LINEAR, _FULL = "linear_attention", "full_attention"
_HEADS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
}
_SHARE = "partial_rotary_factor"
_OF_IMAGES = ("mrope_section", "mrope_interleaved")  # they deal pairs to three axes, on which a text is at one place
_OF_SERVERS = ("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype", "attn_output_gate")
_OUTER, _INNER = "model.", "model.language_model."
_TEXT_MODULES = ("embed_tokens.", "layers.", "norm.")


class _Hybrid(Family):
    packing: str  # model.delta_packing
    carried = "any layer for multi-token prediction"
    comes_in_fp8 = True
    defaults: ClassVar[Content] = {
        "head_dim": 256,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        _SHARE: 0.25,
    }
    always: ClassVar = {"model.qk_norm": True, "model.attention_gate": True}
    bias_keys = ("attention_bias",)
    gains_less_one = True
    modules = ExpertFamily.modules | {
        "delta_norm": ("linear_attn.norm",),
        "delta_out": ("linear_attn.out_proj",),
        "shared_gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        "shared_down": ("mlp.shared_expert.down_proj",),
        "shared_share": ("mlp.shared_expert_gate",),
    }
    projections = Family.projections | {
        "delta_out": ("out",),
        "shared_gate_up": ("shared_gate", "shared_up"),
        "shared_down": ("shared_down",),
    }

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        config.require("attn_output_gate", None, True)
        config.require("output_gate_type", None, "swish", "silu")  # DeltaNet's
        config.ignore(*_OF_SERVERS)
        return settings | {
            **{f"model.delta_{ours}": config[theirs] for ours, theirs in _HEADS.items()},
            "model.delta_layers": config_json.pattern(_recurrent(config, settings["model.n_layers"]), usual=False),
            "model.delta_conv": config["linear_conv_kernel_dim"],
            "model.delta_packing": self.packing,
            "model.rope_dim": _rope_dim(config),
        }

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | {
            **{theirs: getattr(DeltaHeads.of(model), ours) for ours, theirs in _HEADS.items()},
            "layer_types": [_LINEAR if kind.recurrent else _FULL for kind in stock_kinds(model)],
            "linear_conv_kernel_dim": model.delta_conv,
            _SHARE: model.rope_dim / model.head_dim if model.rope_dim and model.head_dim else 1.0,
        }

    def read_rope(self, config: ConfigJson) -> Settings:
        return config_json.read_rope(config, ignored=(_SHARE, *_OF_IMAGES))

    def whole_config(self, text: Content, source: Content) -> Content:
        return _with_carried_keys(text, source)

    def tensors(self, parameter: Parameter) -> list[Tensor]:
        mixer = f"{self.layers}.{parameter.layer}.linear_attn"
        if parameter.leaf == "delta_conv":
            return [Tensor(f"{mixer}.conv1d.weight", (parameter.shape[0], 1, parameter.shape[1]))]
        if name := {"delta_log_rate": "A_log", "delta_step_bias": "dt_bias"}.get(parameter.leaf):
            return [Tensor(f"{mixer}.{name}", parameter.shape)]
        return super().tensors(parameter)

    def carries(self, tensor: str, model: ModelConfig) -> bool:
        return tensor.startswith("mtp.")


class Qwen3Next(_Hybrid, ExpertFamily):
    name = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    packing = "by_head"
    defaults = _Hybrid.defaults | {
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }
    modules = _Hybrid.modules | {"delta_in": ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")}
    projections = _Hybrid.projections | {"delta_in": ("in_qkvz", "in_ba")}

    def read(self, config: ConfigJson) -> Settings:
        return _with_shared_expert(qwen.with_experts(super().read(config), config), config)

    def write(self, model: ModelConfig) -> Content:
        shared = {"shared_expert_intermediate_size": model.shared_expert_hidden}
        return super().write(model) | qwen.write_experts(model) | shared

    def lacks(self, model: ModelConfig) -> str | None:
        return Family.lacks(self, model)  # it may have no experts


class Qwen35Text(_Hybrid):
    name = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    packing = "apart"
    defaults = _Hybrid.defaults | {"num_key_value_heads": 4}
    modules = _Hybrid.modules | {"delta_in": tuple(f"linear_attn.in_proj_{end}" for end in ("qkv", "z", "b", "a"))}
    projections = _Hybrid.projections | {"delta_in": ("in_qkv", "in_z", "in_b", "in_a")}

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        """Only transformers 5 has these classes, so in its layout."""
        scaling = config_json.write_rope(rope)["rope_scaling"] or {"rope_type": "default"}
        return {"rope_parameters": scaling | {"rope_theta": rope.theta, _SHARE: self.write(model)[_SHARE]}}

    def as_written(self, name: str) -> str:
        """transformers loads the text model from a vision model's names, and the reverse, and saves either."""
        short = name.removeprefix(_INNER).removeprefix(_OUTER)
        return self.layers.removesuffix("layers") + short if short.startswith(_TEXT_MODULES) else name


class Qwen35MoeText(Qwen35Text, ExpertFamily):
    name = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    defaults = _Hybrid.defaults | {"num_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 512}
    omitted = ("intermediate_size",)

    def read(self, config: ConfigJson) -> Settings:
        config.require("norm_topk_prob", None, True)
        config.require("decoder_sparse_step", None, 1)
        return _with_shared_expert(super().read(config) | {"model.ffn_hidden": config[self.width_key]}, config)

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | {"shared_expert_intermediate_size": model.shared_expert_hidden}

    def tensors(self, parameter: Parameter) -> list[Tensor]:
        """A layer's experts are published in one tensor, so the two forms change places."""
        return super().other_tensors(parameter) or super().tensors(parameter)

    def other_tensors(self, parameter: Parameter) -> list[Tensor]:
        return super().tensors(parameter) if parameter.experts else []


class Qwen35(Wrapper, Qwen35Text):
    name = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    text_type = Qwen35Text.name
    carried = "the vision tower (and any layer for multi-token prediction)"
    carried_modules = ("visual.", "mtp.")
    layers = f"{_INNER}layers"
    modules = Qwen35Text.modules | {"embed": (f"{_INNER}embed_tokens",), "final_norm": (f"{_INNER}norm",)}

    def whole_config(self, text: Content, source: Content) -> Content:
        return super().whole_config(_with_carried_keys(text, source.get("text_config") or {}), source)


class Qwen35Moe(Qwen35, Qwen35MoeText):
    name = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    text_type = Qwen35MoeText.name


def _recurrent(config: ConfigJson, count: int) -> list[bool]:
    if config["layer_types"] is None:
        return config_json.all_but_every(config.nonzero("full_attention_interval"), count)
    config.ignore("full_attention_interval")
    return config.layers_of_type(_LINEAR, count)


def _rope_dim(config: ConfigJson) -> int:
    share = (config["rope_scaling"] or config["rope_parameters"] or {}).get(_SHARE, config[_SHARE])
    if share in (None, 1):
        return 0
    if not (size := int(config.nonzero("head_dim") * share)):
        raise InputError(f"its {_SHARE}={share} rotates nothing")
    return size


def _with_shared_expert(settings: Settings, config: ConfigJson) -> Settings:
    width = config["shared_expert_intermediate_size"]
    shared = {"model.shared_expert_hidden": width, "model.shared_expert_gate": True}
    return settings | shared if settings["model.n_experts"] else settings


def _with_carried_keys(text: Content, source: Content) -> Content:
    """The source's keys that images, or a server's use of the carried layer, depend on."""
    text = text | {name: source[name] for name in _OF_SERVERS if name in source}
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    if "rope_parameters" in text:
        text["rope_parameters"] = text["rope_parameters"] | {name: rope[name] for name in _OF_IMAGES if name in rope}
    return text

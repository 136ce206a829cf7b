"""Gemma 3: four norms a block, with gains stored less 1. From 4B up it lies inside a vision model."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig, RopeConfig
from common.model.families import config_json
from common.model.families.base import Family, Wrapper
from common.model.families.config_json import ConfigJson, Content

_GELU = "gelu_pytorch_tanh"


class Gemma3Text(Family):
    name = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    defaults: ClassVar = {  # a published text_config leaves out all that equals these
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": _GELU,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    always: ClassVar = {"model.qk_norm": True, "model.norms": "both", "model.activation": "geglu"}
    bias_keys = ("attention_bias",)
    omitted = ("hidden_act",)
    gains_less_one = True
    modules = Family.modules | {"mlp_norm": ("pre_feedforward_layernorm",)}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        config.require("hidden_activation", _GELU)
        config.ignore("hidden_act")  # as the class does
        slides = config_json.all_but_every(config.nonzero("sliding_window_pattern"), settings["model.n_layers"])
        return settings | {
            **config_json.read_layer_types(config, slides),
            **config_json.read_window_rope(config, config["rope_local_base_freq"]),
            "model.embedding_scale": settings["model.d_model"] ** 0.5,
            "model.attention_scale": config.nonzero("query_pre_attn_scalar") ** -0.5,
        }

    def write(self, model: ModelConfig) -> Content:
        scalar = max(1, round(model.attention_scale**-2)) if model.attention_scale else model.head_dim
        return super().write(model) | {
            **config_json.write_windows_by_layer(model, self.defaults["sliding_window"]),
            "hidden_activation": _GELU,
            "query_pre_attn_scalar": scalar or 1,  # head_dim is 0 until the config is assembled
        }

    def read_rope(self, config: ConfigJson) -> Settings:
        return config_json.read_full_rope(config)

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        local = model.window_rope_theta or self.defaults["rope_local_base_freq"]
        return config_json.write_full_rope(rope) | {"rope_local_base_freq": local}


class Gemma3(Wrapper, Gemma3Text):
    name = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    text_type = Gemma3Text.name
    carried = "the vision tower"
    carried_modules = ("vision_tower.", "multi_modal_projector.")
    layers = "language_model.model.layers"
    modules = Gemma3Text.modules | {
        "embed": ("language_model.model.embed_tokens",),
        "final_norm": ("language_model.model.norm",),
        "head": ("language_model.lm_head",),
    }

    def as_written(self, name: str) -> str:
        """The published files keep the names from before transformers renamed the modules."""
        if name.startswith("lm_head"):
            return f"language_model.{name}"
        return name.replace("model.language_model.", "language_model.model.")

    def in_memory(self, name: str) -> str:
        return name.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")

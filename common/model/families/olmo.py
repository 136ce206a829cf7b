"""OLMo 2 norms each branch's output, and its queries and keys over all heads at once. OLMo 3 adds windows."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig, RopeConfig
from common.model.families import config_json
from common.model.families.base import Family
from common.model.families.config_json import ConfigJson, Content

_THETA = 5e5


class Olmo2(Family):
    name = "olmo2"
    architecture = "Olmo2ForCausalLM"
    defaults: ClassVar = {"rms_norm_eps": 1e-5}
    always: ClassVar = {"model.norms": "post", "model.qk_norm": True, "model.qk_norm_across_heads": True}
    bias_keys = ("attention_bias",)


class Olmo3(Olmo2):
    """transformers 4 gives rope_theta to all layers. 5 gives it to the full ones, and the default to the others."""

    name = "olmo3"
    architecture = "Olmo3ForCausalLM"
    defaults = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": _THETA}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        slides = config_json.all_but_every(4, settings["model.n_layers"])
        return settings | config_json.read_layer_types(config, slides) | config_json.read_window_rope(config, _THETA)

    def write(self, model: ModelConfig) -> Content:
        return super().write(model) | config_json.write_windows_by_layer(model, int(self.defaults["sliding_window"]))

    def read_rope(self, config: ConfigJson) -> Settings:
        return config_json.read_full_rope(config)

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        theta = model.window_rope_theta or _THETA
        by_type = {} if theta == rope.theta == _THETA else config_json.write_rope_by_layer_type(rope, theta)
        return config_json.write_full_rope(rope) | by_type

    def needs_transformers_5(self, model: ModelConfig, rope: RopeConfig) -> str | None:
        return "model.window_rope_theta" if any(model.windows) and model.window_rope_theta != rope.theta else None

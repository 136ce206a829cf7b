"""SmolLM3: a Llama in which some layers have no RoPE. Those are the ones with the window, unless layer_types says."""

from typing import ClassVar

from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.model.families import config_json
from common.model.families.config_json import ConfigJson, Content
from common.model.families.llama import Llama
from common.model.layers import stock_kinds


class SmolLM3(Llama):
    name = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    }

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        count = settings["model.n_layers"]
        if config["no_rope_layers"] is None:
            has_rope = config_json.all_but_every(config.nonzero("no_rope_layer_interval"), count)
        else:
            config.ignore("no_rope_layer_interval")
            has_rope = [bool(flag) for flag in config.by_layer("no_rope_layers", count)]  # 1 is RoPE, despite the name
        windows = config_json.read_layer_types(config, [not rope for rope in has_rope], switched=True)
        return settings | windows | {"model.rope_layers": config_json.pattern(has_rope, usual=True)}

    def write(self, model: ModelConfig) -> Content:
        windows = config_json.write_window(model, switched=True) | config_json.write_layer_types(model)
        return super().write(model) | windows | {"no_rope_layers": [int(kind.rope) for kind in stock_kinds(model)]}

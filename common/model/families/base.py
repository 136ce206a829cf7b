"""A family says how `transformers` spells a model: its config.json, and the tensors in its files."""

from itertools import cycle
from typing import ClassVar

import numpy as np

from common.config.keys import Settings, parse_settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.families import config_json
from common.model.families.config_json import ConfigJson, Content
from common.model.families.equivalence import canonical_keys
from common.model.families.tensors import GainLessOne, Tensor
from common.model.parameters import BIAS, Parameter

_SIZES = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_hidden": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_DERIVED = ("head_dim", "num_key_value_heads")  # from the other sizes, where they are null


class Family:
    """What all families have in common. Each overrides what it spells otherwise, or has besides."""

    name: str  # config.json's model_type
    architecture: str
    defaults: ClassVar[Content] = {}  # what transformers assumes where config.json is silent
    always: ClassVar[Settings] = {}  # what every model of the family has, so that config.json does not say
    bias_keys: tuple[str, ...] = ()  # of attention_bias and mlp_bias, those that its config.json has
    omitted: tuple[str, ...] = ()  # the plain model's keys that an export leaves out
    gains_less_one = False  # whether its files hold each gain less 1, for the norms that are in this class's `modules`
    carried = ""  # in words, what its files hold beside the model. That never trains, and an export has it unchanged
    comes_in_fp8 = False  # whether it is also published in block-scaled FP8
    layers = "model.layers"
    modules: ClassVar[dict[str, tuple[str, ...]]] = {  # by leaf, one for each of its projections
        "embed": ("model.embed_tokens",),
        "final_norm": ("model.norm",),
        "head": ("lm_head",),
        "attn_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "q_norm": ("self_attn.q_norm",),
        "k_norm": ("self_attn.k_norm",),
        "wo": ("self_attn.o_proj",),
        "attn_post_norm": ("post_attention_layernorm",),
        "mlp_norm": ("post_attention_layernorm",),  # a family that has both renames this one
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
        "mlp_post_norm": ("post_feedforward_layernorm",),
    }
    projections: ClassVar[dict[str, tuple[str, ...]]] = {  # by leaf, those that PEFT can adapt
        "qkv": ("q", "k", "v"),
        "wo": ("o",),
        "gate_up": ("gate", "up"),
        "down": ("down",),
    }

    def recognizes(self, content: Content) -> bool:
        return content.get("model_type") == self.name

    def text_config(self, content: Content) -> Content:
        """The part of config.json that `read` gets."""
        return content

    def whole_config(self, text: Content, source: Content) -> Content:
        """config.json, from what `write` gave and from that of the model whose other parts are carried."""
        return text

    def read(self, config: ConfigJson) -> Settings:
        """The `model` settings."""
        sizes = {name: config[name] for name in _SIZES.values()} | {name: config[name] or 0 for name in _DERIVED}
        if missing := [name for name, value in sizes.items() if value is None]:
            raise InputError(f"it lacks {missing[0]}")
        settings = {f"model.{ours}": sizes[theirs] for ours, theirs in _SIZES.items()}
        plain = {"model.family": self.name, "model.qk_norm": False, "model.rope_layers": (), "model.windows": ()}
        return parse_settings(settings | plain | config_json.read_biases(config, *self.bias_keys) | self.always)

    def write(self, model: ModelConfig) -> Content:
        """As much of the model as the family has keys for. `lacks` finds what that leaves out."""
        sizes = {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()}
        plain = {"architectures": [self.architecture], "model_type": self.name, **sizes, "hidden_act": "silu"}
        return config_json.without(plain, *self.omitted) | config_json.write_biases(model, *self.bias_keys)

    def read_rope(self, config: ConfigJson) -> Settings:
        return config_json.read_rope(config)

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        return config_json.write_rope(rope)

    def needs_transformers_5(self, model: ModelConfig, rope: RopeConfig) -> str | None:
        """A key of this model that transformers 4 would pass over, and so compute something else."""
        return None

    def tensors(self, parameter: Parameter) -> list[Tensor]:
        """Those that, one after another, make this parameter."""
        leaf = parameter.leaf.removesuffix(BIAS)
        prefix = "" if parameter.layer is None else f"{self.layers}.{parameter.layer}."
        suffix = "weight" if leaf == parameter.leaf else "bias"
        experts = range(parameter.experts or 1)
        modules = [module.format(expert=expert) for expert in experts for module in self.modules[leaf]]
        by_module = parameter.projection_rows if len(modules) > 1 else parameter.shape[:1]  # one stacks them, as we do
        form = GainLessOne if self.gains_less_one and leaf.endswith("_norm") and leaf in Family.modules else Tensor
        return [
            form(f"{prefix}{module}.{suffix}", (rows, *parameter.shape[1:]))
            for module, rows in zip(modules, by_module, strict=True)
        ]

    def other_tensors(self, parameter: Parameter) -> list[Tensor]:
        """A second form in which a file may hold the parameter. It is read, and never written."""
        return []

    def ignores(self, tensor: str) -> bool:
        """Whether a file may hold this tensor, though no parameter comes from it."""
        return tensor.endswith("rotary_emb.inv_freq")

    def carries(self, tensor: str, model: ModelConfig) -> bool:
        """Whether this tensor belongs to what is `carried`."""
        return False

    def as_written(self, name: str) -> str:
        """Our name for what a file may spell otherwise. A folder saved from the base model has no `model.`."""
        return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name

    def in_memory(self, name: str) -> str:
        """What transformers calls this module once it is loaded. PEFT goes by that."""
        return name

    def adaptable(self) -> dict[str, str]:
        """By projection, its module within a layer. Where the family stacks them too, several have the same."""
        return {
            projection: module
            for leaf, projections in self.projections.items()
            for projection, module in zip(projections, cycle(self.modules[leaf]))
        }

    def expert_rows(self, parameter: Parameter) -> np.ndarray:
        """An expert's rows, in the order that their outputs have in transformers."""
        return np.arange(parameter.shape[0] // parameter.experts)

    def lacks(self, model: ModelConfig) -> str | None:
        """A key of this model that does not come back from the family's config.json, if there is one."""
        content = self.write(model) | self.write_rope(model, RopeConfig())
        settings = parse_settings(self.read(ConfigJson(content, self.defaults)))
        wanted = canonical_keys(model)
        found = canonical_keys(ModelConfig(**{name.removeprefix("model."): value for name, value in settings.items()}))
        return next((f"model.{name}" for name in wanted | found if wanted.get(name) != found.get(name)), None)


class ExpertFamily(Family):
    count_key, width_key = "num_experts", "moe_intermediate_size"  # in config.json
    modules = Family.modules | {
        "router": ("mlp.gate",),
        "experts_gate_up": ("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"),
        "experts_down": ("mlp.experts.{expert}.down_proj",),
    }

    def read(self, config: ConfigJson) -> Settings:
        config.ignore("output_router_logits", "router_aux_loss_coef")  # of training, where loss.balance_weight decides
        local, count = config["num_local_experts"], config["num_experts"]  # transformers takes either
        return super().read(config) | {
            "model.n_experts": count if local is None else local,
            "model.experts_per_token": config["num_experts_per_tok"],
            "model.expert_hidden": config[self.width_key],
            "model.expert_layers": (),
            "model.normalize_choices": True,
        }

    def write(self, model: ModelConfig) -> Content:
        sizes = {self.count_key: model.n_experts, self.width_key: model.expert_width}
        return super().write(model) | sizes | {"num_experts_per_tok": model.experts_per_token}

    def other_tensors(self, parameter: Parameter) -> list[Tensor]:
        """With `save_original_format=False`, transformers 5 stores a layer's experts in one tensor, as we do."""
        mlp = f"{self.layers}.{parameter.layer}.mlp"
        if parameter.leaf == "router":
            return [Tensor(f"{mlp}.gate.weight", parameter.shape)]
        if parameter.experts:
            shape = (parameter.experts, parameter.shape[0] // parameter.experts, *parameter.shape[1:])
            return [Tensor(f"{mlp}.experts.{parameter.leaf.removeprefix('experts_')}_proj", shape)]
        return []

    def lacks(self, model: ModelConfig) -> str | None:
        return super().lacks(model) if model.n_experts else "model.n_experts"


class Wrapper(Family):
    """A text model inside a larger one, of which the rest is carried. List it before the text model's family."""

    text_type: str  # the model_type of its text_config
    carried_modules: tuple[str, ...]  # the beginnings of those tensors' names

    def text_config(self, content: Content) -> Content:
        ConfigJson(content, {}).refuse_unread()
        text = content.get("text_config") or {}
        if text.get("model_type", self.text_type) != self.text_type:
            raise InputError(f"the model_type of its text_config is {text['model_type']!r}")
        tied = (self.defaults | content).get("tie_word_embeddings", False)  # the head is the outer model's
        return text | {"tie_word_embeddings": bool(tied)}

    def whole_config(self, text: Content, source: Content) -> Content:
        outer = ("architectures", "model_type", "tie_word_embeddings", "dtype", "torch_dtype")
        shared = {name: value for name, value in text.items() if name in outer or name.endswith("_token_id")}
        inner = config_json.without(text, "architectures")
        return source | shared | {"text_config": inner | {"model_type": self.text_type}}

    def carries(self, tensor: str, model: ModelConfig) -> bool:
        return tensor.removeprefix("model.").startswith(self.carried_modules)

"""A family says how `transformers` spells a model: its config.json, and the tensors in its files."""

from dataclasses import fields
from itertools import cycle
from typing import Any, ClassVar

import numpy as np

from common.config.keys import Settings, parse_settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.families.config_json import ConfigJson, Content, read_rope, write_rope
from common.model.families.tensors import Tensor
from common.model.layers import stock_kinds
from common.model.parameters import BIAS, Parameter
from common.model.parts.delta_net import DeltaHeads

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
_NOT_ARCHITECTURE = ("lora", "freeze", "family", "init_std", "init_depth_scaling")
_OF_GROUPS = ("expert_groups", "groups_per_token")
_OF_ROUTING = ("experts_per_token", "normalize_choices", "routing", "routed_scale", *_OF_GROUPS)
_OF_EXPERTS = ("n_experts", "expert_hidden", "expert_layers", *_OF_ROUTING)
_OF_LATENTS = ("kv_latent", "q_latent", "value_dim")
_OF_ATTENTION = ("qk_norm", "qk_norm_across_heads", "attention_gate", "attention_scale", "rope_dim", "sinks")


class Family:
    """What all families have in common. Each overrides what it spells otherwise, or has besides."""

    name: str  # config.json's model_type
    architecture: str
    defaults: ClassVar[Content] = {}  # what transformers assumes where config.json is silent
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
        "mlp_norm": ("post_attention_layernorm",),
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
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
        plain = {"model.qk_norm": False, "model.biases": (), "model.rope_layers": (), "model.windows": ()}
        settings = {f"model.{ours}": sizes[theirs] for ours, theirs in _SIZES.items()}
        return parse_settings(settings | {"model.family": self.name} | plain)

    def write(self, model: ModelConfig) -> Content:
        """As much of the model as the family has keys for. `lacks` finds what that leaves out."""
        sizes = {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()}
        return {"architectures": [self.architecture], "model_type": self.name, **sizes, "hidden_act": "silu"}

    def read_rope(self, config: ConfigJson) -> Settings:
        return read_rope(config)

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        return write_rope(rope)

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
        return [
            Tensor(f"{prefix}{module}.{suffix}", (rows, *parameter.shape[1:]))
            for module, rows in zip(modules, parameter.projection_rows, strict=True)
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
        wanted = _architecture(model)
        found = _architecture(ModelConfig(**{name.removeprefix("model."): value for name, value in settings.items()}))
        return next((f"model.{name}" for name in wanted | found if wanted.get(name) != found.get(name)), None)


class ExpertFamily(Family):
    """Its `modules` have `router`, `experts_gate_up` and `experts_down`, with `{expert}` for an expert's number."""

    def read(self, config: ConfigJson) -> Settings:
        config.ignore("output_router_logits", "router_aux_loss_coef")  # of training, where loss.balance_weight decides
        local, count = config["num_local_experts"], config["num_experts"]  # transformers takes either
        return super().read(config) | {
            "model.n_experts": count if local is None else local,
            "model.experts_per_token": config["num_experts_per_tok"],
            "model.expert_layers": (),
            "model.normalize_choices": True,
        }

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
        inner = {name: value for name, value in text.items() if name != "architectures"}
        return source | shared | {"text_config": inner | {"model_type": self.text_type}}

    def carries(self, tensor: str, model: ModelConfig) -> bool:
        return tensor.removeprefix("model.").startswith(self.carried_modules)


def _architecture(model: ModelConfig) -> dict[str, Any]:
    """The keys that differ from their defaults, spelled so that models which compute the same are equal."""
    kinds = stock_kinds(model)
    attends = not all(kind.recurrent for kind in kinds)
    groups = {"experts" if kind.experts else "mlp" for kind in kinds} | ({"qkv", "wo"} if attends else set())
    values = {entry.name: getattr(model, entry.name) for entry in fields(model)} | {
        "biases": tuple(sorted(groups.intersection(model.biases))),
        # Families derive these two through a square root, so their last digits may differ.
        "attention_scale": None
        if model.attention_scale is None or model.query_scale == 1
        else np.float32(model.query_scale),
        "embedding_scale": np.float32(model.embedding_scale),
        "windows": [kind.window for kind in kinds],
        "rope_layers": [kind.rope for kind in kinds],
        "expert_layers": [kind.experts for kind in kinds],
        "expert_hidden": model.expert_width,
        "rope_dim": 0 if model.rope_dim == model.head_dim else model.rope_dim,
        "value_dim": 0 if model.value_dim == model.head_dim else model.value_dim,
        "delta_layers": [kind.recurrent for kind in kinds],
        **{f"delta_{name}": size for name, size in DeltaHeads.of(model)._asdict().items()},
    }
    defaults = {entry.name: entry.default for entry in fields(model)}
    unused = [*_NOT_ARCHITECTURE, "ffn_hidden"]
    if not any(kind.experts for kind in kinds):
        unused += _OF_EXPERTS
    if not model.is_recurrent:
        unused += [name for name in values if name.startswith("delta_")]
    if not attends:
        unused += _OF_ATTENTION + _OF_LATENTS
    if model.groups_per_token == model.expert_groups:
        unused += _OF_GROUPS
    if model.activation != "clamped":
        unused.append("clamp_limit")
    if not any(kind.window and kind.rope for kind in kinds):
        unused.append("window_rope_theta")
    changed = {name: value for name, value in values.items() if name not in unused and value != defaults[name]}
    if not all(kind.experts for kind in kinds):
        changed["ffn_hidden"] = model.ffn_hidden  # last, so that a difference in the experts is named as that
    return changed

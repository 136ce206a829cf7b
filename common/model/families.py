"""The families of `transformers` that a model can come from and export as. Each is a row of data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

from common.config.schema import Biased, ModelConfig
from common.errors import InputError
from common.model.layers import stock_kinds


@dataclass(frozen=True)
class Experts:
    """How a family spells its experts. None stands for a key that it lacks."""

    module: str
    projections: tuple[str, str, str]  # gate, up and down
    count_key: str
    width_key: str
    normalize_key: str | None = None  # without it, it always does
    has_dense_layers: bool = False


@dataclass(frozen=True)
class Family:
    name: str  # config.json's model_type
    architecture: str
    qk_norm: bool = False
    biases: tuple[Biased, ...] = ()  # those that it always has
    bias_keys: Mapping[str, tuple[Biased, ...]] = field(default_factory=dict)  # those that a key switches on
    # The layers that have the window, where no layer_types says. None: it has no windows.
    sliding: Literal["all", "from max_window_layers", "without RoPE"] | None = None
    has_layer_types: bool = False
    has_window_switch: bool = False  # sliding_window counts only under use_sliding_window
    has_layers_without_rope: bool = False
    experts: Experts | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes where config.json is silent

    def lacks(self, model: ModelConfig) -> str | None:
        """The key of this model that the family cannot express, if there is one."""
        kinds = stock_kinds(model)
        windows = {kind.window for kind in kinds}
        if model.qk_norm != self.qk_norm:
            return "model.qk_norm"
        if set(model.biases) not in self._bias_choices():
            return "model.biases"
        if not all(kind.rope for kind in kinds) and not self.has_layers_without_rope:
            return "model.rope_layers"
        if len(windows - {0}) > bool(self.sliding) or (len(windows) > 1 and not self.has_layer_types):
            return "model.windows"
        if bool(model.n_experts) != bool(self.experts):
            return "model.n_experts"
        if self.experts and not (model.normalize_choices or self.experts.normalize_key):
            return "model.normalize_choices"
        if self.experts and not (all(kind.experts for kind in kinds) or self.experts.has_dense_layers):
            return "model.expert_layers"
        return None

    def _bias_choices(self) -> list[set[Biased]]:
        switches = list(self.bias_keys.values())
        chosen = (some for count in range(len(switches) + 1) for some in combinations(switches, count))
        return [set(self.biases).union(*some) for some in chosen]


_ATTENTION_BIAS: dict[str, tuple[Biased, ...]] = {"attention_bias": ("qkv", "wo")}
_BOTH_BIASES: dict[str, tuple[Biased, ...]] = {**_ATTENTION_BIAS, "mlp_bias": ("mlp",)}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}

# A model exports as the first that can express it.
_ROWS = (
    Family("llama", "LlamaForCausalLM", bias_keys=_BOTH_BIASES),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        qk_norm=True,
        bias_keys=_ATTENTION_BIAS,
        sliding="from max_window_layers",
        has_layer_types=True,
        has_window_switch=True,
        defaults=_QWEN | {"head_dim": 128},
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        biases=("qkv",),
        sliding="from max_window_layers",
        has_layer_types=True,
        has_window_switch=True,
        defaults=_QWEN,
    ),
    Family("mistral", "MistralForCausalLM", sliding="all", defaults=_MISTRAL),
    Family("ministral", "MinistralForCausalLM", sliding="all", has_layer_types=True, defaults=_MISTRAL),
    Family(
        "smollm3",
        "SmolLM3ForCausalLM",
        bias_keys=_BOTH_BIASES,
        sliding="without RoPE",
        has_layer_types=True,
        has_window_switch=True,
        has_layers_without_rope=True,
        defaults={
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
        },
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        bias_keys=_ATTENTION_BIAS,
        sliding="all",
        has_window_switch=True,
        experts=Experts(
            "mlp",
            ("gate_proj", "up_proj", "down_proj"),
            "num_experts",
            "moe_intermediate_size",
            "norm_topk_prob",
            has_dense_layers=True,
        ),
        defaults={
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "decoder_sparse_step": 1,
        },
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        sliding="all",
        experts=Experts("block_sparse_moe", ("w1", "w3", "w2"), "num_local_experts", "intermediate_size"),
        defaults={
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
    ),
)
FAMILIES = {family.name: family for family in _ROWS}


def family_of(model: ModelConfig) -> Family | None:
    """`model.family` if that can express the model, or else the first that can."""
    in_order = sorted(FAMILIES.values(), key=lambda family: family.name != model.family)
    return next((family for family in in_order if not family.lacks(model)), None)


def check_family(model: ModelConfig) -> None:
    if model.family not in (None, *FAMILIES):
        raise InputError(f"model.family={model.family} must be auto or one of {', '.join(FAMILIES)}")

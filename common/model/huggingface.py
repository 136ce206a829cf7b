"""Our model in Hugging Face's terms, and back: tensor names and config.json."""

from dataclasses import fields
from typing import Any

from common.config.keys import Settings, parse_settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.lora import untuned
from common.model.parameters import Parameter, parameters
from common.model.rope import magnitude

_MODEL_KEYS = {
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
_ROPE_KEYS = {
    "none": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_context", "beta_fast", "beta_slow"),
    "llama3": ("factor", "original_context", "low_freq_factor", "high_freq_factor"),
}
_ROPE_NAMES = {"original_context": "original_max_position_embeddings"}
_MODULES = {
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
# Features that we do not have, each with the value that leaves it out.
_ABSENT = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "auto_map": None,
    "truncate": True,
    "mscale": None,
    "mscale_all_dim": None,
}


def tensor_shapes(parameter: Parameter, model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The Hugging Face tensors that, stacked by rows, make this parameter."""
    modules = _MODULES[parameter.leaf]
    rows = [parameter.shape[0] // len(modules)] * len(modules)
    if parameter.leaf == "qkv":
        rows = [heads * model.head_dim for heads in (model.n_heads, model.n_kv_heads, model.n_kv_heads)]
    prefix = "" if parameter.layer is None else f"model.layers.{parameter.layer}."
    return {f"{prefix}{name}.weight": (count, *parameter.shape[1:]) for name, count in zip(modules, rows, strict=True)}


def beyond_transformers(model: ModelConfig) -> str | None:
    """What a researcher has added to this model that neither Llama nor Qwen3 has, if anything."""
    for entry in fields(model):
        if (
            entry.name not in (*_MODEL_KEYS, "qk_norm", "lora", "freeze")
            and getattr(model, entry.name) != entry.default
        ):
            return f"model.{entry.name}={getattr(model, entry.name)}"
    return next(
        (f"the parameter {entry.leaf}" for entry in parameters(untuned(model)) if entry.leaf not in _MODULES), None
    )


def to_hf_config(model: ModelConfig, rope: RopeConfig, max_positions: int) -> dict[str, Any]:
    """In the layout that transformers 4 and 5 both read: 4 ignores `rope_parameters` without a word."""
    if addition := beyond_transformers(model):
        raise InputError(
            f"transformers' Llama and Qwen3 cannot represent {addition}, so there is no Hugging Face form; "
            "the checkpoint itself still works as init_from or resume_from on either backend"
        )
    scaling = {_ROPE_NAMES.get(name, name): getattr(rope, name) for name in _ROPE_KEYS[rope.scaling]}
    return {
        "architectures": ["Qwen3ForCausalLM" if model.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if model.qk_norm else "llama",
        **{theirs: getattr(model, ours) for ours, theirs in _MODEL_KEYS.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": max_positions,
        "rope_theta": rope.theta,
        "rope_scaling": {"rope_type": rope.scaling, **scaling} if scaling else None,
    }


def from_hf_config(content: dict[str, Any], origin: str) -> Settings:
    """The `model` and `rope` settings of a config.json. Whatever would compute differently here is refused."""
    try:
        return _settings(content)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"{origin} cannot be represented: {error}. Use a plain Llama or Qwen3 model") from None


def _settings(content: dict[str, Any]) -> Settings:
    kind = content.get("model_type")
    if kind not in ("llama", "qwen3"):
        raise InputError(f"its model_type is {kind!r}")
    rope = content.get("rope_scaling") or content.get("rope_parameters") or {}
    for name, harmless in _ABSENT.items():
        if (value := {**content, **rope}.get(name)) not in (None, harmless):
            raise InputError(f"it sets {name}={value!r}")
    if set(content.get("layer_types") or ()) - {"full_attention"}:
        raise InputError("its layer_types are not all full_attention")
    # What transformers assumes where the file is silent; 0 is derived from the other sizes.
    implied = {"head_dim": 128 if kind == "qwen3" else 0, "num_key_value_heads": 0, "rms_norm_eps": 1e-6}
    given = implied | {"tie_word_embeddings": False} | {name: v for name, v in content.items() if v is not None}
    if missing := [name for name in _MODEL_KEYS.values() if name not in given]:
        raise InputError(f"it lacks {missing[0]}")
    model = {f"model.{ours}": given[theirs] for ours, theirs in _MODEL_KEYS.items()}
    return parse_settings(model | {"model.qk_norm": kind == "qwen3"} | _rope_settings(rope, content))


def _rope_settings(rope: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    scaling = rope.get("rope_type", rope.get("type", "default")).replace("default", "none")
    if scaling not in _ROPE_KEYS:
        raise InputError(f"its RoPE type is {scaling!r}")
    given = {"original_max_position_embeddings": content.get("max_position_embeddings")} | rope
    if content.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = content["original_max_position_embeddings"]
    values = {name: v for name in _ROPE_KEYS[scaling] if (v := given.get(_ROPE_NAMES.get(name, name))) is not None}
    if scaling != "none" and "factor" not in values:
        raise InputError("its RoPE scaling has no factor")
    values |= {"scaling": scaling, "theta": rope.get("rope_theta") or content.get("rope_theta") or 10_000.0}
    stated = rope.get("attention_factor")
    if stated is not None and abs(stated - magnitude(RopeConfig(**values))) > 1e-6:
        raise InputError(f"it sets attention_factor={stated!r}")
    return {f"rope.{name}": value for name, value in values.items()}

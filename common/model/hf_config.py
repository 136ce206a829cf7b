"""Reads a config.json as `transformers` does. Whatever would compute differently here is refused by name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from common.config.keys import Settings, parse_settings
from common.config.schema import RopeConfig
from common.errors import InputError
from common.model.families import FAMILIES, Family
from common.model.rope import magnitude

Content = dict[str, Any]

MODEL_KEYS = {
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
_YARN = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate")
ROPE_KEYS = {
    "none": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_context", *_YARN),
    "llama3": ("factor", "original_context", "low_freq_factor", "high_freq_factor"),
}
ROPE_NAMES = {"original_context": "original_max_position_embeddings"}
LAYER_TYPES = ("full_attention", "sliding_attention")

_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10_000.0}
_EXPERT_COUNTS = ("num_local_experts", "num_experts")  # transformers takes either for both families
_DERIVED = ("head_dim", "num_key_value_heads")  # from the other sizes, where they are null
# Features that we do not have, each with the values that leave it out.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "position_embedding_type": ("rope", "rotary"),
}
# Published files carry many keys that nothing reads, such as a converter's version. So of the keys that we do not read,
# those are refused that are switched on and whose name speaks of the arithmetic.
_ARITHMETIC = re.compile(
    "attention|attn|window|rope|rotary|alibi|position|norm|bias|softcap|logit|multiplier|scal|clip|drop|jitter|"
    "(^|_)act|residual|layer|head|expert|moe|router|quantiz|compression|spars|auto_map"
)
_HARMLESS = (
    *("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings", "original_max_position_embeddings"),
    *("attention_bias", "mlp_bias"),  # where a family has no such key, the tensors that are stored show any conflict
    *("max_window_layers", "attn_implementation", "output_attentions", "num_logits_to_keep", "logits_to_keep"),
)
_HARMLESS_IN_ROPE = ("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "finetuned")


def from_hf_config(content: Content, origin: str) -> Settings:
    """The `model` and `rope` settings."""
    try:
        return _settings(content)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(
            f"{origin} cannot be represented: {error}. Use a plain model of one of these types: {', '.join(FAMILIES)}"
        ) from None


def _settings(content: Content) -> Settings:
    family = _family(content)
    given = _DEFAULTS | dict(family.defaults) | content
    given |= {name: given.get(name) or 0 for name in _DERIVED}
    if missing := [name for name in MODEL_KEYS.values() if given.get(name) is None]:
        raise InputError(f"it lacks {missing[0]}")
    _refuse_unread(content, family)
    sizes = parse_settings({f"model.{ours}": given[theirs] for ours, theirs in MODEL_KEYS.items()})
    rope_layers = _rope_layers(given, family, sizes["model.n_layers"])
    switched_on = [group for name, groups in family.bias_keys.items() if given.get(name) for group in groups]
    rest = {
        "model.family": family.name,
        "model.qk_norm": family.qk_norm,
        "model.biases": [*family.biases, *switched_on],
        "model.rope_layers": _pattern(rope_layers, usual=True),
        "model.windows": _pattern(_windows(given, family, rope_layers), usual=0),
    }
    return sizes | parse_settings(rest | _experts(given, content, family) | _rope(given))


def _family(content: Content) -> Family:
    name = content.get("model_type")
    if name == "mistral" and "layer_types" in content:  # transformers' own rule
        name = "ministral"
    if name not in FAMILIES:
        raise InputError(f"its model_type is {name!r}")
    return FAMILIES[name]


def _refuse_unread(content: Content, family: Family) -> None:
    read = {*MODEL_KEYS.values(), *_HARMLESS}
    if family.sliding or content.get("use_sliding_window") is False:
        read.add("sliding_window")
    if family.has_window_switch:
        read.add("use_sliding_window")
    if family.has_layer_types or set(content.get("layer_types") or ()) == {LAYER_TYPES[0]}:
        read.add("layer_types")
    if family.has_layers_without_rope:
        read |= {"no_rope_layers", "no_rope_layer_interval"}
    if family.experts:
        read |= {*_EXPERT_COUNTS, "num_experts_per_tok", family.experts.width_key, family.experts.normalize_key or ""}
        read |= {"output_router_logits", "router_aux_loss_coef"}  # of training, where loss.balance_weight decides
    if family.experts and family.experts.has_dense_layers:
        read |= {"decoder_sparse_step", "mlp_only_layers"}
    for name, value in content.items():
        if name not in read and not name.startswith("_") and (name in _NEUTRAL or _ARITHMETIC.search(name)):
            _require_off(name, value)


def _require_off(name: str, value: Any) -> None:
    is_off = value in (None, *_NEUTRAL[name]) if name in _NEUTRAL else not value
    if not is_off:
        raise InputError(f"it sets {name}={value!r:.100}")


def _rope_layers(given: Content, family: Family, count: int) -> list[bool]:
    if not family.has_layers_without_rope:
        return [True] * count
    if given.get("no_rope_layers") is not None:
        return [bool(flag) for flag in _by_layer(given, "no_rope_layers", count)]  # 1 means RoPE, despite the name
    if not (interval := given["no_rope_layer_interval"]):
        raise InputError(f"it sets no_rope_layer_interval={interval!r}")
    return [(layer + 1) % interval != 0 for layer in range(count)]


def _windows(given: Content, family: Family, rope_layers: list[bool]) -> list[int]:
    count = len(rope_layers)
    is_on = family.sliding and (given.get("use_sliding_window") or not family.has_window_switch)
    window = given.get("sliding_window") if is_on else None
    if window is not None and window < 1:
        raise InputError(f"it sets sliding_window={window!r}")
    if family.has_layer_types and given.get("layer_types") is not None:
        types = _by_layer(given, "layer_types", count)
        if unknown := [name for name in types if name not in LAYER_TYPES]:
            raise InputError(f"its layer_types has {unknown[0]!r}")
        slides = [name == LAYER_TYPES[1] for name in types]
        if any(slides) and window is None:
            raise InputError("its layer_types has sliding_attention, but sliding_window or use_sliding_window is off")
    elif family.sliding == "from max_window_layers":
        slides = [layer >= given["max_window_layers"] for layer in range(count)]
    elif family.sliding == "without RoPE":
        slides = [not rope for rope in rope_layers]
    else:
        slides = [True] * count
    return [window if window and layer_slides else 0 for layer_slides in slides]


def _experts(given: Content, content: Content, family: Family) -> dict[str, Any]:
    if not (experts := family.experts):
        return {}
    layers = [True] * int(given["num_hidden_layers"])
    if experts.has_dense_layers:
        if not (step := given["decoder_sparse_step"]):
            raise InputError(f"it sets decoder_sparse_step={step!r}")
        dense = given.get("mlp_only_layers") or ()
        layers = [(layer + 1) % step == 0 and layer not in dense for layer in range(len(layers))]
    count = next((content[name] for name in _EXPERT_COUNTS if name in content), given[experts.count_key])
    return {
        "model.n_experts": count if any(layers) else 0,
        "model.experts_per_token": given["num_experts_per_tok"],
        "model.expert_hidden": given[experts.width_key],
        "model.expert_layers": _pattern(layers, usual=True),
        "model.normalize_choices": bool(given.get(experts.normalize_key)) if experts.normalize_key else True,
    }


def _by_layer(given: Content, name: str, count: int) -> list[Any]:
    if len(given[name]) < count:
        raise InputError(f"its {name} has {len(given[name])} entries for {count} layers")
    return given[name][:count]


def _pattern(by_layer: Sequence[Any], usual: Any) -> Sequence[Any]:
    """The shortest list that, repeated, gives these."""
    if all(value == usual for value in by_layer):
        return ()
    return next(by_layer[:size] for size in range(1, len(by_layer) + 1) if by_layer[size:] == by_layer[:-size])


def _rope(given: Content) -> dict[str, Any]:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")).replace("default", "none")
    if scaling not in ROPE_KEYS:
        raise InputError(f"its RoPE type is {scaling!r}")
    for name in rope.keys() - {*ROPE_KEYS[scaling], *_HARMLESS_IN_ROPE}:
        _require_off(name, rope[name])
    stated = {"original_max_position_embeddings": given.get("max_position_embeddings")} | rope
    if given.get("original_max_position_embeddings"):
        stated["original_max_position_embeddings"] = given["original_max_position_embeddings"]
    values: Content = {name: stated.get(ROPE_NAMES.get(name, name)) for name in ROPE_KEYS[scaling]}
    values = {name: value for name, value in values.items() if value is not None}
    if scaling != "none" and "factor" not in values:
        raise InputError("its RoPE scaling has no factor")
    values |= {"scaling": scaling, "theta": rope.get("rope_theta") or given["rope_theta"] or _DEFAULTS["rope_theta"]}
    # A factor that is the usual one anyway is left to follow a later change of rope.factor.
    if scaling == "yarn" and values["factor"] >= 1:
        usual = magnitude(replace(RopeConfig(**values), attention_factor=None))
        if abs(values.get("attention_factor", usual) - usual) < 1e-6:
            values.pop("attention_factor", None)
    return {f"rope.{name}": value for name, value in values.items()}

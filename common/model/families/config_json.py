"""Reads a config.json as `transformers` does, and spells the keys that several families have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from common.config.keys import Settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.layers import stock_kinds
from common.model.rope import magnitude
from common.wording import count_of

Content = dict[str, Any]

_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10_000.0}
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
    *("attention_bias", "mlp_bias"),  # where a family has no such key, the tensors that are stored show any conflict
    *("max_window_layers", "attn_implementation", "output_attentions", "num_logits_to_keep", "logits_to_keep"),
)
_BIASES = {"attention_bias": ("qkv", "wo"), "mlp_bias": ("mlp",)}
_FULL, _SLIDING = "full_attention", "sliding_attention"

_ORIGINAL = "original_max_position_embeddings"  # our rope.original_context
_WRITTEN_ONLY_IF_SET = ("attention_factor", "mscale", "mscale_all_dim", "truncate")
_ROPE_KEYS = {
    "none": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_context", "beta_fast", "beta_slow", *_WRITTEN_ONLY_IF_SET),
    "llama3": ("factor", "original_context", "low_freq_factor", "high_freq_factor"),
}
_HARMLESS_IN_ROPE = ("rope_type", "type", "rope_theta", "factor", _ORIGINAL, "finetuned")


class ConfigJson:
    """Remembers which keys were read, so that no other key changes the result unnoticed."""

    def __init__(self, content: Content, defaults: Mapping[str, Any]) -> None:
        self._content = content
        self._values = {**_DEFAULTS, **defaults, **content}
        self._read = set(_HARMLESS)

    def __getitem__(self, name: str) -> Any:
        """None if neither the file nor the defaults have it."""
        self._read.add(name)
        return self._values.get(name)

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def require(self, name: str, *allowed: Any) -> None:
        if self[name] not in allowed:
            raise InputError(f"it sets {name}={self[name]!r:.100}")

    def nonzero(self, name: str) -> Any:
        if not self[name]:
            raise InputError(f"it sets {name}={self[name]!r}")
        return self[name]

    def by_layer(self, name: str, count: int) -> list[Any]:
        if len(self[name]) < count:
            raise InputError(f"its {name} has {count_of(len(self[name]), 'entry')} for {count_of(count, 'layer')}")
        return self[name][:count]

    def layers_of_type(self, name: str, count: int) -> list[bool]:
        """By layer, whether layer_types says that. All others must have full attention."""
        types = self.by_layer("layer_types", count)
        if unknown := [one for one in types if one not in (name, _FULL)]:
            raise InputError(f"its layer_types has {unknown[0]!r}")
        return [one == name for one in types]

    def refuse_unread(self) -> None:
        if "quantization_config" not in self._read and self["quantization_config"]:
            raise InputError("it has a quantization_config, and only its unquantised release can be read")
        if self._content.get("use_sliding_window") is False:
            self.ignore("sliding_window")
        if set(self._content.get("layer_types") or ()) == {_FULL}:
            self.ignore("layer_types")
        for name, value in self._content.items():
            if name not in self._read and not name.startswith("_") and (name in _NEUTRAL or _ARITHMETIC.search(name)):
                _require_off(name, value)


def _require_off(name: str, value: Any) -> None:
    is_off = value in (None, *_NEUTRAL[name]) if name in _NEUTRAL else not value
    if not is_off:
        raise InputError(f"it sets {name}={value!r:.100}")


def fp8_block(content: Content) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the weights are in block-scaled FP8."""
    packing = content.get("quantization_config")
    if not isinstance(packing, dict) or packing.get("quant_method") != "fp8":
        return None
    match packing.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    return None


def without(content: Content, *names: str) -> Content:
    return {name: value for name, value in content.items() if name not in names}


def all_but_every(period: int, count: int) -> list[bool]:
    """By layer; the last of each period is the exception."""
    return [(layer + 1) % period != 0 for layer in range(count)]


def pattern(by_layer: Sequence[Any], usual: Any) -> Sequence[Any]:
    """The shortest list that, repeated, gives these."""
    if all(value == usual for value in by_layer):
        return ()
    return next(by_layer[:size] for size in range(1, len(by_layer) + 1) if by_layer[size:] == by_layer[:-size])


def read_biases(config: ConfigJson, *keys: str) -> Settings:
    return {"model.biases": [group for key in keys if config[key] for group in _BIASES[key]]}


def write_biases(model: ModelConfig, *keys: str) -> Content:
    return {key: _BIASES[key][0] in model.biases for key in keys}


def _read_window(config: ConfigJson, switched: bool) -> int:
    """0 if there is none. `switched`: it counts only under use_sliding_window."""
    window = config["sliding_window"]
    if (switched and not config["use_sliding_window"]) or window is None:
        return 0
    if window < 1:
        raise InputError(f"it sets sliding_window={window!r}")
    return window


def read_one_window(config: ConfigJson, switched: bool = False) -> Settings:
    """In all layers, or in none."""
    return {"model.windows": pattern([_read_window(config, switched)], usual=0)}


def write_window(model: ModelConfig, switched: bool = False) -> Content:
    window = max(kind.window for kind in stock_kinds(model))
    return {"sliding_window": window or None} | ({"use_sliding_window": window > 0} if switched else {})


def read_layer_types(config: ConfigJson, slides: Sequence[bool], switched: bool = False) -> Settings:
    """`slides` says which layers have the window where the file has no layer_types."""
    window = _read_window(config, switched)
    if config["layer_types"] is not None:
        slides = config.layers_of_type(_SLIDING, len(slides))
        if any(slides) and not window:
            raise InputError("its layer_types has sliding_attention, but sliding_window or use_sliding_window is off")
    return {"model.windows": pattern([window if layer_slides else 0 for layer_slides in slides], usual=0)}


def write_layer_types(model: ModelConfig) -> Content:
    return {"layer_types": [_SLIDING if kind.window else _FULL for kind in stock_kinds(model)]}


def write_windows_by_layer(model: ModelConfig, unused: int) -> Content:
    """For a class that builds the window's mask even if no layer takes it, and so needs some size."""
    return write_layer_types(model) | {"sliding_window": write_window(model)["sliding_window"] or unused}


def read_rope(config: ConfigJson, usual: Content | None = None, ignored: Sequence[str] = ()) -> Settings:
    """`usual` is the family's scaling where the file has none. The family answers for its `ignored` keys."""
    config.ignore("rope_parameters")  # rope_scaling outranks it
    rope = config["rope_scaling"] or config["rope_parameters"] or usual or {}
    return _read_one_rope(config, without(rope, *ignored))


def read_full_rope(config: ConfigJson) -> Settings:
    """That of the full-attention layers, in a family that has a RoPE for each type of layer."""
    scaling = config["rope_scaling"] or {}
    if "type" in scaling and "rope_type" not in scaling:
        raise InputError("its rope_scaling has type, which only transformers 4 follows here; rename that to rope_type")
    settings = _read_one_rope(config, _rope_of(config, _FULL) | scaling)
    if settings.get("rope.truncate") is False:
        raise InputError("its RoPE sets truncate=False, which only transformers 4 follows here")
    return settings


def write_full_rope(rope: RopeConfig) -> Content:
    if rope.scaling == "yarn" and not rope.truncate:
        raise InputError("transformers 5 ignores rope.truncate=false in this model's family; drop that key")
    return write_rope(rope)


def read_window_rope(config: ConfigJson, theta: float) -> Settings:
    """That of the windowed layers in such a family. `theta` is their base unless rope_parameters has one."""
    rope = _read_one_rope(config, {"rope_theta": theta} | _rope_of(config, _SLIDING))
    if rope["rope.scaling"] != "none":
        raise InputError(f"it stretches the RoPE of its sliding_attention layers by {rope['rope.scaling']}")
    return {"model.window_rope_theta": rope["rope.theta"]}


def write_rope_by_layer_type(rope: RopeConfig, window_theta: float) -> Content:
    """Only transformers 5 reads it."""
    plain = {"rope_type": "default"}
    full = (write_rope(rope)["rope_scaling"] or plain) | {"rope_theta": rope.theta}
    return {"rope_parameters": {_FULL: full, _SLIDING: plain | {"rope_theta": window_theta}}}


def _rope_of(config: ConfigJson, layer_type: str) -> Content:
    by_type = config["rope_parameters"] or {}
    if unknown := by_type.keys() - {_FULL, _SLIDING}:
        raise InputError(f"its rope_parameters has {min(unknown)!r}, which is no type of layer")
    return by_type.get(layer_type) or {}


def _read_one_rope(config: ConfigJson, rope: Content) -> Settings:
    config.ignore("rope_theta", "max_position_embeddings")  # others may outrank them
    scaling = str(rope.get("rope_type", rope.get("type", "default"))).replace("default", "none")
    if scaling not in _ROPE_KEYS:
        raise InputError(f"its RoPE type is {scaling!r}")
    for name in rope.keys() - {*_ROPE_KEYS[scaling], *_HARMLESS_IN_ROPE}:
        _require_off(name, rope[name])
    stated = rope | {"original_context": config[_ORIGINAL] or rope.get(_ORIGINAL, config["max_position_embeddings"])}
    values = {name: stated[name] for name in _ROPE_KEYS[scaling] if stated.get(name) is not None}
    if scaling != "none" and "factor" not in values:
        raise InputError("its RoPE scaling has no factor")
    values |= {"scaling": scaling, "theta": rope.get("rope_theta") or config["rope_theta"] or _DEFAULTS["rope_theta"]}
    # A factor that is the usual one anyway is left to follow a later change of rope.factor.
    if scaling == "yarn" and values["factor"] >= 1:
        usual = magnitude(replace(RopeConfig(**values), attention_factor=None))
        if abs(values.get("attention_factor", usual) - usual) < 1e-6:
            values.pop("attention_factor", None)
    return {f"rope.{name}": value for name, value in values.items()}


def write_rope(rope: RopeConfig) -> Content:
    """In the layout that transformers 4 and 5 both read: 4 ignores `rope_parameters` without a word."""
    scaling: Content = {"rope_type": rope.scaling}
    for name in _ROPE_KEYS[rope.scaling]:
        if name not in _WRITTEN_ONLY_IF_SET or getattr(rope, name) != getattr(RopeConfig, name):
            scaling[_ORIGINAL if name == "original_context" else name] = getattr(rope, name)
    return {"rope_theta": rope.theta, "rope_scaling": None if rope.scaling == "none" else scaling}

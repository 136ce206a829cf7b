"""The families of `transformers` that a model can come from and export as. docs/models.md shows how to add one."""

from dataclasses import fields

from common.config.keys import Settings, parse_settings, show
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.families import (
    deepseek,
    gemma,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    olmo,
    qwen,
    qwen_hybrid,
    smollm,
)
from common.model.families.base import Family
from common.model.families.config_json import ConfigJson, Content, fp8_block, without
from common.model.families.unknown import what_it_needs
from common.model.lora import untuned
from common.model.table import parameters, stock_parameters

# A model exports as the first that can express it.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        llama.Llama(),
        qwen.Qwen3(),
        qwen.Qwen2(),
        mistral.Mistral(),
        mistral.Ministral(),
        smollm.SmolLM3(),
        qwen.Qwen3Moe(),
        mixtral.Mixtral(),
        gemma.Gemma3Text(),
        gemma.Gemma3(),
        olmo.Olmo2(),
        olmo.Olmo3(),
        granite.Granite(),
        granite.GraniteHybrid(),
        gpt_oss.GptOss(),
        qwen_hybrid.Qwen35Text(),
        qwen_hybrid.Qwen35MoeText(),
        qwen_hybrid.Qwen3Next(),
        qwen_hybrid.Qwen35(),
        qwen_hybrid.Qwen35Moe(),
        deepseek.DeepseekV3(),
    )
}


def check_family(model: ModelConfig, rope: RopeConfig) -> None:
    if model.family not in (None, *FAMILIES):
        raise InputError(f"model.family={model.family} must be auto or one of {', '.join(FAMILIES)}")
    if model.family and (family := family_of(model)):
        family.write_rope(model, rope)  # what it refuses is refused now, and not after the training


def family_of(model: ModelConfig) -> Family | None:
    """`model.family` if that can express the model, or else the first that can."""
    in_order = sorted(FAMILIES.values(), key=lambda family: family.name != model.family)
    return next((family for family in in_order if not family.lacks(model)), None)


def require_family(model: ModelConfig) -> Family:
    if not (family := family_of(model)):
        raise _no_form(model)
    return family


def beyond_transformers(model: ModelConfig) -> str | None:
    """What this model has that no family has, if anything."""
    if family_of(model) is None:
        lacking = {family.lacks(model) for family in FAMILIES.values()}
        changed = [entry.name for entry in fields(model) if getattr(model, entry.name) != entry.default]
        named = [name for name in changed if f"model.{name}" in lacking]
        return " with ".join(f"model.{name}={show(getattr(model, name))}" for name in named)
    stock = {entry.leaf for entry in stock_parameters(model)}
    added = [entry.leaf for entry in parameters(untuned(model)) if entry.leaf not in stock]
    return f"the parameter {added[0]}" if added else None


def from_hf_config(content: Content, origin: str) -> Settings:
    """The `model` and `rope` settings. Whatever would compute differently here is refused by name."""
    try:
        if not (family := _recognized(content)):
            raise InputError(f"its model_type is {content.get('model_type')!r}, and {what_it_needs(content)}")
        if family.comes_in_fp8 and fp8_block(content):
            content = without(content, "quantization_config")
        config = ConfigJson(family.text_config(content), family.defaults)
        settings = family.read(config) | family.read_rope(config)
        config.refuse_unread()
        return parse_settings(settings)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(
            f"{origin} cannot be represented: {error}. Use a plain model of one of these types: {', '.join(FAMILIES)}"
        ) from None


def about_the_text_model(content: Content) -> Content:
    """The keys of a config.json, over those of any text_config in it, over the family's defaults."""
    family, text = _recognized(content), content.get("text_config")
    stated = {name: value for name, value in content.items() if value is not None}
    return (family.defaults if family else {}) | (text if isinstance(text, dict) else {}) | stated


def _recognized(content: Content) -> Family | None:
    return next((family for family in FAMILIES.values() if family.recognizes(content)), None)


def to_hf_config(
    model: ModelConfig,
    rope: RopeConfig,
    max_positions: int,
    extra: Content | None = None,
    source: Content | None = None,
) -> Content:
    """`extra` has further keys of the text model. `source` is the config.json that describes what is carried."""
    if beyond_transformers(model):
        raise _no_form(model)
    family = require_family(model)
    text = family.write(model) | {"max_position_embeddings": max_positions} | family.write_rope(model, rope)
    return family.whole_config(text | (extra or {}), without(source or {}, "quantization_config"))


def _no_form(model: ModelConfig) -> InputError:
    return InputError(
        f"transformers cannot represent {beyond_transformers(model)}, so there is no Hugging Face form; "
        "the checkpoint itself still works as init_from or resume_from on either backend"
    )

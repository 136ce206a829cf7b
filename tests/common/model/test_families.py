from dataclasses import dataclass, replace

import pytest

from common.config.build import assemble, load_config
from common.config.schema import ModelConfig
from common.errors import InputError
from common.model.families import FAMILIES, beyond_transformers, from_hf_config, to_hf_config
from common.model.table import parameters

REFERENCE = load_config("llama_1b_32k")
LATENT = {"model.kv_latent": 8, "model.head_dim": 16, "model.rope_dim": 4, "model.n_kv_heads": 0}
SIGMOID = {"model.n_experts": 4, "model.routing": "sigmoid"}
DESCRIPTION = to_hf_config(REFERENCE.model, REFERENCE.rope, 32768)


def test_both_of_transformers_rope_layouts_give_the_same_settings():
    newer = {name: value for name, value in DESCRIPTION.items() if not name.startswith("rope_")}
    newer["rope_parameters"] = DESCRIPTION["rope_scaling"] | {"rope_theta": 500_000}
    for content in (DESCRIPTION, newer):
        config = assemble(from_hf_config(content, "here"))
        assert (config.model, config.rope) == (replace(REFERENCE.model, family="qwen3"), REFERENCE.rope)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"no_rope_layers": [0] * 36}, "no_rope_layers"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "llama", "use_sliding_window": True}, "use_sliding_window"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window=0"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entry for 36 layers"),
        ({"layer_types": ["sliding_attention"] * 36}, "use_sliding_window is off"),
        ({"layer_types": ["chunked_attention"] * 36}, "chunked_attention"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": DESCRIPTION["rope_scaling"] | {"mrope_section": [8, 8]}}, "mrope_section"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"rope_scaling": "yarn"}, "cannot be represented"),
    ],
)
def test_a_model_that_would_compute_differently_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        from_hf_config(DESCRIPTION | change, "here")


def settings_of_file(**content):
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 32, "intermediate_size": 8}
    return from_hf_config(sizes | {"vocab_size": 9} | content, "here")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"model_type": "gemma2", "attn_logit_softcapping": 50.0}, "'gemma2', and it needs softcapping.*llama, qwen3"),
        ({"model_type": "other", "text_config": {"kv_lora_rank": 8, "mamba_d_state": 4}}, r"Mamba layers \S+ which"),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, "rope_interleave"),
        ({"model_type": "deepseek_v3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "rope_scaling": {"type": "linear", "factor": 2, "mscale_all_dim": 1}}, "mscale"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "hidden_activation": "gelu"}, "hidden_activation"),
        (
            {"model_type": "olmo3", "rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}},
            "stretches",
        ),
        ({"model_type": "olmo3", "rope_parameters": {"rope_theta": 9}}, "no type of layer"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"] * 2}, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 4}, "experts"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"model_type": "qwen3_5", "quantization_config": {"quant_method": "awq"}}, "unquantised release"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "qwen3_next", "layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
    ],
)
def test_a_refusal_names_what_the_model_needs(content, words):
    with pytest.raises(InputError, match=words):
        settings_of_file(**content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 50},
            {"model.windows": (4096, 0), "model.window_rope_theta": 50, "rope.theta": 1e6},
        ),
        ({"model_type": "olmo3"}, {"model.windows": (4096, 4096, 4096, 0), "model.window_rope_theta": 5e5}),
        ({"model_type": "gpt_oss"}, {"model.windows": (128, 0), "rope.factor": 32, "rope.truncate": False}),
        ({"model_type": "qwen3_next"}, {"model.delta_layers": (True, True, True, False), "model.rope_dim": 64}),
        ({"model_type": "granite"}, {"model.attention_scale": 1}),
        ({"model_type": "mistral"}, {"model.windows": (4096,), "model.n_kv_heads": 8}),
        ({"model_type": "mistral", "sliding_window": None}, {"model.windows": ()}),
        (
            {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 2},
            {"model.windows": (0, 4096), "model.family": "ministral"},
        ),
        ({"model_type": "qwen2", "sliding_window": 7}, {"model.windows": (), "model.biases": ("qkv",)}),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
            {"model.windows": (0, 7, 7, 7)},
        ),
        ({"model_type": "qwen3", "attention_bias": True}, {"model.biases": ("qkv", "wo"), "model.head_dim": 128}),
        (
            {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 7},
            {"model.rope_layers": (True, True, True, False), "model.windows": (0, 0, 0, 7), "rope.theta": 2e6},
        ),
        ({"model_type": "llama", "rope_interleaved": False, "unsloth_version": "1"}, {"model.family": "llama"}),
    ],
)
def test_a_silent_config_means_what_it_means_to_transformers(content, expected):
    assert {name: settings_of_file(**content)[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        ({"model.biases": "qkv,wo,mlp"}, "LlamaForCausalLM"),
        ({"model.biases": "qkv"}, "Qwen2ForCausalLM"),
        ({"model.windows": "8"}, "MistralForCausalLM"),
        ({"model.windows": "8,0"}, "MinistralForCausalLM"),
        ({"model.windows": "8,0", "model.qk_norm": True}, "Qwen3ForCausalLM"),
        ({"model.rope_layers": "1,0"}, "SmolLM3ForCausalLM"),
        ({"model.family": "mistral"}, "MistralForCausalLM"),
    ],
)
def test_a_model_from_scratch_is_the_first_family_that_fits_and_comes_back_the_same(settings, architecture):
    yarn = {"rope.scaling": "yarn", "rope.original_context": 64, "rope.attention_factor": 1.5, "rope.truncate": False}
    config = load_config(None, settings | yarn | {"rope.mscale": 2, "rope.mscale_all_dim": 3})
    description = to_hf_config(config.model, config.rope, 64)
    assert description["architectures"] == [architecture]
    back = assemble(from_hf_config(description, "here"))
    assert (replace(back.model, family=config.model.family), back.rope) == (config.model, config.rope)


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("qwen3", {}, "model.qk_norm"),
        ("llama", {"model.biases": "qkv"}, "model.biases"),
        ("llama", {"model.n_experts": 4}, "model.n_experts"),
        ("llama", {"model.windows": "0", "model.rope_layers": "1", "model.expert_hidden": 8}, None),
        ("llama", {"model.clamp_limit": 3, "model.window_rope_theta": 9, "model.biases": "experts"}, None),
        ("llama", {"model.head_dim": 16, "model.attention_scale": 0.25}, None),
        ("llama", {"model.head_dim": 16, "model.attention_scale": 0.5}, "model.attention_scale"),
        ("granite", {"model.residual_scale": 0.5}, None),
        ("mistral", {"model.windows": "8,0"}, "model.windows"),
        ("ministral", {"model.windows": "8,4"}, "model.windows"),
        ("llama", {"model.head_dim": 16, "model.rope_dim": 16, "model.delta_layers": "0", "model.delta_conv": 2}, None),
        ("llama", {"model.delta_layers": "1,0"}, "model.delta_layers"),
        ("qwen3_5_text", {"model.delta_layers": "1"}, None),
        ("qwen3_5_text", {"model.delta_layers": "1,0", "model.qk_norm": True}, "model.attention_gate"),
        ("qwen3_next", {"model.delta_layers": "1"}, "model.delta_packing"),
        ("qwen3_next", {"model.delta_layers": "1", "model.delta_packing": "by_head"}, None),
        ("deepseek_v3", {"model.head_dim": 16, "model.rope_dim": 4}, "model.kv_latent"),
        ("deepseek_v3", LATENT | {"model.routed_scale": 2}, None),
        ("deepseek_v3", LATENT | SIGMOID | {"model.expert_layers": "1,0"}, "model.expert_layers"),
        ("deepseek_v3", LATENT | {"model.n_experts": 4}, "model.routing"),
        ("mixtral", SIGMOID, "model.routing"),
        ("mixtral", {}, "model.n_experts"),
        ("mixtral", {"model.n_experts": 4, "model.expert_hidden": 8}, None),
        ("mixtral", {"model.n_experts": 4, "model.expert_layers": "0,1"}, "model.expert_layers"),
        ("mixtral", {"model.n_experts": 4, "model.normalize_choices": False}, "model.normalize_choices"),
    ],
)
def test_a_family_lacks_only_what_would_compute_differently(family, settings, key):
    assert FAMILIES[family].lacks(load_config(None, settings).model) == key


def test_deepseek_as_published_has_its_published_size_and_exports_without_its_code_or_its_packing():
    sizes = {"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "intermediate_size": 18432}
    yarn = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
    content = sizes | {
        "model_type": "deepseek_v3",
        "vocab_size": 129_280,
        "rope_scaling": yarn | {"original_max_position_embeddings": 4096},
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        **{"ep_size": 1, "moe_layer_freq": 1, "num_nextn_predict_layers": 1, "attention_dropout": 0.0},
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid", "seq_aux": True, "aux_loss_alpha": 0.001},
    }
    config = assemble(from_hf_config(content, "here"))
    assert sum(entry.size for entry in parameters(config.model)) == 671_026_419_200
    written = to_hf_config(config.model, config.rope, 163_840, source=content)
    assert written["num_nextn_predict_layers"] == 1 and not {"auto_map", "quantization_config"} & written.keys()
    assert assemble(from_hf_config(written, "here")) == config


def test_every_family_lacks_a_key_that_it_has_never_heard_of():
    @dataclass(frozen=True)
    class WithAlibi(ModelConfig):
        alibi: bool = False

    assert beyond_transformers(WithAlibi(n_experts=4)) is None
    assert "model.alibi=true" in beyond_transformers(WithAlibi(n_experts=4, alibi=True))

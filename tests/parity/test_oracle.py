import ast

import pytest
import torch
import transformers

from common.config.keys import settings_of
from parity_tests.case import Case
from parity_tests.cases import DEEPSEEK, QWEN3_5, settings
from parity_tests.oracle.model import Model
from parity_tests.oracle.modules import InFloat64
from tests.support import ROOT

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4}
SIZES |= {"intermediate_size": 35, "vocab_size": 67, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
PLAIN = {"rope_type": "default", "rope_theta": 1000}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
TWO_ROPES = {"sliding_attention": PLAIN | {"rope_theta": 30}, "full_attention": PLAIN}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 4, "linear_num_value_heads": 8}
LINEAR |= {"linear_key_head_dim": 5, "linear_value_head_dim": 3, "head_dim": 8}
LINEAR |= {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.75}}
DELTA = {name.removeprefix("model."): value for name, value in QWEN3_5.items()} | {"head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 500_000, "factor": 2.0, "original_max_position_embeddings": 16384}
LATENT = {"q_lora_rank": 11, "kv_lora_rank": 9, "qk_rope_head_dim": 6, "qk_nope_head_dim": 2, "v_head_dim": 5}
LATENT |= {"num_key_value_heads": 6, "head_dim": 6, "max_position_embeddings": 32768}
LATENT |= {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 13,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
# Each family's config in `transformers`, and the same model in our keys, which are those of `model` unless they say.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, {"qk_norm": False, "biases": ("qkv", "wo", "mlp")}),
    "gemma3_text": (
        WINDOWS | {"rope_parameters": TWO_ROPES, "query_pre_attn_scalar": 9},
        {"norms": "both", "activation": "geglu", "windows": (5, 0), "window_rope_theta": 30}
        | {"embedding_scale": 24**0.5, "attention_scale": 1 / 3},
    ),
    "olmo2": ({}, {"norms": "post", "qk_norm_across_heads": True}),
    "granite": (
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.6, "logits_scaling": 1.7},
        {"qk_norm": False, "embedding_scale": 3, "attention_scale": 0.3, "residual_scale": 0.6, "logit_divisor": 1.7},
    ),
    "gpt_oss": (
        WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"qk_norm": False, "windows": (5, 0), "sinks": True, "n_experts": 4, "activation": "clamped"}
        | {"biases": ("qkv", "wo", "experts")},
    ),
    "qwen3_moe": (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 35, "norm_topk_prob": False},
        {"n_experts": 4, "normalize_choices": False},
    ),
    "qwen3_5_text": (LINEAR, DELTA),
    "qwen3_next": (
        LINEAR
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 35,
            "shared_expert_intermediate_size": 9,
        },
        DELTA | {"delta_packing": "by_head", "n_experts": 4, "shared_expert_hidden": 9, "shared_expert_gate": True},
    ),
    "deepseek_v3": (
        LATENT | GROUPED,
        DEEPSEEK | {"head_dim": 8, "expert_layers": (False, True), "shared_expert_hidden": 26},
    ),
}
LEAVES = {"embed_tokens": "embed", "norm": "final_norm", "lm_head": "head", "gate": "router", "o_proj": "wo"}
LEAVES |= {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}
LEAVES |= {"down_proj": "down", "gate_up_proj": "gate_up", "input_layernorm": "attn_norm"}
LEAVES |= {"pre_feedforward_layernorm": "mlp_norm", "post_feedforward_layernorm": "mlp_post_norm"}
LEAVES |= {"conv1d": "delta_conv", "A_log": "delta_log_rate", "dt": "delta_step", "out_proj": "delta_out"}
LEAVES |= {f"in_proj_{name}": "delta_in" for name in ("qkv", "z", "b", "a", "qkvz", "ba")}
LEAVES |= {"shared_expert_gate": "shared_share", "e_score_correction": "router_correction"}
LEAVES |= {"q_a_proj": "latent_in", "kv_a_proj_with_mqa": "latent_in", "q_b_proj": "q_b", "kv_b_proj": "kv_b"}
LEAVES |= {"q_a_layernorm": "q_latent_norm", "kv_a_layernorm": "kv_latent_norm"}


def as_the_trainers_name_them(theirs, family, norms):
    leaves = LEAVES | {"post_attention_layernorm": "mlp_norm" if norms == "pre" else "attn_post_norm"}
    weights = {}
    for name, values in theirs.state_dict().items():
        path = (
            name.removeprefix("model.").removesuffix(".weight").removesuffix(".bias").removesuffix("_bias").split(".")
        )
        leaf = leaves.get(path[-1], path[-1])
        if path[-2:] == ["linear_attn", "norm"]:
            leaf = "delta_norm"
        elif family in ("gemma3_text", "qwen3_5_text", "qwen3_next") and leaf.endswith("_norm"):
            values = 1 + values
        if family == "gpt_oss" and "experts" in path:
            values = values.mT if values.ndim == 3 else values
            values = torch.cat([values[:, ::2], values[:, 1::2]], dim=1) if leaf == "gate_up" else values
        leaf = (
            "experts_" * ("experts" in path)
            + "shared_" * ("shared_expert" in path or "shared_experts" in path)
            + leaf
            + "_bias" * (name.endswith("bias") and leaf != "router_correction")
        )
        weights.setdefault(f"layers.{path[1]}.{leaf}" if path[0] == "layers" else leaf, []).append(values.flatten())
    return {name: torch.cat(parts).numpy() for name, parts in weights.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_oracles_parts_add_up_to_each_family_of_transformers(family):
    given, keys = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES | {"rope_parameters": dict(PLAIN)} | given)
    ours = {"d_model": 24, "head_dim": 4} | keys
    ours = {name if "." in name else f"model.{name}": value for name, value in ours.items()}
    described = settings_of(Case(family, settings("fp64", ours), ()).config)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(67, (2, 16), generator=generator)
    with torch.no_grad(), InFloat64():
        eager = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float64}
        theirs = transformers.AutoModelForCausalLM.from_config(config, **eager)
        for values in theirs.state_dict().values():
            values.normal_(generator=generator)  # so large that gpt-oss's clamp bites
        expected = theirs(tokens).logits
    oracle = Model(described, in_bf16=False)
    oracle.load(as_the_trainers_name_them(theirs, family, described["model.norms"]))
    torch.testing.assert_close(oracle.logits(tokens), expected, rtol=1e-10, atol=1e-10)


def test_the_oracle_shares_no_code_with_the_trainers():
    files = [*(ROOT / "parity_tests/oracle").glob("*.py"), ROOT / "parity_tests/records.py"]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {module for module in modules if (ROOT / module.partition(".")[0]).is_dir()}
    assert {module for module in ours if not module.startswith("parity_tests.oracle")} == {"parity_tests.records"}

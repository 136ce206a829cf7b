"""Small stored models for the tests of evaluate and generate."""

import json

import numpy as np

from common.data.tokenizer import ByteTokenizer

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "partial_rotary_factor": 0.5,
}
DEEPSEEK = {
    **{"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10},
    **{"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 4},
    **{"first_k_dense_replace": 1, "moe_intermediate_size": 12, "n_shared_experts": 2},
    **{"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
}


def save_llama(folder, family="Llama", **changes):
    """Written by transformers. Its weights are large, so that attention is sharp and a wrong position shows."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 272}
    rest = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.3}
    ids = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**sizes | rest | ids | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(parameter)
        elif (
            family.startswith(("Gemma", "Olmo", "Qwen3_5", "Qwen3Next", "Deepseek")) and "norm" in name
        ):  # so that two that are swapped show
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif name.endswith("A_log"):  # so that a state lasts for many tokens
            torch.nn.init.uniform_(parameter, -5, 0)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            torch.nn.init.normal_(buffer, std=0.3)
    model.save_pretrained(folder)
    ByteTokenizer().save(folder)
    return model


def with_yarn(folder, factor):
    import transformers

    config = json.loads((folder / "config.json").read_text())
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    return transformers.LlamaForCausalLM.from_pretrained(folder, rope_parameters=config["rope_parameters"] | rope)


def token_losses(model, tokens):
    """By transformers, [rows, length - 1]."""
    import torch

    tokens = torch.tensor(np.asarray(tokens, np.int64))
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").numpy()


def save_starved_experts(folder):
    """A Qwen3-MoE that sends every token to expert 2 of 4."""
    import torch

    model = save_llama(folder, "Qwen3Moe", num_experts=4, num_experts_per_tok=1, moe_intermediate_size=16)
    with torch.no_grad():  # one feature is large in every token, and only expert 2's row reads it
        model.model.embed_tokens.weight[:, 0] = 1000
        for layer in model.model.layers:
            layer.mlp.gate.weight.zero_()[2, 0] = 1
    model.save_pretrained(folder)

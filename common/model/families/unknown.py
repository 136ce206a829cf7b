"""What a model of no known family needs, as far as its config.json shows."""

import re

from common.model.families.config_json import Content

# Each is searched for in `key=value`, for every key that is switched on.
_SIGNS = {
    "Mamba layers": r"mamba|^ssm_|^state_size=",
    "another kind of linear attention": r"^linear_attn_config=|^linear_allow_neg_eigval=|lightning",
    "convolution layers": r"^conv_L_cache=|^layer_types=.*'conv'",
    "sparse attention": r"^index_topk=",
    "chunked attention": r"^attention_chunk_size=|chunked_attention",
    "bidirectional attention": r"^use_bidirectional_attention=|^architectures=.*MaskedLM",
    "keys shared between layers": r"^num_kv_shared_layers=",
    "an encoder": r"^is_encoder_decoder=",
    "softcapping": r"^\w*soft_?cap",
    "clipped queries and keys": r"^clip_qkv=",
    "another kind of RoPE": r"^rope_(scaling|parameters)=.*(longrope|dynamic)",
    "ALiBi": r"^\w*alibi",
    "learnt positions": r"^n_positions=|^position_embedding_type=absolute",
    "LayerNorm": r"^layer_norm_eps",
    "attention and MLP side by side": r"^(use_parallel_residual|parallel_attn)=",
    "its own code": r"^auto_map=",
}


def what_it_needs(content: Content) -> str:
    text = content.get("text_config")
    keys = content | text if isinstance(text, dict) else content
    stated = [f"{name}={value}" for name, value in keys.items() if value]
    needs = []
    for need, sign in _SIGNS.items():
        if line := next((line for line in stated if re.search(sign, line)), None):
            needs.append(f"{need} ({line.partition('=')[0]})")
    if needs:
        return f"it needs {', '.join(needs)}, which Twinring lacks"
    return "its config.json names no part that Twinring lacks, so a new family may be enough (see docs/models.md)"

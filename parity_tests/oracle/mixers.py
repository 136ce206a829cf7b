"""Attention, from the pieces of `transformers`. A mixer takes the stream and the keys that each query may see."""

from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, DeepseekV3Config, Qwen3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as attend_with_sinks
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding, eager_attention_forward
from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.models.qwen3_next.modeling_qwen3_next import apply_rotary_pos_emb

from parity_tests.oracle.formulas import Settings, of_layer
from parity_tests.oracle.modules import InFloat64, Leaves, leaves_of

AttentionInterface.register("with_sinks", attend_with_sinks)


class _Positioned(torch.nn.Module):
    """What a layer's window and its RoPE make of the positions."""

    def __init__(self, layer: int, settings: Settings) -> None:
        super().__init__()
        self._window = of_layer(layer, settings["model.windows"], 0)
        self._has_rope = of_layer(layer, settings["model.rope_layers"], True)
        self.rope = _rope(settings, bool(self._window))

    def _mask(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        seen = seen.triu(1 - self._window) if self._window else seen
        return torch.zeros_like(seen, dtype=x.dtype).masked_fill(~seen, -torch.inf)

    def _turns(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = self.rope(x, torch.arange(x.shape[1], device=x.device)[None])
        return (cos, sin) if self._has_rope else (torch.ones_like(cos), torch.zeros_like(sin))


class Attention(_Positioned):
    """Llama's, or with a QK-norm Qwen3's or OLMo 2's. Sinks are as in gpt-oss, and the gate as in Qwen3-Next."""

    def __init__(self, layer: int, settings: Settings) -> None:
        super().__init__(layer, settings)
        self._is_gated, self._is_normed = settings["model.attention_gate"], settings["model.qk_norm"]
        self._attend = attend_with_sinks if settings["model.sinks"] else eager_attention_forward
        config = _config(settings, bool(self._window))
        normed = Olmo2Attention if settings["model.qk_norm_across_heads"] else Qwen3Attention
        self.heads: Any = (normed if settings["model.qk_norm"] else LlamaAttention)(config, layer)
        self.heads.scaling = settings["model.attention_scale"] or self.heads.scaling
        if self._is_gated:
            self.heads.q_proj = torch.nn.Linear(config.hidden_size, 2 * self.heads.q_proj.out_features, bias=False)
        if settings["model.sinks"]:
            self.heads.sinks = torch.nn.Parameter(torch.zeros(settings["model.n_heads"]))
        for group in settings["model.biases"]:
            for linear in self._linears().get(group, ()):
                linear.bias = torch.nn.Parameter(torch.zeros(linear.out_features))

    def _linears(self) -> dict[str, list[torch.nn.Linear]]:
        return {"qkv": [self.heads.q_proj, self.heads.k_proj, self.heads.v_proj], "wo": [self.heads.o_proj]}

    def leaves(self) -> Leaves:
        norms = {name: [module] for name, module in self.heads.named_children() if name.endswith("_norm")}
        sinks = {"sinks": [self.heads.sinks]} if hasattr(self.heads, "sinks") else {}
        return leaves_of(**self._linears(), **norms) | sinks

    def forward(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        mask, (cos, sin) = self._mask(x, seen), self._turns(x)
        heads, tokens = self.heads, x.shape[:2]
        q, k, v = (linear(x) for linear in self._linears()["qkv"])
        if self._is_gated:
            q, gate = q.view(*tokens, -1, 2 * heads.head_dim).chunk(2, dim=-1)
        if self._is_normed:
            q, k = (
                norm(y.reshape(*tokens, -1, len(norm.weight))) for norm, y in ((heads.q_norm, q), (heads.k_norm, k))
            )
        q, k, v = (y.reshape(*tokens, -1, heads.head_dim).transpose(1, 2) for y in (q, k, v))
        out = self._attend(heads, *apply_rotary_pos_emb(q, k, cos, sin), v, mask, heads.scaling)[0]
        return heads.o_proj((out * gate.sigmoid() if self._is_gated else out).flatten(2))


class LatentAttention(_Positioned):
    """DeepSeek-V3's. Its values keep their own size, where the trainers pad them."""

    def __init__(self, layer: int, settings: Settings) -> None:
        super().__init__(layer, settings)
        plain, size, rotated = _config(settings, windowed=False), settings["model.head_dim"], settings["model.rope_dim"]
        config = DeepseekV3Config(
            num_attention_heads=plain.num_attention_heads,
            num_key_value_heads=plain.num_attention_heads,
            hidden_size=plain.num_attention_heads,
            q_lora_rank=settings["model.q_latent"] or None,
            kv_lora_rank=settings["model.kv_latent"],
            qk_rope_head_dim=rotated,
            qk_nope_head_dim=size - rotated,
            v_head_dim=settings["model.value_dim"] or size,
            max_position_embeddings=plain.max_position_embeddings,
            rope_parameters=plain.rope_parameters,
            attn_implementation="with_sinks" if settings["model.sinks"] else "eager",
        )
        config.hidden_size = plain.hidden_size
        self.heads: Any = DeepseekV3Attention(config, layer)
        if scale := settings["model.attention_scale"]:
            self.heads.scaling *= scale * size**0.5
        if settings["model.sinks"]:
            self.heads.sinks = torch.nn.Parameter(torch.zeros(settings["model.n_heads"]))

    def leaves(self) -> Leaves:
        heads = self.heads
        stacks = {
            "latent_in": [heads.q_a_proj, heads.kv_a_proj_with_mqa],
            "queries": [heads.q_proj],
            "q_latent_norm": [heads.q_a_layernorm],
            "q_b": [heads.q_b_proj],
            "kv_latent_norm": [heads.kv_a_layernorm],
            "kv_b": [heads.kv_b_proj],
            "wo": [heads.o_proj],
        }
        present = {leaf: [*filter(None, modules)] for leaf, modules in stacks.items() if any(modules)}
        return leaves_of(**present) | ({"sinks": [heads.sinks]} if hasattr(heads, "sinks") else {})

    def forward(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        return self.heads(x, self._turns(x), self._mask(x, seen))[0]


def rotate(x: np.ndarray, positions: np.ndarray, settings: Settings, windowed: bool) -> np.ndarray:
    heads = torch.tensor(x, dtype=torch.float64)
    with InFloat64():
        cos, sin = _rope(settings, windowed)(heads, torch.tensor(positions)[None])
    return apply_rotary_pos_emb(heads, heads, cos, sin, unsqueeze_dim=2)[0].numpy()


def _rope(settings: Settings, windowed: bool) -> LlamaRotaryEmbedding:
    rotated = settings["model.rope_dim"] or settings["model.head_dim"]
    return LlamaRotaryEmbedding(_config(settings | {"model.head_dim": rotated}, windowed))


def _config(settings: Settings, windowed: bool) -> Qwen3Config:
    if windowed and settings["model.window_rope_theta"]:
        settings = settings | {"rope.scaling": "none", "rope.theta": settings["model.window_rope_theta"]}
    scaling = settings["rope.scaling"]
    yarn = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate")
    extras = {"yarn": yarn, "llama3": ("low_freq_factor", "high_freq_factor")}.get(scaling, ())
    rope = {"rope_type": "default" if scaling == "none" else scaling, "rope_theta": settings["rope.theta"]}
    rope |= {name: settings[f"rope.{name}"] for name in (() if scaling == "none" else ("factor", *extras))}
    longest = settings["data.seq_len"]
    if extras:
        rope["original_max_position_embeddings"] = settings["rope.original_context"]
        longest = round(settings["rope.factor"] * settings["rope.original_context"])
    config = Qwen3Config(
        hidden_size=settings["model.n_heads"],  # a config may want a multiple of the heads; the modules do not
        num_hidden_layers=settings["model.n_layers"],
        num_attention_heads=settings["model.n_heads"],
        num_key_value_heads=settings["model.n_kv_heads"],
        head_dim=settings["model.head_dim"],
        rms_norm_eps=settings["model.norm_eps"],
        max_position_embeddings=longest,
        rope_parameters=rope,
    )
    config.hidden_size = settings["model.d_model"]
    return config

"""From tokens to logits. A new part is a module with `leaves`, which `Layer` chooses from the settings."""

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from parity_tests.oracle.delta_net import DeltaNet
from parity_tests.oracle.feed_forward import Mixture, Mlp
from parity_tests.oracle.formulas import Settings, of_layer
from parity_tests.oracle.mixers import Attention, LatentAttention
from parity_tests.oracle.modules import Leaves, leaves_of


class Branch(torch.nn.Module):
    """What a part adds to the stream. Its norms stand as in Llama (pre), OLMo 2 (post) or Gemma 3 (both)."""

    def __init__(
        self, name: str, part: Attention | LatentAttention | DeltaNet | Mlp | Mixture, settings: Settings
    ) -> None:
        super().__init__()
        self._name, self._scale = name, settings["model.residual_scale"]
        self.part = part
        self.before = _norm(settings) if settings["model.norms"] in ("pre", "both") else None
        self.after = _norm(settings) if settings["model.norms"] in ("post", "both") else None

    def leaves(self) -> Leaves:
        norms = {f"{self._name}_norm": self.before, f"{self._name}_post_norm": self.after}
        return self.part.leaves() | leaves_of(**{leaf: [norm] for leaf, norm in norms.items() if norm})

    def forward(self, x: torch.Tensor, *context: torch.Tensor) -> torch.Tensor:
        y = self.part(self.before(x) if self.before else x, *context)
        return (self.after(y) if self.after else y).to(x.dtype) * self._scale


class Layer(torch.nn.Module):
    def __init__(self, index: int, settings: Settings) -> None:
        super().__init__()
        ffn: Mlp | Mixture
        if settings["model.n_experts"] and of_layer(index, settings["model.expert_layers"], True):
            ffn = Mixture(settings)
        else:
            ffn = Mlp(settings, settings["model.ffn_hidden"], "mlp" in settings["model.biases"])
        is_recurrent = of_layer(index, settings["model.delta_layers"], False)
        attention = LatentAttention if settings["model.kv_latent"] else Attention
        self.attention = Branch("attn", DeltaNet(settings) if is_recurrent else attention(index, settings), settings)
        self.mlp = Branch("mlp", ffn, settings)

    def forward(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(x, seen)
        return x + self.mlp(x)


class Network(torch.nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self.layers = [Layer(index, settings) for index in range(settings["model.n_layers"])]
        self.body = torch.nn.ModuleList(self.layers)
        self.embed = torch.nn.Embedding(settings["model.vocab_size"], settings["model.d_model"])
        self.final_norm = _norm(settings)
        self.head = torch.nn.Linear(settings["model.d_model"], settings["model.vocab_size"], bias=False)
        if settings["model.tie_embeddings"]:
            self.head.weight = self.embed.weight

    def leaves(self) -> Leaves:
        leaves = leaves_of(embed=[self.embed], final_norm=[self.final_norm], head=[self.head])
        for index, layer in enumerate(self.layers):
            own = layer.attention.leaves() | layer.mlp.leaves()
            leaves |= {f"layers.{index}.{leaf}": tensors for leaf, tensors in own.items()}
        return leaves

    def mixtures(self) -> list[Mixture]:
        return [module for module in self.modules() if isinstance(module, Mixture)]

    def forward(self, tokens: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) * self._settings["model.embedding_scale"]
        for layer in self.layers:
            x = layer(x, seen)
        return self.head(self.final_norm(x)).to(x.dtype) / self._settings["model.logit_divisor"]


def _norm(settings: Settings) -> LlamaRMSNorm:
    return LlamaRMSNorm(settings["model.d_model"], settings["model.norm_eps"])

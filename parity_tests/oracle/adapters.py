"""LoRA as its paper writes it, hooked onto a network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from parity_tests.oracle.formulas import Settings
from parity_tests.oracle.modules import Leaves, leaves_of


def add_adapters(network: Any, settings: Settings, dropped: Callable[[str, torch.Tensor], torch.Tensor]) -> Leaves:
    """Each target's output gains B A x alpha / rank. Of the experts, only a shared one gets any."""
    rank, leaves = settings["lora.rank"], Leaves()
    for index, layer in enumerate(network.layers if rank else ()):
        scale = (settings["lora.alpha"] or 2 * rank) / rank
        for name, linear in list(layer.named_modules()):
            target = name.rpartition(".")[2].removesuffix("_proj")
            if target in settings["lora.targets"] and ".experts." not in name:
                prefix = f"layers.{index}.lora_{'shared_' * ('.shared.' in name)}{target}"
                linear.a = torch.nn.Linear(linear.in_features, rank, bias=False)
                linear.b = torch.nn.Linear(rank, linear.out_features, bias=False)
                leaves |= {f"{prefix}_a": [linear.a.weight], f"{prefix}_b": [linear.b.weight]}
                drop = partial(dropped, f"{prefix}_a")
                linear.a.register_forward_pre_hook(lambda _, inputs, drop=drop: drop(*inputs))
                linear.register_forward_hook(lambda own, inputs, y, scale=scale: y + own.b(own.a(*inputs)) * scale)
    return leaves


def add_token_rows(network: Any, settings: Settings) -> Leaves:
    """The embedding and the head each gain a matrix that is zero but for the rows of `lora.tokens`."""
    ids = sorted(set(settings["lora.tokens"]))
    if not (ids and settings["lora.rank"]):
        return {}
    embed, head = network.embed, network.head
    is_tied = settings["model.tie_embeddings"]
    embed.changes = torch.nn.Linear(settings["model.d_model"], len(ids), False)
    head.changes = embed.changes if is_tied else torch.nn.Linear(settings["model.d_model"], len(ids), False)

    def gain(own: Any) -> torch.Tensor:
        return torch.zeros_like(own.weight).index_copy(0, torch.tensor(ids).to(own.weight.device), own.changes.weight)

    embed.register_forward_hook(lambda own, inputs, y: y + gain(own)[inputs[0]])
    head.register_forward_hook(lambda own, inputs, y: y + inputs[0] @ gain(own).T)
    return leaves_of(lora_embed_rows=[embed.changes], lora_head_rows=[head.changes])

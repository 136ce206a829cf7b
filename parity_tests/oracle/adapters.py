"""LoRA as its paper writes it, hooked onto a network."""

from collections.abc import Callable
from typing import Any

import torch

from parity_tests.oracle.formulas import Settings
from parity_tests.oracle.modules import Leaves, leaves_of


def add_adapters(network: Any, settings: Settings, dropped: Callable[[str, torch.Tensor], torch.Tensor]) -> Leaves:
    """Each target's output gains B A x alpha / rank. A shared expert counts as an MLP."""
    rank, leaves = settings["lora.rank"], Leaves()

    def adapt(prefix: str, *linears: Any) -> None:
        """These have one A between them."""
        scale = (settings["lora.alpha"] or 2 * rank) / rank
        a = torch.nn.Linear(linears[0].in_features, rank, bias=False)
        a.register_forward_pre_hook(lambda _, inputs: dropped(f"{prefix}_a", *inputs))
        leaves.setdefault(f"{prefix}_a", []).append(a.weight)
        for linear in linears:
            linear.a, linear.b = a, torch.nn.Linear(rank, linear.out_features, bias=False)
            leaves.setdefault(f"{prefix}_b", []).append(linear.b.weight)
            linear.register_forward_hook(lambda own, inputs, y: y + own.b(own.a(*inputs)) * scale)

    for index, layer in enumerate(network.layers if rank else ()):
        for name, module in list(layer.named_modules()):
            target = name.rpartition(".")[2].removesuffix("_with_mqa").removesuffix("_proj")
            if target not in settings["lora.targets"] or ".experts." in name:
                continue
            if target != "experts":
                adapt(f"layers.{index}.lora_{'shared_' * ('.shared.' in name)}{target}", module)
                continue
            for expert in module:
                adapt(f"layers.{index}.lora_experts_gate_up", expert.gate_proj, expert.up_proj)
                adapt(f"layers.{index}.lora_experts_down", expert.down_proj)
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

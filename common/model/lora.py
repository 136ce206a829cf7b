"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + scale B A, where only the thin A and B train.

Projections that share an input are stacked in one matrix here. Each still has an adapter of its own, as in PEFT.
"""

from dataclasses import replace
from typing import NamedTuple

from common.config.schema import LoraConfig, ModelConfig


class Part(NamedTuple):
    """The rows of a block's matrix that make one projection."""

    target: str
    rows: int
    is_adapted: bool

    @property
    def a(self) -> str:
        return f"lora_{self.target}_a"

    @property
    def b(self) -> str:
        return f"lora_{self.target}_b"


def adapted_matrices(model: ModelConfig, tp: int = 1) -> dict[str, tuple[Part, ...]]:
    """By leaf, the matrices that have an adapter on any of their parts, with the rows that one of `tp` ranks has."""
    whole = (model.n_heads * model.head_dim, model.n_kv_heads * model.head_dim, model.ffn_hidden)
    queries, keys, hidden = (-(-size // tp) for size in whole)
    rows = {
        "qkv": {"q": queries, "k": keys, "v": keys},
        "wo": {"o": model.d_model},
        "gate_up": {"gate": hidden, "up": hidden},
        "down": {"down": model.d_model},
    }
    targets = model.lora.targets if model.lora.rank else ()
    return {
        leaf: tuple(Part(target, count, target in targets) for target, count in parts.items())
        for leaf, parts in rows.items()
        if parts.keys() & set(targets)
    }


def untuned(model: ModelConfig) -> ModelConfig:
    """With no adapter, and nothing frozen."""
    return replace(model, lora=LoraConfig(), freeze=())

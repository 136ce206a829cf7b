"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + scale B A, where only the thin A and B train.

Projections that share an input are stacked in one matrix here. Each still has an adapter of its own, as in PEFT.

The rows of `lora.tokens` in the embedding and the head train too. What is stored is each row's change. It starts at
zero, so a run begins as its base, and weight decay draws a row back to the base's and not to zero.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from common.config.schema import LoraConfig, ModelConfig
from common.errors import InputError

TOKEN_ROWS = {"embed": "lora_embed_rows", "head": "lora_head_rows"}  # by a frozen matrix, the leaf of its changes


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


def trained_tokens(model: ModelConfig) -> list[int]:
    """The ids whose rows train, in the order in which their changes are stored."""
    ids = sorted(set(model.lora.tokens)) if model.lora.rank else []
    if ids and ids[-1] >= model.vocab_size:
        raise InputError(
            f"lora.tokens has the id {ids[-1]}, but the model has rows only for 0 to {model.vocab_size - 1}; "
            "drop that id, or start from a model whose embedding has been resized"
        )
    return ids


def token_slots(model: ModelConfig) -> np.ndarray:
    """For each id, its place among the `trained_tokens`; one past the last if it is not among them."""
    ids = trained_tokens(model)
    slots = np.full(model.vocab_size, len(ids), np.int32)
    slots[ids] = np.arange(len(ids))
    return slots


def untuned(model: ModelConfig) -> ModelConfig:
    """With no adapter, and nothing frozen."""
    return replace(model, lora=LoraConfig(), freeze=())

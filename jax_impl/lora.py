"""What LoRA adds beside its two thin matrices: dropout, and the trained rows of tokens. torch_impl/lora.py matches it.

N is tokens, D width, V this rank's vocabulary and R the tokens whose rows train.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from common.config.schema import ModelConfig
from common.model.dropout import is_kept
from common.model.lora import token_slots, trained_tokens
from jax_impl.products import widen


def linear_with_dropout(
    x: Array, weight: Array, keys: Array, leaf: str, first_column: Array | int, rate: float
) -> Array:
    """No recomputation policy keeps the mask, so the backward pass draws it again."""
    rows_of_a_token = x.size // (keys.size * x.shape[-1])  # several, where a plugin multiplies each head
    by_row = keys.repeat(rows_of_a_token, axis=-1).reshape(x.shape[:-1])
    columns = first_column + jnp.arange(x.shape[-1], dtype=keys.dtype)
    thin = jnp.where(is_kept(by_row, leaf, columns, rate), x, 0) @ weight.T
    return (widen(thin) / (1 - rate)).astype(thin.dtype)  # or the factor itself would be rounded to bf16


def embedded_changes(tokens_BT: Array, changes_RD: Array, model: ModelConfig) -> Array:
    """Zeros for the tokens whose rows do not train."""
    return changes_RD.at[jnp.asarray(token_slots(model))[tokens_BT]].get(mode="fill", fill_value=0)


class HeadRows(NamedTuple):
    """Changes to a few rows of a frozen head. They act on those columns of the logits, so the head is never copied."""

    changes_RD: Array
    columns_R: Array

    @classmethod
    def of(cls, changes_RD: Array, model: ModelConfig, first: Array | int, count: int) -> "HeadRows":
        """On a rank that has `count` tokens from `first` on. The other ranks' rows add zeros to its first column."""
        columns_R = jnp.array(trained_tokens(model)) - first
        is_mine_R = (columns_R >= 0) & (columns_R < count)
        return cls(changes_RD * is_mine_R[:, None], columns_R * is_mine_R)

    def add_to(self, logits_NV: Array, hidden_ND: Array) -> Array:
        return logits_NV.at[:, self.columns_R].add(hidden_ND @ self.changes_RD.T)

    def backward(self, hidden_ND: Array, dlogits_NV: Array) -> tuple[Array, Array]:
        """Their term of the hidden states' gradient, and their own gradient."""
        dcolumns_NR = dlogits_NV[:, self.columns_R]
        return dcolumns_NR @ self.changes_RD, dcolumns_NR.T @ hidden_ND

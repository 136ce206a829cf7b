"""What the ring needs from an attention kernel.

Heads are [batch, tokens, heads, head_dim], with unrepeated KV heads. The log-sum-exp is [batch, heads, tokens], in
fp32 or wider. `backward` is given the output and log-sum-exp merged over the whole ring. Causal blocks are square.
A kernel takes a block of any size, whatever the limits of the library behind it.
Documents are traced values, so new ones compile nothing; a query that they leave without keys
gets a zero output and a log-sum-exp of minus infinity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

Pair = tuple[Array, Array]
Operands = tuple[Array, Array, Array, Array, Array, Array]  # of a backward pass: q, k, v, out, lse and dout
Gradients = tuple[Array, Array, Array]


class Documents(NamedTuple):
    """Each token's document, [batch, tokens], never falling along the tokens. A query sees the keys of its own.

    Off the diagonal every key precedes every query, so the two share one document at most.
    """

    of_queries: Array
    of_keys: Array


class SpreadDocuments(Documents):
    """Off the diagonal, where any number of documents may have both queries and keys."""


class MirroredDocuments(Documents):
    """Of a causal square that is an off-diagonal block with both axes reversed.

    Only the document of its first keys can have queries too, and those are the last.
    """


class Kernel(Protocol):
    def forward(self, q: Array, k: Array, v: Array, documents: Documents | None, *, causal: bool) -> Pair: ...

    def backward(self, operands: Operands, documents: Documents | None, *, causal: bool) -> Gradients: ...


def by_rows(count: int, function: Callable[..., tuple[Array, ...]], *inputs: Any) -> Any:
    """`function` on `count` rows at a time."""

    def rows_from(first: int) -> Any:
        return jax.tree.map(lambda x: x[first : first + count], inputs)

    rows = len(jax.tree.leaves(inputs)[0])
    results = [function(*rows_from(first)) for first in range(0, rows, count)]
    return tuple(jnp.concatenate(parts) for parts in zip(*results, strict=True))

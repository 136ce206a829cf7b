"""What a step lowers. A backend is given an objective, and knows none itself.

    what is lowered = the sum, over tokens, of the token's weight x (its share x its `loss` + its other terms)

The weights are made on the host, for the whole step. So ranks and micro-batches only add, and nothing takes a mean of
means. The terms are computed on the device, a chunk of logits at a time, and the backend takes their gradient. A share
is 1 unless a teacher takes a part of it, or a pair's margin decides it: see preference.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from common.plugins import with_plugin_terms, with_term
from common.step.batch import Batch

Terms = dict[str, Any]  # by name, an array of either framework with a value for each token


class Logits(Protocol):
    """Of a chunk of N tokens, in fp32 or wider. Under tp a rank holds only some columns, which these methods hide."""

    backend: str
    targets: Any  # [N]

    def cross_entropy(self) -> Any: ...

    def log_sum_exp(self) -> Any: ...

    def whole(self) -> Any:
        """[N, vocabulary]. Under tp that takes a large gather."""

    def divergence(self, teacher: Any, temperature: float, ids: int) -> Any:
        """KL(teacher || these) over the first `ids` ids, from the teacher's logits in the same columns."""


class Tokens(NamedTuple):
    """What the head needs for each of N tokens, in either framework's arrays."""

    hidden: Any  # [N, width]
    targets: Any
    weights: Any = None  # None in scoring, where every target counts
    shares: Any = None  # None: all are 1
    teacher: Any = None  # its last hidden states; for `Objective.terms`, its logits

    @classmethod
    def of_rows(cls, *by_row: Any) -> "Tokens":
        """From the same fields as [rows, tokens, ...]."""
        return cls(*(x if x is None else x.reshape(-1, *x.shape[2:]) for x in by_row))


class LookAhead(NamedTuple):
    """What an objective can ask about a whole micro-batch, before any gradient. Arrays are [rows, tokens]."""

    arrays: ModuleType  # torch, jax.numpy or NumPy
    losses: Callable[[], Any]  # each counted target's `loss`. It costs one more pass of the head
    group_sums: Callable[[Any, Any], Any]  # (values, groups): each token gets the sum over its group, on all ranks


@dataclass(frozen=True)
class Objective:
    """The mean cross-entropy over the step's counted targets, and the terms that the config and the plugins add."""

    z_weight: float = 0

    def token_weights(self, batch: Batch) -> np.ndarray:
        """[rows, seq_len]; 0 for a target that does not count."""
        counted = np.ones(batch.tokens[:, 1:].shape) if batch.counted is None else batch.counted
        return counted / max(1, batch.target_count)

    def extras(self, batch: Batch) -> dict[str, np.ndarray]:
        """For `shares`. Each is [rows, seq_len], and is cut for the ranks as the tokens are."""
        return {}

    def shares(self, extras: Terms, ahead: LookAhead) -> tuple[Any, Terms]:
        """Each token's, or None; and values by token, whose plain sums go to `columns` in place of such terms."""
        return None, {}

    def terms(self, logits: Logits, tokens: Tokens) -> Terms:
        """Each gets a column in metrics.csv. The first is `loss`."""
        terms = with_plugin_terms(logits.backend, {"loss": logits.cross_entropy()}, logits.whole, logits.targets)
        if self.z_weight:  # the softmax ignores a shift of all logits, so nothing else keeps them from drifting
            terms = with_term(terms, "z_loss", self.z_weight * logits.log_sum_exp() ** 2)
        return terms

    def columns(self, sums: dict[str, float], batch: Batch) -> dict[str, float]:
        """For metrics.csv, from the sums over the whole step."""
        return sums


class Likelihood(Objective):
    """The plain cross-entropy, whatever a plugin has put in the place of `loss`."""

    def terms(self, logits: Logits, tokens: Tokens) -> Terms:
        return {"loss": logits.cross_entropy()}

"""From logits to a token, in NumPy, so that a seed means the same on both backends."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.errors import Fault


class NotFinite(Fault):
    pass


@dataclass(frozen=True)
class Sampler:
    generator: np.random.Generator
    vocab_size: int  # the tokenizer's: the embedding's rows past it are padding
    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0: all
    top_p: float = 1.0
    banned: Sequence[int] = ()

    def __call__(self, logits: np.ndarray) -> int:
        chances = self.chances(logits)
        return int(self.generator.choice(len(chances), p=chances) if self.temperature else chances.argmax())

    def chances(self, logits: np.ndarray) -> np.ndarray:
        """Temperature, then top-k, then top-p, which is the order in `transformers`."""
        logits = logits[: self.vocab_size].astype(np.float64)
        if not np.isfinite(logits.max()):  # a plugin may rule out some tokens with -inf
            raise NotFinite(
                "the model's logits are not finite; its weights have diverged, so try an earlier checkpoint"
            )
        logits[[token for token in self.banned if 0 <= token < len(logits)]] = -np.inf
        if not self.temperature:
            return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / self.temperature)
        if self.top_k or self.top_p < 1:
            order = np.argsort(-weights, kind="stable")
            totals = weights[order[: self.top_k or None]].cumsum()
            weights[order[np.searchsorted(totals, self.top_p * totals[-1]) + 1 :]] = 0
        return weights / weights.sum()

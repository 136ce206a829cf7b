"""Log-likelihoods and continuations of any number of texts, each of its own length, on the trainer's mesh.

Each text has a row to itself, so nothing in the model can mix two. Rows of nearly one length are padded at the end to
the same, and go through the model together. There are only a few such shapes, since JAX compiles each.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from common.backend.decoding import continuations
from common.backend.sampling import Sampler
from common.cluster.peers import Peers
from common.errors import Fault
from common.mesh.layout import Layout
from common.step.backend import Backend
from common.step.batch import Batch

Ids = Sequence[int]
_SHORTEST_STEP = 64
_STEPS_IN_A_DOUBLING = 4  # so padding adds less than a quarter


class Inference:
    """Every rank makes the same calls, and gets the same results."""

    def __init__(self, backend: Backend, layout: Layout, peers: Peers, tokens_at_once: int) -> None:
        """A data-parallel rank takes `tokens_at_once` in one pass, or a single row if that is longer."""
        self._backend = backend
        self._layout = layout
        self._peers = peers
        self._tokens_at_once = tokens_at_once
        self._scorer = cache(lambda rows, length: backend.scorer(rows, length))

    def log_likelihoods(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        """Of each continuation after its context; and whether greedy decoding would give just that continuation."""
        found: dict[int, tuple[float, bool]] = {}
        texts = [[*context, *continuation] for context, continuation in pairs]
        for rows, length in self._passes([len(text) - 1 for text in texts]):
            tokens = np.zeros((len(rows), length + 1), np.int32)
            counted = np.zeros((len(rows), length), bool)
            for row, number in enumerate(rows):
                tokens[row, : len(texts[number])] = texts[number]
                counted[row, len(pairs[number][0]) - 1 : len(texts[number]) - 1] = True
            scores = self._scorer(len(rows), length)(Batch(tokens, counted=counted))
            if np.isnan(scores.loss).any():
                raise Fault("a log-likelihood is no number; the weights have diverged, so try an earlier checkpoint")
            sums = -scores.loss.sum(axis=1, dtype=np.float64)
            is_greedy = ((scores.predicted == tokens[:, 1:]) | ~counted).all(axis=1)
            found |= dict(zip(rows, zip(sums.tolist(), is_greedy.tolist(), strict=True), strict=True))
        return [found[number] for number in range(len(pairs))]

    def continuations(
        self,
        prompts: Sequence[Ids],
        most: int,
        sampler: Sampler,
        is_over: Callable[[int, Ids], bool],
        on_token: Callable[[], None] = lambda: None,
    ) -> list[list[int]]:
        """Up to `most` new tokens for each prompt. `is_over` gets a prompt's number and its new tokens so far."""

        def choose(logits: np.ndarray) -> np.ndarray:
            """Hosts that round differently must not part."""
            on_token()
            return np.array(self._peers.gather("the next tokens", [*map(sampler, logits)])[0])

        def of_pass(rows: list[int], length: int) -> list[list[int]]:
            some = [prompts[number] for number in rows]
            return continuations(self._backend, some, length, most, choose, lambda row, new: is_over(rows[row], new))

        found: dict[int, list[int]] = {}
        for rows, length in self._passes([*map(len, prompts)], room=most):
            found |= dict(zip(rows, of_pass(rows, length), strict=True))
        return [found[number] for number in range(len(prompts))]

    def _passes(self, lengths: Sequence[int], room: int = 0) -> Iterator[tuple[list[int], int]]:
        """Each pass's texts by number, filled up with copies, and its length. What will not fit fails first."""
        dp = self._layout.dp
        longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])
        for length, alike in groupby(longest_first, lambda number: self._padded(lengths[number])):
            numbers = list(alike)
            enough = 1 << ((len(numbers) - 1) // dp).bit_length()  # a power of two
            size = dp * min(enough, max(1, self._tokens_at_once // (length + room)))
            for first in range(0, len(numbers), size):
                yield np.resize(numbers[first : first + size], size).tolist(), length

    def _padded(self, length: int) -> int:
        step = max(_SHORTEST_STEP, (1 << length.bit_length()) // 2 // _STEPS_IN_A_DOUBLING)
        return self._layout.padded(length + -length % step)

"""From a backend's logits to text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from common.data.tokenizer import Tokenizer
from common.step.backend import Backend

_LENGTH_STEP = 128  # prompts of nearly one length share their compiled programs


def decode(
    backend: Backend, prompt: Sequence[int], sample: Callable[[np.ndarray], int], most: int, ends: Collection[int]
) -> Iterator[int]:
    """Up to `most` new tokens. One of `ends` stops it, and is left out."""
    feed = backend.prefill([prompt], len(prompt) + -len(prompt) % _LENGTH_STEP, most)
    token = prompt[-1]
    for _ in range(most):
        (logits,) = feed(np.array([token]))
        if (token := sample(logits)) in ends:
            return
        yield token


def stream_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text as soon as it is certain. A token may hold part of a character, and its spacing depends on the last."""
    shown, pending, text = list(prompt), [], ""
    for token in tokens:
        pending.append(token)
        text = tokenizer.decode(shown + pending)[len(tokenizer.decode(shown)) :]
        if text and not text.endswith("\ufffd"):
            yield text
            shown, pending, text = pending, [], ""
    if text:
        yield text

"""Tokens as text, with those that count as targets between marks."""

from itertools import groupby

import numpy as np

from common.data.tokenizer import Tokenizer

OPEN, CLOSE = "⟦", "⟧"
LEGEND = f"what counts in the loss stands in {OPEN}brackets{CLOSE}"


def marked_text(tokenizer: Tokenizer | None, tokens: np.ndarray, counted: np.ndarray) -> str:
    """With no tokenizer, the ids."""
    parts = []
    for counts, run in groupby(zip(tokens.tolist(), counted.tolist(), strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        parts.append(f"{OPEN}{text}{CLOSE}" if counts else text)
    return "".join(parts)

"""Encodes a text of any length in pieces, to the ids that it has as a whole.

A tokenizer needs about 200 bytes for each character that it is given at once. No place is safe to cut for every
tokenizer, so each cut is proved by trial. A piece is encoded behind a margin of the text before it, whose own ids are
then dropped: that way it gets no start-of-text treatment. A cut holds if

- the margin's ids stay the same when more text follows, so no token spans the cut, and
- the margin ends in the same ids as the piece before it, so it has fallen into step with the whole.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

PIECE = 2**17  # characters
_MARGIN = 2048
_IN_STEP = 16  # ids
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)\s")

Encode = Callable[[str], list[int]]


def encode_in_pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    start, dropped, reach = 0, 0, PIECE
    while len(text) - start > reach + PIECE:
        if found := _token_edge(encode, text, start + reach):
            cut, margin = found
            ids = encode(text[start:cut])[dropped:]
            if ids[-_IN_STEP:] == margin[-_IN_STEP:]:
                yield ids
                start, dropped, reach = cut - _MARGIN, len(margin), PIECE
                continue
        reach += reach // 4
    yield encode(text[start:])[dropped:]


def _token_edge(encode: Encode, text: str, near: int) -> tuple[int, list[int]] | None:
    """A place that no token spans, and the ids of the margin before it."""
    word_ends = [match.start() for match in islice(_WORD_END.finditer(text, near, near + _MARGIN), _TRIES)]
    for cut in (*word_ends, *range(near, near + _TRIES)):
        margin = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(margin)] == margin:
            return cut, margin
    return None

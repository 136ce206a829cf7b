"""How a shard stores a preference pair: as one document, `prompt[:-1] | prompt[-1] chosen | prompt[-1] rejected`.

Each answer's part begins with the prompt's last token, so that its first target is predicted within it. In the mask,
a token's lowest bit says whether it counts, and the next two say which part it is in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.data.tokenizer import Tokenizer, marked_text
from common.mesh.ring_plan import CHOSEN, PROMPT, REJECTED

# Follows the last token's byte. It tells pairs from conversations where the record is lost, and a release that knows
# no pairs refuses the mask for its size.
MASK_TRAILER = b"preference pairs"


class Side(NamedTuple):
    """The prompt with one of the answers."""

    ids: np.ndarray
    counted: np.ndarray


def shared_length(chosen: Side, rejected: Side) -> int:
    """Of the prompt: the tokens that both begin with, up to the first that counts in either."""
    first_counted = min(int(chosen.counted.argmax()), int(rejected.counted.argmax()))
    return common_length(chosen.ids[:first_counted].tolist(), rejected.ids.tolist())


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the beginning that they share."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def stored(chosen: Side, rejected: Side, shared: int) -> tuple[np.ndarray, np.ndarray]:
    """The document's tokens, and its bytes of the mask."""
    last = shared - 1
    parts = np.repeat([PROMPT, CHOSEN, REJECTED], [last, len(chosen.ids) - last, len(rejected.ids) - last])
    counted = np.r_[chosen.counted, rejected.counted[last:]]
    return np.r_[chosen.ids, rejected.ids[last:]], (parts << 1 | counted).astype(np.uint8)


def counted_in(mask: np.ndarray) -> np.ndarray:
    return (mask & 1).astype(bool)


def parts_in(mask: np.ndarray) -> np.ndarray:
    return mask >> 1


def is_one_pair(parts: np.ndarray) -> bool:
    return bool(parts[-1] == REJECTED and (parts == CHOSEN).any() and (parts[1:] >= parts[:-1]).all())


def documents_of(parts: np.ndarray, share_prompts: bool) -> list[np.ndarray]:
    """The documents that a pair becomes in a row, each as places in the stored one."""
    if share_prompts:
        return [np.arange(len(parts))]
    return [np.flatnonzero(parts != REJECTED), np.flatnonzero(parts != CHOSEN)]


def labelled_texts(
    tokenizer: Tokenizer | None, tokens: np.ndarray, counted: np.ndarray, parts: np.ndarray
) -> dict[str, str]:
    """A document's parts as marked text, by name. The prompt's last token is shown once, with the prompt."""
    places = {"prompt": np.arange(np.count_nonzero(parts == PROMPT) + 1)}
    for name, part in (("chosen", CHOSEN), ("rejected", REJECTED)):
        if (parts == part).any():
            places[name] = np.flatnonzero(parts == part)[1:]
    return {name: marked_text(tokenizer, tokens[at], counted[at]) for name, at in places.items()}

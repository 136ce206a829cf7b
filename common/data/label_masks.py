"""Finds the label masks that other tools store beside their tokens, in the same formats and with the same suffixes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.data.seal import Seal
from common.data.shards import header_bytes

_NAME = re.compile(r"(?<![a-z])(labels?|targets|[a-z]*masks?|(position|segment|token_type)_ids)(?![a-z])")
# The bytes of 0 and 1 as an integer or a bool; as float32 or bfloat16; as float16; as float64.
_BYTES_OF_MASKS = ({0, 1}, {0, 0x80, 0x3F}, {0, 0x3C}, {0, 0xF0, 0x3F})
_HEAD_BYTES = 2048
_FEWEST_TO_JUDGE = 64  # bytes


def find_label_mask(paths: Sequence[Path]) -> Path | None:
    """No single sign is enough: a corpus may be called `food_labels`, and a toy task may have two tokens."""
    contents = {path: _zeros_and_ones(path) for path in paths}
    named = {path for path in paths if _NAME.search(path.name.lower())}
    tokens = [path for path in paths if path not in named and not contents[path]]
    sizes = {path.stat().st_size for path in tokens if path.exists()} if named else set()
    for path in paths:
        if path in named and (contents[path] or (path.exists() and path.stat().st_size in sizes)):
            return path
        if tokens and _is_no_constant_token(contents[path]):
            return path
    return None


def _zeros_and_ones(path: Path) -> bytes:
    """Samples of a file that holds no other values. Of any other file, nothing."""
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
            offset = header_bytes(head)
            if not _could_be_mask(head[offset:]):
                return b""
            samples = Seal(path, offset).samples(file)
    except OSError:  # told when the shard is opened
        return b""
    return samples if _could_be_mask(samples) else b""


def _could_be_mask(content: bytes) -> bool:
    found = set(content)
    return any(found <= allowed for allowed in _BYTES_OF_MASKS)


def _is_no_constant_token(samples: bytes) -> bool:
    if len(samples) < _FEWEST_TO_JUDGE:
        return False
    words = np.frombuffer(samples, np.uint64, len(samples) // 8)
    return bool((words != words[0]).any()) or set(samples) == {1}

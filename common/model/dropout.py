"""Dropout on the adapters' inputs. A mask is a hash of what it belongs to, so there is no generator and no state.

    a token's key   hash(seed, step, row, position)      on the host
    in a layer      hash(that, the layer's number)
    for an adapter  hash(that, the name of its A)
    for an input    hash(that, the column)               dropped if it lies in the lowest share of the range

So every mesh, micro-batch size and backend draws the same masks, and a recomputed block draws them again. The hash
uses only operators that NumPy, PyTorch and JAX share, all pointwise, so a compiler fuses it into the mask's reader.
"""

from typing import Any

import numpy as np

_RANGE = 2**31  # with no sign bit in use, every integer type of 32 bits or more gives the same values
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def token_keys(seed: int, origins: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`origins` ends in an axis of step and row, as in a `Batch`. Its other axes broadcast against `positions`."""
    steps, rows = np.moveaxis(origins.astype(np.int64), -1, 0)
    return _hash(_hash(_hash(steps, _key_of(str(seed))), rows), positions).astype(np.int32)


def in_layer(keys: Any, layer: Any) -> Any:
    return _hash(keys, layer)


def is_kept(keys_BT: Any, leaf: str, columns_I: Any, rate: float) -> Any:
    """[B, T, I], from a layer's keys. The columns count from the start of the whole input, wherever tp cuts it."""
    return _hash(_hash(keys_BT, _key_of(leaf))[..., None], columns_I) >= int(rate * _RANGE)


def _key_of(text: str) -> int:
    """In plain arithmetic, which PyTorch's compiler can follow to a constant."""
    key = 0
    for letter in text:
        key = _hash(key, ord(letter))
    return key


def _hash(key: Any, counter: Any) -> Any:
    """A product carries each bit upwards and a shift brings it down, so after two rounds each bit has reached all."""
    x = key ^ counter
    for multiplier in _MULTIPLIERS:
        x ^= x >> 15
        x *= multiplier
        x &= _RANGE - 1
    x ^= x >> 15
    return x

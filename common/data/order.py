"""A shuffle that needs no index array: a keyed permutation, evaluated only where it is asked."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_ROUNDS = 6

Key = tuple[int, ...]


def permute(indices: np.ndarray, size: int, key: Key) -> np.ndarray:
    """Where the permutation of `range(size)` that `key` selects sends each of `indices`."""
    return permute_each(indices, [size] * len(indices), [key] * len(indices))


def permute_each(indices: np.ndarray, sizes: Sequence[int], keys: Sequence[Key]) -> np.ndarray:
    """Each index under a permutation of its own, all at once: a step may draw on hundreds of sources."""
    round_keys = np.array([_round_keys(key) for key in keys], np.uint64).reshape(-1, _ROUNDS)
    half_bits = np.array([_half_bits(size) for size in sizes], np.uint64)
    return _permuted(indices, half_bits, np.array(sizes, np.uint64), round_keys)


def _permuted(indices: np.ndarray, half_bits: np.ndarray, limits: np.ndarray, round_keys: np.ndarray) -> np.ndarray:
    values = _feistel(indices.astype(np.uint64), half_bits, round_keys)
    # The network permutes a power of four; following its cycles back into range keeps it a permutation.
    while (outside := values >= limits).any():
        values[outside] = _feistel(values[outside], half_bits[outside], round_keys[outside])
    return values.astype(np.int64)


@lru_cache(2**14)
def _round_keys(key: Key) -> np.ndarray:
    return np.random.SeedSequence(key).generate_state(_ROUNDS, np.uint64)


def _feistel(values: np.ndarray, half_bits: np.ndarray, round_keys: np.ndarray) -> np.ndarray:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = values >> half_bits, values & mask
    for round_key in round_keys.T:
        mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    return (left << half_bits) | right


def permute_all(size: int, key: Key) -> np.ndarray:
    """The whole of `permute`'s permutation, for where an index array is needed anyway."""
    return _permuted(
        np.arange(size),
        np.full(size, _half_bits(size), np.uint64),
        np.full(size, size, np.uint64),
        np.broadcast_to(_round_keys(key), (size, _ROUNDS)),
    )


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)

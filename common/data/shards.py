"""Finding shard files and reading their headers."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from common.files import natural_key

SUFFIXES = (".npy", ".bin")


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int


def find_shards(key: str, patterns: Sequence[str]) -> list[Path]:
    """Each pattern's files in natural name order, the patterns in the order given."""
    found = []
    for pattern in patterns:
        path = Path(pattern)
        if path.is_file():
            matches = [path]
        else:
            candidates = path.iterdir() if path.is_dir() else map(Path, glob.glob(pattern))  # noqa: PTH207
            matches = [file for file in candidates if file.suffix.lower() in SUFFIXES and file.is_file()]
        if not matches:
            raise InputError(f"{key}={pattern} matches no .npy or .bin file; check the path")
        found += sorted(matches, key=natural_key)
    return found


def open_shard(path: Path, vocab_size: int) -> Shard:
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            if array.ndim != 1 or array.dtype.kind not in "iu":
                raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not one row of integers")
            return Shard(path, array.dtype, array.offset, len(array))
        dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        length, spare = divmod(path.stat().st_size, dtype.itemsize)
        if spare:
            raise ValueError(f"its size is not a whole number of {dtype} tokens")
        return Shard(path, dtype, 0, length)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a token shard: {error}; copy or prepare it again") from None

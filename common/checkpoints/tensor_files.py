"""The safetensors format, by ranges of bytes. The library writes only from memory, and NumPy gets no FP8 from it."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from common.errors import InputError
from common.files import in_blocks

FLOAT_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TYPES = {code: name for name, code in FLOAT_CODES.items()} | {"U8": "uint8", "F8_E4M3": ml_dtypes.float8_e4m3fn}
_COPIED_AT_ONCE = 2**25  # bytes


class StoredTensor(NamedTuple):
    """In a file, as its header describes it."""

    name: str
    code: str
    shape: tuple[int, ...]
    nbytes: int
    path: Path
    offset: int

    def elements(self, start: int, stop: int) -> np.ndarray:
        """Of the flattened tensor. Narrow floats come as fp32."""
        dtype = np.dtype(_TYPES[self.code])
        values = self._bytes(start * dtype.itemsize, stop * dtype.itemsize).view(dtype)
        return values if dtype in (np.float64, np.uint8) else values.astype(np.float32, copy=False)

    def content(self) -> Iterator[np.ndarray]:
        return (self._bytes(*block) for block in in_blocks(self.nbytes, _COPIED_AT_ONCE))

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        try:
            values = np.fromfile(self.path, np.uint8, stop - start, offset=self.offset + start)
        except OSError as error:
            raise InputError(f"cannot read {self.path} any more: {error}; restore it") from None
        if len(values) < stop - start:
            raise InputError(f"cannot read {self.path} any more: it has been cut; restore it")
        return values


class NewTensor(NamedTuple):
    """Floats that are still to be written. A generator of `pieces` holds only one of them in memory."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    pieces: Iterable[np.ndarray]

    @property
    def code(self) -> str:
        return FLOAT_CODES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def content(self) -> Iterator[np.ndarray]:
        return (np.ascontiguousarray(piece, self.dtype).ravel().view(np.uint8) for piece in self.pieces)


def tensors_in(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header against the file
            (length,) = struct.unpack("<Q", file.read(8))
            entries = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}; download or export the model again") from None
    entries.pop("__metadata__", None)
    found = []
    for name, entry in entries.items():
        start, stop = entry["data_offsets"]
        found.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), stop - start, path, 8 + length + start))
    return found


def copy_tensors(tensors: Sequence[StoredTensor | NewTensor], path: Path) -> None:
    """Into a new file, a piece at a time."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    spans = pairwise(accumulate((tensor.nbytes for tensor in tensors), initial=0))
    for tensor, span in zip(tensors, spans, strict=True):
        entries[tensor.name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in tensors:
            file.writelines(piece.data for piece in tensor.content())

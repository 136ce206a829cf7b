"""The safetensors format, by ranges of bytes. The library writes only from memory, and NumPy gets no FP8 from it."""

import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from common.errors import InputError

FLOAT_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TYPES = {code: name for name, code in FLOAT_CODES.items()} | {"U8": "uint8", "F8_E4M3": ml_dtypes.float8_e4m3fn}
_COPIED_AT_ONCE = 2**25  # bytes


class Listed(NamedTuple):
    """A tensor as a header describes it."""

    name: str
    code: str
    shape: tuple[int, ...]
    nbytes: int


class InFile(NamedTuple):
    listed: Listed
    path: Path
    offset: int

    def elements(self, start: int, stop: int) -> np.ndarray:
        """Of the flattened tensor. Narrow floats come as fp32."""
        dtype = np.dtype(_TYPES[self.listed.code])
        values = self._bytes(start * dtype.itemsize, stop * dtype.itemsize).view(dtype)
        return values if dtype in (np.float64, np.uint8) else values.astype(np.float32, copy=False)

    def copy_to(self, file: BinaryIO) -> None:
        for start in range(0, self.listed.nbytes, _COPIED_AT_ONCE):
            file.write(self._bytes(start, min(start + _COPIED_AT_ONCE, self.listed.nbytes)).data)

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        try:
            values = np.fromfile(self.path, np.uint8, stop - start, offset=self.offset + start)
        except OSError as error:
            raise InputError(f"cannot read {self.path} any more: {error}; restore it") from None
        if len(values) < stop - start:
            raise InputError(f"cannot read {self.path} any more: it has been cut; restore it")
        return values


def tensors_in(path: Path) -> list[InFile]:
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
        found.append(
            InFile(Listed(name, entry["dtype"], tuple(entry["shape"]), stop - start), path, 8 + length + start)
        )
    return found


def of_floats(name: str, shape: tuple[int, ...], dtype: str) -> Listed:
    return Listed(name, FLOAT_CODES[dtype], shape, math.prod(shape) * np.dtype(dtype).itemsize)


def header(tensors: Iterable[Listed]) -> bytes:
    """Their bytes must follow it, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        end = offset + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_floats(file: BinaryIO, values: np.ndarray, dtype: str) -> None:
    file.write(np.ascontiguousarray(values, dtype).ravel().view(np.uint8).data)


def copy_tensors(tensors: list[InFile], path: Path) -> None:
    with path.open("wb") as file:
        file.write(header(tensor.listed for tensor in tensors))
        for tensor in tensors:
            tensor.copy_to(file)

"""Reads the PyTorch backend's files without torch, and without unpickling anything."""

import io
import struct
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from common.checkpoints.manifest import Damaged
from common.files import read_json
from common.model.parameters import Kind, Parameter, StateReader

INDEX = "index.json"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; ends with the lengths of its name and its extra field


def dcp_reader(folder: Path) -> StateReader:
    index = read_json(folder / INDEX, limit_mb=1024)
    values_offset = cache(_find_values)

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        parts = []
        for chunk in sorted(index.get(f"{kind}.{parameter.stored_name}", ()), key=lambda chunk: chunk["start"]):
            first, last = max(start, chunk["start"]), min(stop, chunk["start"] + chunk["count"])
            if first < last:
                path, dtype = folder / Path(chunk["file"]).name, np.dtype(chunk["dtype"])
                offset = values_offset(path, chunk["offset"], chunk["bytes"])
                offset += (first - chunk["start"]) * dtype.itemsize
                parts.append(np.fromfile(path, dtype, last - first, offset=offset))
        if sum(map(len, parts)) != stop - start:
            raise Damaged(f"{folder} lacks the {kind} of {parameter.name}; use the code that wrote it")
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return read


def _find_values(path: Path, offset: int, size: int) -> int:
    """A chunk is a zip archive whose one storage member holds the raw values, uncompressed."""
    with path.open("rb") as file, zipfile.ZipFile(_Window(file, offset, size)) as archive:
        member = next(member for member in archive.infolist() if member.filename.endswith("/data/0"))
        header = file.seek(offset + member.header_offset)
        return header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))


class _Window(io.RawIOBase):
    """A part of a file, as if it were the whole."""

    def __init__(self, file: io.BufferedReader, offset: int, size: int) -> None:
        self._file, self._start, self._end = file, offset, offset + size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._end}[whence]
        return self._file.seek(origin + offset) - self._start

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._file.tell()
        return self._file.read(left if size < 0 else min(size, left))

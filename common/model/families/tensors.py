"""How a file holds a run of a parameter's elements: under which names, in which order, and as which values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.model.parameters import Kind

Elements = Callable[[int, int], np.ndarray]  # from a start to a stop, of a flattened tensor

FP8 = "F8_E4M3"  # as safetensors spells it
_MX_BLOCK, _MX_BIAS = 32, 127  # values that share a scale; the stored scale that means 2**0
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # by byte, whose low half comes first


class Entry(NamedTuple):
    """What a safetensors file lists under one name."""

    name: str
    shape: tuple[int, ...]
    code: str | None = None  # its type, as safetensors spells it; None: any float of 16 bits or more


@dataclass(frozen=True)
class Tensor:
    """For other order or values, override `load` and `store`. For a quantised form, `entries` and `widened`."""

    name: str
    shape: tuple[int, ...]  # in the file

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def entries(self) -> list[Entry]:
        return [Entry(self.name, self.shape)]

    def widened(self, entries: list[Elements], start: int, stop: int) -> np.ndarray:
        """The file's elements `start` to `stop` as floats, from those of its `entries`."""
        return entries[0](start, stop)

    def load(self, kind: Kind, stored: Elements, start: int, stop: int) -> np.ndarray:
        """Our elements `start` to `stop`. `stored` gives such a range of the file's."""
        return stored(start, stop)

    def store(self, kind: Kind, values: np.ndarray) -> np.ndarray:
        """The file's elements, from all of ours."""
        return values

    def written_as(self, dtype: str) -> str:
        """Its type in an export of this type."""
        return dtype


class NeverNarrowed(Tensor):
    """Its last bits decide between experts, so transformers keeps it in fp32 too."""

    def written_as(self, dtype: str) -> str:
        return dtype if dtype == "float64" else "float32"


class GainLessOne(Tensor):
    """The moments are those of the gain itself."""

    def load(self, kind: Kind, stored: Elements, start: int, stop: int) -> np.ndarray:
        return stored(start, stop) + 1 if kind == "weights" else stored(start, stop)

    def store(self, kind: Kind, values: np.ndarray) -> np.ndarray:
        return values - 1 if kind == "weights" else values


@dataclass(frozen=True)
class BlockFp8(Tensor):
    """8-bit floats, and a factor for each block of the last two axes. The blocks at the edges may be cut short."""

    block: tuple[int, int]

    @property
    def entries(self) -> list[Entry]:
        grid = (-(-size // block) for size, block in zip(self.shape[-2:], self.block, strict=True))
        return [Entry(self.name, self.shape, FP8), Entry(f"{self.name}_scale_inv", (*self.shape[:-2], *grid))]

    def widened(self, entries: list[Elements], start: int, stop: int) -> np.ndarray:
        narrow, scales = entries
        (height, width), (down, across) = self.shape[-2:], self.entries[1].shape[-2:]
        first, last = start // width, -(-stop // width)
        matrices, rows = np.divmod(np.arange(first, last), height)
        bands = matrices * down + rows // self.block[0]
        by_band = scales(int(bands[0]) * across, int(bands[-1] + 1) * across).reshape(-1, across)
        factors = by_band.repeat(self.block[1], axis=1)[bands - bands[0], :width]
        return narrow(start, stop) * factors.ravel()[start % width :][: stop - start]


class Mxfp4(Tensor):
    """Two 4-bit floats to a byte, and a power of two for each 32 of them along the last axis."""

    @property
    def entries(self) -> list[Entry]:
        blocks = (*self.shape[:-1], -(-self.shape[-1] // _MX_BLOCK))
        return [
            Entry(f"{self.name}_blocks", (*blocks, _MX_BLOCK // 2), "U8"),
            Entry(f"{self.name}_scales", blocks, "U8"),
        ]

    def widened(self, entries: list[Elements], start: int, stop: int) -> np.ndarray:
        blocks, scales = entries
        first, last = start // _MX_BLOCK, -(-stop // _MX_BLOCK)
        values = _FP4_PAIRS.take(blocks(first * _MX_BLOCK // 2, last * _MX_BLOCK // 2), axis=0).reshape(-1, _MX_BLOCK)
        with np.errstate(over="ignore", invalid="ignore"):  # a scale of 255 means NaN, which the start refuses
            values *= np.ldexp(np.float32(1), scales(first, last).astype(np.int32) - _MX_BIAS)[:, None]
        return values.ravel()[start % _MX_BLOCK :][: stop - start]

"""Reads and writes the safetensors files of a Hugging Face folder, never more than a matrix or an expert at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from common.checkpoints.tensor_files import FLOAT_CODES, InFile, Listed, header, of_floats, tensors_in, write_floats
from common.config.schema import ModelConfig
from common.errors import InputError
from common.files import read_json, write_json
from common.model.families import require_family
from common.model.families.base import Family
from common.model.families.config_json import fp8_block
from common.model.families.tensors import FP8, BlockFp8, Entry, Tensor
from common.model.parameters import Kind, Parameter, StateReader
from common.model.table import stock_parameters

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPARED_AT_ONCE = 2**23  # elements


def has_own_head(folder: Path, family: Family) -> bool:
    """Whether a head is stored that is no copy of the embedding. transformers then leaves the two untied."""
    found = _list_tensors(folder, family) if (folder / _SINGLE).exists() or (folder / _INDEX).exists() else {}
    head, embedding = (found.get(name) for name in _head_and_embedding(family))
    if not (head and embedding):
        return False
    shape, codes = head.listed.shape, {head.listed.code, embedding.listed.code}
    if shape != embedding.listed.shape or not codes <= set(FLOAT_CODES.values()):
        return True
    size = math.prod(shape)
    spans = ((start, min(size, start + _COMPARED_AT_ONCE)) for start in range(0, size, _COMPARED_AT_ONCE))
    return not all(np.array_equal(head.elements(*span), embedding.elements(*span), equal_nan=True) for span in spans)


def _head_and_embedding(family: Family) -> list[str]:
    return [f"{family.modules[leaf][0]}.weight" for leaf in ("head", "embed")]


def carried_in(folder: Path, model: ModelConfig) -> list[InFile]:
    family = require_family(model)
    return [held for name, held in _list_tensors(folder, family).items() if family.carries(name, model)]


def hf_reader(folder: Path, model: ModelConfig) -> StateReader:
    """Checks at once that the files hold this model's tensors, in its shapes, and nothing that it would ignore."""
    family = require_family(model)
    found = _list_tensors(folder, family)
    head, embedding = _head_and_embedding(family)
    if model.tie_embeddings and head in found and not has_own_head(folder, family):
        found.setdefault(embedding, found.pop(head))  # a tied matrix may be stored under either name, or both
    has_fp8 = family.comes_in_fp8 and any(held.listed.code == FP8 for held in found.values())
    block = fp8_block(read_json(folder / "config.json")) if has_fp8 else None

    def as_held(tensor: Tensor) -> Tensor:
        """Each release leaves other matrices unquantised."""
        is_fp8 = tensor.name in found and found[tensor.name].listed.code == FP8 and len(tensor.shape) > 1
        return BlockFp8(tensor.name, tensor.shape, block) if block and is_fp8 else tensor

    tensors = {}
    for parameter in stock_parameters(model):
        other = family.other_tensors(parameter)
        is_other = other and all(entry.name in found for entry in other[0].entries)
        tensors[parameter.name] = [*map(as_held, other if is_other else family.tensors(parameter))]
    expected = {entry.name: entry for some in tensors.values() for tensor in some for entry in tensor.entries}
    for entry in expected.values():
        _require_entry(folder, entry, found.get(entry.name))
    if extra := [
        name for name in found if not (name in expected or family.ignores(name) or family.carries(name, model))
    ]:
        raise InputError(
            f"{folder} holds {extra[0]}, which its config.json has no place for; use the model with its own config.json"
        )

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        parts = []
        for tensor in tensors[parameter.name]:
            first, last = max(start, 0), min(stop, tensor.size)
            if first < last:
                stored = partial(tensor.widened, [found[entry.name].elements for entry in tensor.entries])
                parts.append(tensor.load(kind, stored, first, last))
            start, stop = start - tensor.size, stop - tensor.size
        return np.concatenate(parts)

    return read


def _require_entry(folder: Path, entry: Entry, held: InFile | None) -> None:
    if not held:
        raise InputError(f"{folder} lacks the tensor {entry.name}; download or export the model again")
    code, shape = held.listed.code, held.listed.shape
    if shape != entry.shape or code not in ([entry.code] if entry.code else FLOAT_CODES.values()):
        raise InputError(
            f"{held.path} holds {entry.name} as {code} {shape}, but config.json means {entry.code or 'floats'} "
            f"of shape {entry.shape}; use the unquantised model with its own config.json"
        )


class _Written(NamedTuple):
    """A tensor of an export, which begins at `start` in its parameter."""

    parameter: Parameter
    tensor: Tensor
    start: int
    dtype: str

    @property
    def listed(self) -> Listed:
        return of_floats(self.tensor.name, self.tensor.shape, self.dtype)

    def write(self, file: BinaryIO, read: StateReader, kind: Kind) -> None:
        piece = self.tensor
        if self.parameter.experts and len(piece.shape) > len(self.parameter.shape):  # it has all experts of a layer
            piece = replace(piece, shape=(1, *piece.shape[1:]))
        for start in range(self.start, self.start + self.tensor.size, piece.size):
            write_floats(file, piece.store(kind, read(kind, self.parameter, start, start + piece.size)), self.dtype)


def write_tensors(
    folder: Path,
    read: StateReader,
    kind: Kind,
    model: ModelConfig,
    dtype: str,
    file_bytes: int,
    carried: Sequence[InFile] = (),
) -> None:
    """What is `carried` keeps its names and its types."""
    family = require_family(model)

    members: list[_Written | InFile] = []
    for parameter in stock_parameters(model):
        tensors = family.tensors(parameter)
        for tensor, start in zip(tensors, accumulate((one.size for one in tensors), initial=0), strict=False):
            members.append(_Written(parameter, tensor, start, tensor.written_as(dtype)))
    members += carried
    sizes = [member.listed.nbytes for member in members]
    files = [members[span] for span in _spans_within(sizes, file_bytes)]
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, some in enumerate(files, start=1):
        name = _SINGLE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        contents = [member.listed for member in some]
        weight_map |= {tensor.name: name for tensor in contents}
        with (folder / name).open("wb") as file:
            file.write(header(contents))
            for member in some:
                if isinstance(member, InFile):
                    member.copy_to(file)
                else:
                    member.write(file, read, kind)
    if len(files) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map})


def _spans_within(sizes: list[int], limit: int) -> list[slice]:
    """One that is larger than the limit stands alone."""
    spans, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            spans.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*spans, slice(start, None)]


def _list_tensors(folder: Path, family: Family) -> dict[str, InFile]:
    """By the names that the family writes."""
    if (folder / _SINGLE).exists():
        names = [_SINGLE]
    elif (folder / _INDEX).exists():
        places = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(places, dict):
            raise InputError(f"{folder / _INDEX} has no weight_map; download or export the model again")
        names = sorted({Path(str(name)).name for name in places.values()})
    else:
        raise InputError(
            f"{folder} has no {_SINGLE}. Pickled weights (.bin, .pt) are never loaded: convert them with "
            "transformers' from_pretrained and save_pretrained"
        )
    return {family.as_written(held.listed.name): held for name in names for held in tensors_in(folder / name)}

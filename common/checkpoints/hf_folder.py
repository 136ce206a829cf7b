"""Reads and writes the safetensors files of a Hugging Face folder, never more than a matrix or an expert at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.checkpoints.tensor_files import FLOAT_CODES, NewTensor, StoredTensor, copy_tensors, tensors_in
from common.config.schema import ModelConfig
from common.errors import InputError
from common.files import in_blocks, read_json, write_json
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
    if head.shape != embedding.shape or not {head.code, embedding.code} <= set(FLOAT_CODES.values()):
        return True
    spans = in_blocks(math.prod(head.shape), _COMPARED_AT_ONCE)
    return not all(np.array_equal(head.elements(*span), embedding.elements(*span), equal_nan=True) for span in spans)


def _head_and_embedding(family: Family) -> list[str]:
    return [f"{family.modules[leaf][0]}.weight" for leaf in ("head", "embed")]


def carried_in(folder: Path, model: ModelConfig) -> list[StoredTensor]:
    family = require_family(model)
    return [held for name, held in _list_tensors(folder, family).items() if family.carries(name, model)]


def hf_reader(folder: Path, model: ModelConfig) -> StateReader:
    """Checks at once that the files hold this model's tensors, in its shapes, and nothing that it would ignore."""
    family = require_family(model)
    found = _list_tensors(folder, family)
    head, embedding = _head_and_embedding(family)
    if model.tie_embeddings and head in found and not has_own_head(folder, family):
        found.setdefault(embedding, found.pop(head))  # a tied matrix may be stored under either name, or both
    has_fp8 = family.comes_in_fp8 and any(held.code == FP8 for held in found.values())
    block = fp8_block(read_json(folder / "config.json")) if has_fp8 else None

    def as_held(tensor: Tensor) -> Tensor:
        """Each release leaves other matrices unquantised."""
        is_fp8 = tensor.name in found and found[tensor.name].code == FP8 and len(tensor.shape) > 1
        return BlockFp8(tensor.name, tensor.shape, block) if block and is_fp8 else tensor

    tensors = {}
    for parameter in stock_parameters(model):
        other = family.other_tensors(parameter)
        is_other = other and all(entry.name in found for entry in other[0].entries)
        tensors[parameter.name] = [*map(as_held, other if is_other else family.tensors(parameter))]
    expected = {entry.name: entry for some in tensors.values() for tensor in some for entry in tensor.entries}
    for entry in expected.values():
        _require_entry(folder, entry, found.get(entry.name))
    for name in found:
        if not (name in expected or family.ignores(name) or family.carries(name, model)):
            raise InputError(
                f"{folder} holds {name}, which its config.json has no place for; use the model with its own config.json"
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


def _require_entry(folder: Path, entry: Entry, held: StoredTensor | None) -> None:
    if not held:
        raise InputError(f"{folder} lacks the tensor {entry.name}; download or export the model again")
    if held.shape != entry.shape or held.code not in ([entry.code] if entry.code else FLOAT_CODES.values()):
        raise InputError(
            f"{held.path} holds {entry.name} as {held.code} {held.shape}, but config.json means "
            f"{entry.code or 'floats'} of shape {entry.shape}; use the unquantised model with its own config.json"
        )


def write_tensors(
    folder: Path,
    read: StateReader,
    kind: Kind,
    model: ModelConfig,
    dtype: str,
    file_bytes: int,
    carried: Sequence[StoredTensor] = (),
) -> None:
    """What is `carried` keeps its names and its types."""
    family = require_family(model)
    tensors: list[NewTensor | StoredTensor] = []
    for parameter in stock_parameters(model):
        start = 0
        for tensor in family.tensors(parameter):
            pieces = _as_stored(read, kind, parameter, tensor, start)
            tensors.append(NewTensor(tensor.name, tensor.shape, tensor.written_as(dtype), pieces))
            start += tensor.size
    tensors += carried
    files = _by_file(tensors, file_bytes)
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, some in enumerate(files, start=1):
        name = _SINGLE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        copy_tensors(some, folder / name)
        weight_map |= {tensor.name: name for tensor in some}
    if len(files) > 1:
        total = sum(tensor.nbytes for tensor in tensors)
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _as_stored(read: StateReader, kind: Kind, parameter: Parameter, tensor: Tensor, start: int) -> Iterator[np.ndarray]:
    """The tensor that begins at `start` in its parameter. One that has all experts of a layer goes expert by expert."""
    has_all_experts = parameter.experts and len(tensor.shape) > len(parameter.shape)
    piece = replace(tensor, shape=(1, *tensor.shape[1:])) if has_all_experts else tensor
    for first in range(start, start + tensor.size, piece.size):
        yield piece.store(kind, read(kind, parameter, first, first + piece.size))


def _by_file(tensors: list[NewTensor | StoredTensor], limit: int) -> list[list[NewTensor | StoredTensor]]:
    """One that is larger than the limit stands alone."""
    files: list[list[NewTensor | StoredTensor]] = [[]]
    total = 0
    for tensor in tensors:
        if total and total + tensor.nbytes > limit:
            files.append([])
            total = 0
        files[-1].append(tensor)
        total += tensor.nbytes
    return files


def _list_tensors(folder: Path, family: Family) -> dict[str, StoredTensor]:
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
    return {family.as_written(held.name): held for name in names for held in tensors_in(folder / name)}

"""Reads and writes the safetensors files of a Hugging Face folder, never more than one parameter at a time."""

import json
import math
import struct
from pathlib import Path

import ml_dtypes  # noqa: F401  teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from common.config.schema import ModelConfig
from common.errors import InputError
from common.files import read_json, write_json
from common.model.huggingface import tensor_shapes
from common.model.parameters import Kind, Parameter, StateReader, parameters, read_whole

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPE_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def hf_reader(folder: Path, model: ModelConfig) -> StateReader:
    """Checks at once that the files hold this model's tensors, in its shapes, and nothing that it would ignore."""
    found = _list_tensors(folder)
    expected = {name: shape for entry in parameters(model) for name, shape in tensor_shapes(entry, model).items()}
    for name, shape in expected.items():
        if name not in found:
            raise InputError(f"{folder} lacks the tensor {name}; download or export the model again")
        path, stored_shape, code = found[name]
        if stored_shape != shape or code not in _TYPE_CODES.values():
            raise InputError(
                f"{path} holds {name} as {code} {stored_shape}, but config.json means floats of shape {shape}; "
                "use the unquantised model with its own config.json"
            )

    def read_rows(name: str, first: int, last: int) -> np.ndarray:
        with safe_open(found[name][0], "numpy") as file:
            values = file.get_slice(name)[first:last].ravel()
        return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)

    for name in found.keys() - expected.keys():
        rows = min(64, model.vocab_size)
        is_tied_copy = name == "lm_head.weight" and np.array_equal(
            read_rows(name, 0, rows), read_rows("model.embed_tokens.weight", 0, rows)
        )
        if not is_tied_copy and not name.endswith("rotary_emb.inv_freq"):
            raise InputError(
                f"{folder} holds {name}, which its config.json has no place for; use a plain Llama or Qwen3"
            )

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        width, parts = math.prod(parameter.shape[1:]), []
        for name, shape in tensor_shapes(parameter, model).items():
            first, last = max(start, 0), min(stop, math.prod(shape))
            if first < last:
                parts.append(read_rows(name, first // width, -(-last // width))[first % width :][: last - first])
            start, stop = start - math.prod(shape), stop - math.prod(shape)
        return np.concatenate(parts)

    return read


def write_tensors(folder: Path, read: StateReader, kind: Kind, model: ModelConfig, dtype: str, file_bytes: int) -> None:
    width = np.dtype(dtype).itemsize
    files: list[list[Parameter]] = [[]]
    for entry in parameters(model):
        if files[-1] and width * sum(member.size for member in (*files[-1], entry)) > file_bytes:
            files.append([])
        files[-1].append(entry)
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, members in enumerate(files, start=1):
        name = _SINGLE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        shapes = {tensor: shape for entry in members for tensor, shape in tensor_shapes(entry, model).items()}
        weight_map |= dict.fromkeys(shapes, name)
        # The library wants a file's tensors all in memory. Its header is simple, and a parameter's rows are in order.
        with (folder / name).open("wb") as file:
            file.write(_header(shapes, dtype))
            for entry in members:
                file.write(read_whole(read, kind, entry).astype(dtype, copy=False).ravel().view(np.uint8).data)
    if len(files) > 1:
        total = width * sum(entry.size for entry in parameters(model))
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _header(shapes: dict[str, tuple[int, ...]], dtype: str) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": _TYPE_CODES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _list_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    if (folder / _SINGLE).exists():
        names = [_SINGLE]
    elif (folder / _INDEX).exists():
        names = sorted({Path(name).name for name in read_json(folder / _INDEX).get("weight_map", {}).values()})
    else:
        raise InputError(
            f"{folder} has no {_SINGLE}. Pickled weights (.bin, .pt) are never loaded: convert them with "
            "transformers' from_pretrained and save_pretrained"
        )
    found: dict[str, tuple[Path, tuple[int, ...], str]] = {}
    for path in (folder / name for name in names):
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                found |= {name: (path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}; download or export the model again") from None
    return found

"""Reads the JAX backend's files without JAX: Orbax stores Zarr arrays in an OCDBT store, which TensorStore opens."""

from functools import cache
from pathlib import Path

import numpy as np
import tensorstore

from common.checkpoints.manifest import Damaged, stage_folder
from common.model.parameters import Kind, Parameter, StateReader, stack_name


def orbax_reader(folder: Path) -> StateReader:
    stages = sorted(folder.glob(stage_folder(folder, "*").name), key=lambda path: (len(path.name), path.name))
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 64 * 2**20}})

    @cache
    def array(name: str) -> tensorstore.TensorStore:
        """The stages' layers follow each other."""
        found = []
        for one in stages or [folder]:
            store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{one.absolute()}/"}, "path": f"{name}/"}
            spec = {"driver": "zarr3", "kvstore": store, "recheck_cached_data": False}
            try:
                if tensorstore.KvStore.open(store, context=context).result().read("zarr.json").result().value:
                    found.append(tensorstore.open(spec, read=True, context=context).result())
            except ValueError:
                raise Damaged(f"cannot read {name} in {one}; restore the checkpoint") from None
        if not found:
            raise Damaged(f"{folder} lacks {name}; use the code that wrote it")
        return tensorstore.concat(found, 0) if len(found) > 1 else found[0]

    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        stack = array(f"{kind}.{stack_name(parameter)}")
        where = parameter.slice  # a row holds the slices one after another, each with its own padding
        first = stack.shape[1] // (where.ep * where.tp) * where.number if where else 0
        return np.asarray(stack[parameter.stack_row, first + start : first + stop].read().result())

    return read

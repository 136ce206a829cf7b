"""torch.distributed.checkpoint files, in which each parameter is one flat tensor under its name."""

import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from common.checkpoints.dcp_reader import INDEX


def write_chunks(folder: Path, chunks: list[tuple[str, int, int, Tensor]], group: dist.ProcessGroup | None) -> None:
    """Every rank calls this with its own (name, whole size, start, values)."""
    arrays: dict[str, Chunks] = {}
    for name, size, start, values in chunks:
        arrays.setdefault(name, Chunks(size)).by_start[start] = values
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        # The values are on the host, so it need touch no GPU stream. Sealing the checkpoint flushes the files.
        writer = _Writer(folder, per_thread_copy_ahead=0, sync_files=False)
        dcp.save(arrays, storage_writer=writer, planner=_Planner(), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank} could not write: {cause.__context__ or cause}") from None


class _Writer(dcp.FileSystemWriter):
    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Runs on the first rank. What `save` returns would not do: in torch 2.11 it lacks the places."""
        super().finish(metadata, results)
        places = {result.index: result.storage_data for of_rank in results for result in of_rank}
        Path(self.path, INDEX).write_text(json.dumps(_index(metadata, places)))


def _index(metadata: Any, places: dict[MetadataIndex, Any]) -> dict[str, list[dict[str, Any]]]:
    """Where each chunk lies. DCP's own list is a pickle, which Twinring never loads."""
    index: dict[str, list[dict[str, Any]]] = {}
    for name, array in metadata.state_dict_metadata.items():
        index[name] = []
        dtype = str(array.properties.dtype).removeprefix("torch.")
        for chunk in array.chunks:
            stored = places[MetadataIndex(name, chunk.offsets)]
            place = {"file": stored.relative_path, "offset": stored.offset, "bytes": stored.length}
            index[name].append({"start": chunk.offsets[0], "count": chunk.sizes[0], "dtype": dtype, **place})
    return index


@dataclass
class Chunks:
    """Several runs of one flat tensor, in the protocol by which DCP takes sharded objects."""

    size: int
    by_start: dict[int, Tensor] = field(default_factory=dict)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size([start]), values.shape) for start, values in self.by_start.items()]

    def __create_write_items__(self, fqn: str, _self: object) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(next(iter(self.by_start.values())))
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, torch.Size([self.size])),
            )
            for chunk in self.__create_chunk_list__()
        ]


class _Planner(dcp.DefaultSavePlanner):
    def lookup_object(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.state_dict[index.fqn].by_start[index.offset[0]]

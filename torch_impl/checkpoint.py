"""Copies this rank's pieces to host memory for a save."""

from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from common.cluster.limits import transport_timeout_s
from common.config.schema import WatchdogConfig
from common.model.parameters import Kind
from torch_impl.optimizer import Piece
from torch_impl.parallel.mesh import Mesh


class Saver:
    def __init__(self, mesh: Mesh, watchdog: WatchdogConfig) -> None:
        self._mesh, self._timeout = mesh, timedelta(seconds=transport_timeout_s(watchdog))

    @cached_property
    def _group(self) -> dist.ProcessGroup | None:
        """A save plans in a background thread, so it needs a group that training never uses."""
        return dist.new_group(backend="gloo", timeout=self._timeout) if self._mesh.world.size > 1 else None

    def start(self, folder: Path, pieces: list[Piece], state: dict[Kind, list[Tensor]]) -> Callable[[], None]:
        replica, group = self._mesh.replica, self._group
        copies = [
            (f"{kind}.{piece.parameter.name}", piece.parameter.size, piece.start, tensor.to("cpu", copy=True))
            for kind, tensors in state.items()
            # Replicas hold the same pieces, and take turns.
            for piece, tensor in list(zip(pieces, tensors, strict=True))[replica.index :: replica.size]
        ]

        def write() -> None:
            from torch_impl.dcp_writer import write_chunks  # slow to import, so not on the training thread

            write_chunks(folder, copies, group)
            copies.clear()

        return write

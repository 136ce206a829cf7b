"""The memory that a ring sends from and receives into.

A tensor that was given to NCCL cannot be reused until the host has seen the transfer end. The host runs far ahead of
the device, so fresh tensors for each hop would pile up. These three buffers serve every hop of every layer.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_impl.parallel.group import Group


class Buffer:
    """Grows to the largest size that is asked of it. Each `take` ends the life of the one before."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._bytes) < size:
            self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        return self._bytes[:size].view(dtype).view(shape)


class TwoInboxes:
    """A transport that receives into two buffers in turn. A message lasts while the next one arrives, and no longer."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._inboxes = [Buffer(), Buffer()]

    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        (message,) = tensors
        self._inboxes.reverse()
        inbox = self._inboxes[0].take(message.shape, message.dtype, message.device)
        return self.group.shift(tensors, name, hop, into=[inbox])

"""Sends FSDP's collectives through our own group, so that the watchdog knows when a rank waits in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_impl.parallel.group import Group


def watch_collectives(unit: Any, shard: Group) -> None:
    if shard.size > 1:
        unit.set_custom_all_gather(_Collective(shard, gathers=True))
        unit.set_custom_reduce_scatter(_Collective(shard, gathers=False))


@dataclass(frozen=True)
class _Collective:
    """FSDP calls these on streams of its own, so waiting at once holds up no compute."""

    shard: Group
    gathers: bool

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if self.gathers:
            self.shard.all_gather(output_tensor, input_tensor, "a block's weights")()
        else:
            self.shard.reduce_scatter(output_tensor, input_tensor, "a block's gradients")()

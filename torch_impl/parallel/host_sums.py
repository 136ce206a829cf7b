"""A single rank that has no room for the gradients' sums keeps them on the host.

While one block's backward pass runs, the sums of the block before come to the device a piece at a time, take its
gradients and go back. All of that is on a stream of its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.config.schema import ParallelConfig
from common.model.buckets import flat_groups
from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl.host import Copies, Host
from torch_impl.optimizer import Piece
from torch_impl.parallel.zero1 import place_whole


class HostSums:
    def __init__(
        self, model: nn.Module, table: Sequence[Parameter], host: Host, precision: Precision, config: ParallelConfig
    ) -> None:
        whole = {entry: place_whole(model, entry, precision, host.device) for entry in table}
        self.frozen = [piece for entry, piece in whole.items() if not entry.trains]
        self.pieces: list[Piece] = []  # those of ZeRO-1, so that the norms add up in the same order
        for group in flat_groups([entry for entry in table if entry.trains], precision, config.bucket_mb, 1):
            for entry, part in (overlap for bucket in group.buckets for overlap in group.overlaps(bucket)):
                start = part.start - group.offsets[entry]
                self.pieces.append(Piece(entry, start, whole[entry].weights[start : start + len(part)]))
        self._sums = host.empty([len(piece.weights) for piece in self.pieces], getattr(torch, precision.wide))
        self._sums_of: dict[Parameter, list[Tensor]] = {}
        for piece, total in zip(self.pieces, self._sums, strict=True):
            self._sums_of.setdefault(piece.parameter, []).append(total)
        for entry in self._sums_of:
            model.get_parameter(entry.name).register_post_accumulate_grad_hook(partial(self._take, entry))
        self._device = host.device
        self._copies = Copies(host.device)
        self._unwritten: set[Parameter] = set()  # their sums are still the last step's
        self._leaving: dict[Parameter, Tensor] = {}  # the gradients of one block
        self._added: Any = None  # the event after which those can go

    def before_backward(self, first: bool, last: bool) -> None:
        self._let_go()
        if first:
            self._unwritten = set(self._sums_of)

    def reduce(self) -> list[Tensor]:
        for entry in list(self._unwritten):  # a plugin may leave a parameter unused
            self._add(entry, torch.zeros(entry.size, device=self._device))
        self._let_go()
        return self._sums

    def gather(self) -> None:
        pass

    def _take(self, entry: Parameter, weight: Tensor) -> None:
        assert weight.grad is not None
        self._add(entry, weight.grad.reshape(-1))
        weight.grad = None

    def _add(self, entry: Parameter, gradient: Tensor) -> None:
        if any(other.layer != entry.layer for other in self._leaving):
            self._let_go()
        sums = self._sums_of[entry]
        with self._copies.beside():
            for total, part in zip(sums, gradient.split([len(total) for total in sums]), strict=True):
                if entry in self._unwritten:
                    here = part.to(total.dtype)
                else:
                    here = total.to(self._device, non_blocking=True).add_(part)
                total.copy_(here, non_blocking=True)
            self._added = self._copies.event()
        self._leaving[entry] = gradient
        self._unwritten.discard(entry)

    def _let_go(self) -> None:
        self._copies.wait_for(self._added)
        self._leaving, self._added = {}, None

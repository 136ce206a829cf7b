"""What a pipeline stage passes to its neighbours. common/mesh/pipeline.py says when. jax_impl has its twin."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from common.mesh.pipeline import Stage, Trade
from torch_impl.parallel.group import Wait
from torch_impl.parallel.mesh import Mesh

_ACTIVATIONS, _GRADIENTS = "the stages' activations", "the stages' gradients"


class Relay:
    """A message is the residual stream or its gradient. On the way forward, any teacher's stream lies beside it.

    Nothing waits for a message until a pass needs it, or for one to leave until the next one does.
    """

    def __init__(
        self, mesh: Mesh, stage: Stage, shape: Sequence[int], widths: Sequence[int], dtype: torch.dtype
    ) -> None:
        """`shape` is the rows and the tokens of this rank."""
        self.before, self.after = stage.index - 1, stage.index + 1
        self._mesh, self._shape, self._dtype = mesh, shape, dtype
        self._widths = {self.before: list(widths), self.after: list(widths[:1])}  # of what comes from each
        self._outgoing: dict[int, Tensor] = {}
        self._leaving: dict[int, Wait] = {}
        self._arriving: dict[int, deque[tuple[Wait, Tensor]]] = {self.before: deque(), self.after: deque()}

    def give(self, peer: int, streams: Sequence[Tensor]) -> None:
        self._outgoing[peer] = torch.cat([x.detach() for x in streams], dim=-1)

    def take(self, peer: int) -> list[Tensor]:
        arrived, message = self._arriving[peer].popleft()
        arrived()
        return [x.contiguous() for x in message.split(self._widths[peer], dim=-1)]

    def trade(self, trade: Trade) -> None:
        link, other = self._mesh.links[trade.peer], int(trade.peer == self.after)  # the peer's place in the link
        sent, received = (_ACTIVATIONS, _GRADIENTS) if trade.peer == self.after else (_GRADIENTS, _ACTIVATIONS)
        if trade.sends is not None:
            self._leaving.pop(trade.peer, lambda: None)()
            self._leaving[trade.peer] = link.trade({other: self._outgoing.pop(trade.peer)}, {}, sent, trade.sends)
        if trade.receives is not None:
            shape = (*self._shape, sum(self._widths[trade.peer]))
            room = torch.empty(shape, dtype=self._dtype, device=self._mesh.device)
            self._arriving[trade.peer].append((link.trade({}, {other: room}, received, trade.receives), room))

    def finish(self) -> None:
        while self._leaving:
            self._leaving.popitem()[1]()

"""The collectives of tp as custom ops, so that a compiled block stays one graph, and the watchdog still sees them.

One op posts an exchange and gives a handle. Another takes the handle, waits, and only then hands the result to the
graph, which thus cannot read it early. That op also takes what was sent, or the compiler would reuse its memory.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from torch_impl.parallel.group import Group

_NAME = "tp's tokens"
_GROUP: list[Group] = []  # an op takes only tensors and numbers, so they find the process's one group here
_POSTED: dict[int, Callable[[], Tensor]] = {}
_handles = count()


def use_group(group: Group) -> None:
    _GROUP[:] = [group]


class Posted(NamedTuple):
    """The compiler posts an exchange `after` that tensor, and merges two that are alike in both.

    Pieces are posted each after the last one's handle. They have one size, so NCCL would not notice another order.
    """

    handle: Tensor
    sent: Tensor
    shape: list[int]

    def wait(self) -> Tensor:
        return _wait(self.handle, self.sent, self.shape)


def post_gather(mine: Tensor, ranks: int, after: Tensor) -> Posted:
    """It gives every rank's, stacked."""
    mine = mine.contiguous()
    return Posted(_post(mine, after, gathers=True), mine, [ranks, *mine.shape])


def post_scatter(parts: Tensor, after: Tensor) -> Posted:
    """It gives the ranks' sum of this rank's part."""
    parts = parts.contiguous()
    return Posted(_post(parts, after, gathers=False), parts, list(parts.shape[1:]))


def run_gather(mine: Tensor, size: int) -> Tensor:
    return _start(mine, gathers=True)()


def run_scatter(parts: Tensor) -> Tensor:
    return _start(parts, gathers=False)()


def run_post(sent: Tensor, after: Tensor, gathers: bool) -> Tensor:
    handle = next(_handles)
    _POSTED[handle] = _start(sent, gathers)
    return torch.tensor(handle)


def run_wait(handle: Tensor, sent: Tensor, shape: list[int]) -> Tensor:
    return _POSTED.pop(int(handle))()


def _start(sent: Tensor, gathers: bool) -> Callable[[], Tensor]:
    if gathers:
        return _GROUP[0].gather(sent.contiguous(), _NAME)
    mine = sent.new_empty(sent.shape[1:])
    done = _GROUP[0].reduce_scatter(mine.view(-1), sent.contiguous().view(-1), _NAME)

    def wait() -> Tensor:
        done()
        return mine

    return wait


_post = torch.library.custom_op("twinring::tp_post", run_post, mutates_args=())
_wait = torch.library.custom_op("twinring::tp_wait", run_wait, mutates_args=())
_post.register_fake(lambda sent, after, gathers: torch.empty((), dtype=torch.int64))
_wait.register_fake(lambda handle, sent, shape: sent.new_empty(shape))

# These two wait at once, and each is the other's gradient.
gather = torch.library.custom_op("twinring::tp_gather", run_gather, mutates_args=())
scatter = torch.library.custom_op("twinring::tp_scatter", run_scatter, mutates_args=())
gather.register_fake(lambda mine, size: mine.new_empty((size, *mine.shape)))
scatter.register_fake(lambda parts: parts.new_empty(parts.shape[1:]))
gather.register_autograd(lambda _ctx, gradient: (scatter(gradient), None))
scatter.register_autograd(lambda _ctx, gradient: gather(gradient, _GROUP[0].size))

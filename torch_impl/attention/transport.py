"""How tensors reach the next rank of a ring. Between processes that is `Group`; here is the one-device stand-in."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from common.process import in_background

T = TypeVar("T")


class Transport(Protocol):
    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank. The returned call gives what the previous rank sent."""


class Neighbours(Protocol):
    def trade(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], name: str, hop: int
    ) -> Callable[[], None]:
        """Start sending to some ranks of the ring, and receiving into tensors from some. The returned call waits."""


class Loopback:
    def __init__(self, rank: int, inboxes: Sequence[queue.Queue], device_lock: threading.Lock) -> None:
        """The rank that computes holds `device_lock`, and lets it go while it waits."""
        self._rank, self._inboxes, self._device_lock = rank, inboxes, device_lock
        self._received: dict[tuple[Any, ...], list[Tensor]] = {}

    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        following = (self._rank + 1) % len(self._inboxes)
        self._inboxes[following].put({(name, hop): [x.clone() for x in tensors]})
        return lambda: self._receive((name, hop))

    def trade(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], name: str, hop: int
    ) -> Callable[[], None]:
        for rank, x in outgoing.items():
            self._inboxes[rank].put({(name, hop, self._rank): [x.clone()]})

        def wait() -> None:
            for rank, x in incoming.items():
                x.copy_(self._receive((name, hop, rank))[0])

        return wait

    def _receive(self, label: tuple[Any, ...]) -> list[Tensor]:
        while label not in self._received:
            self._device_lock.release()
            message = self._inboxes[self._rank].get()
            self._device_lock.acquire()
            if isinstance(message, BaseException):
                raise message
            self._received |= message
        return self._received.pop(label)


def run_loopback(size: int, device: torch.device, rank_main: Callable[[int, Loopback], T]) -> list[T]:
    """Run a whole ring on one device, a thread for each rank. They take turns: flash-attn 4 cannot compile in two."""
    device_lock = threading.Lock()
    inboxes: list[queue.Queue] = [queue.Queue() for _ in range(size)]

    def run(rank: int) -> T:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with device_lock:
                return rank_main(rank, Loopback(rank, inboxes, device_lock))
        except BaseException as error:
            for inbox in inboxes:
                inbox.put(error)
            raise

    futures = [in_background(partial(run, rank), f"rank {rank}") for rank in range(size)]
    return [future.result() for future in futures]

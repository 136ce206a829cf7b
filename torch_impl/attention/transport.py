"""How tensors reach the next rank of a ring. Between processes that is `Group`; here is the one-device stand-in."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from common.threads import in_background

T = TypeVar("T")


class Transport(Protocol):
    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank. The returned call gives what the previous rank sent."""


class Loopback:
    def __init__(self, inbox: queue.Queue, outbox: queue.Queue, turn: "threading.Lock | None" = None) -> None:
        """`turn` is held by the rank that computes, and let go while it waits."""
        self._inbox, self._outbox, self._turn = inbox, outbox, turn
        self._received: dict[tuple[str, int], list[Tensor]] = {}

    def shift(self, tensors: Sequence[Tensor], name: str, hop: int) -> Callable[[], list[Tensor]]:
        self._outbox.put({(name, hop): [x.clone() for x in tensors]})

        def wait() -> list[Tensor]:
            while (name, hop) not in self._received:
                if isinstance(message := self._next_message(), BaseException):
                    raise message
                self._received |= message
            return self._received.pop((name, hop))

        return wait

    def _next_message(self) -> Any:
        if self._turn:
            self._turn.release()
        message = self._inbox.get()
        if self._turn:
            self._turn.acquire()
        return message


def run_loopback(size: int, device: torch.device, rank_main: Callable[[int, Transport], T]) -> list[T]:
    """Run a whole ring on one device, a thread for each rank. They take turns: flash-attn 4 cannot compile in two."""
    turn = threading.Lock()
    queues: list[queue.Queue] = [queue.Queue() for _ in range(size)]

    def run(rank: int) -> T:
        outbox = queues[(rank + 1) % size]
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with turn:
                return rank_main(rank, Loopback(queues[rank], outbox, turn))
        except BaseException as error:
            outbox.put(error)
            raise

    futures = [in_background(lambda rank=rank: run(rank), f"rank {rank}") for rank in range(size)]  # type: ignore[misc]
    return [future.result() for future in futures]

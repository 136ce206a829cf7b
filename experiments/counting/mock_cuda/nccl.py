"""Holds the NCCL calls of a job's ranks against each other, by playing them through.

The rule is stricter than NCCL's own: a rank makes no call until its last one has met the calls of its peers. Ranks
that get through under this rule cannot deadlock, whichever of their streams runs first.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from common.wording import count_of


class Call(NamedTuple):
    members: tuple[int, ...]  # the communicator's ranks
    communicator: int
    operation: str
    elements: int
    dtype: int
    peer: int | None  # a rank of the job

    def __str__(self) -> str:
        peers = f"ranks {list(self.members)}" if self.peer is None else f"rank {self.peer}"
        return f"{self.operation} of {count_of(self.elements, 'element', ',')} of type {self.dtype} with {peers}"

    def answers(self, rank: int) -> dict[int, "Call"]:
        """What the other ranks must call for this call of `rank` to end."""
        if self.peer is None:
            return {member: self for member in self.members if member != rank}
        return {self.peer: self._replace(operation="recv" if self.operation == "send" else "send", peer=rank)}


def first_mismatch(logs: Sequence[str]) -> str | None:
    """From each rank's log: where the job would hang, or None."""
    queues = _batches(logs)
    while any(queues):
        if not sum(_advance(rank, queues) for rank in range(len(queues))):
            stuck = [f"rank {rank} is at a call: {queue[0][0]}" for rank, queue in enumerate(queues) if queue]
            return "; ".join(stuck[:4])
    return None


def _advance(rank: int, queues: list[deque[list[Call]]]) -> bool:
    """Ends one call of the rank's present batch, if its peers have come to theirs."""
    for call in queues[rank][0] if queues[rank] else ():
        meeting = [(rank, call), *call.answers(rank).items()]
        if all(queues[member] and _is_next(its_call, queues[member][0]) for member, its_call in meeting):
            for member, its_call in meeting:
                queues[member][0].remove(its_call)
                if not queues[member][0]:
                    queues[member].popleft()
            return True
    return False


def _is_next(call: Call, batch: list[Call]) -> bool:
    """Between two ranks, order alone matches sends to receives."""
    channel = attrgetter("communicator", "operation", "peer")
    alike = (other for other in batch if channel(other) == channel(call))
    return next(alike, None) == call


def _batches(logs: Sequence[str]) -> list[deque[list[Call]]]:
    """A rank's calls between ncclGroupStart and ncclGroupEnd run at once, and any other alone."""
    lines = [[_fields(line) for line in log.splitlines()] for log in logs]
    places: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    colors: list[dict[int, int]] = [{} for _ in logs]
    for rank, of_rank in enumerate(lines):
        for communicator, operation, _, color, place in of_rank:
            if operation == "join":
                places[communicator, color][place] = rank
                colors[rank][communicator] = color
    members_of = {key: tuple(by_place[place] for place in sorted(by_place)) for key, by_place in places.items()}

    queues = []
    for rank, of_rank in enumerate(lines):
        batches: list[list[Call]] = [[]]
        depth = 0
        for communicator, operation, elements, dtype, peer in of_rank:
            depth += {"group_start": 1, "group_end": -1}.get(operation, 0)
            if operation not in ("join", "group_start", "group_end"):
                members = members_of[communicator, colors[rank][communicator]]
                call = Call(members, communicator, operation, elements, dtype, members[peer] if peer >= 0 else None)
                batches[-1].append(call)
            if not depth:
                batches.append([])
        queues.append(deque(filter(None, batches)))
    return queues


def _fields(line: str) -> tuple[int, str, int, int, int]:
    communicator, operation, elements, dtype, peer = line.split()
    return int(communicator), operation, int(elements), int(dtype), int(peer)

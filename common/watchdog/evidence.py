"""The ranks' records, and the questions that a verdict asks of them."""

from collections import defaultdict
from collections.abc import Iterable

from common.cluster.peers import name_ranks
from common.watchdog.heartbeats import Record, Records


class Evidence:
    def __init__(self, records: Records) -> None:
        world = max([record.get("world", 0) for record in records.values()] + [max(records, default=-1) + 1])
        self.records = {rank: records.get(rank, {"cut": True}) for rank in range(world)}
        # A witness heard the alarm and probed the others.
        self.witnesses = {rank: record for rank, record in self.records.items() if "probes" in record}
        # With no alarm, as when the job was killed as a whole, the last heartbeats are all that there is.
        self.heard = self.witnesses or {rank: record for rank, record in self.records.items() if "cut" not in record}
        self.waiting = {rank: waits for rank, record in self.heard.items() if (waits := _awaited(record))}

    def absent(self, rank: int) -> list[int]:
        """The ranks that this one waits for, and that have not begun its exchange."""
        exchange = self.waiting[rank]
        others = [other for other in exchange["waits_for"] if other != rank]
        return [other for other in others if other not in self.heard or not self._has_begun(other, exchange)]

    def exchange_of(self, rank: int) -> str:
        """What it waits in, without the parties, as every one of them would name it."""
        return "the " + self.waiting[rank]["name"].partition(" (")[0].removeprefix("the ")

    def posted(self, rank: int, lane: str) -> dict[tuple[int, ...], int]:
        """How many exchanges the rank has started in this lane, by group."""
        return {tuple(group): count for name, group, count in self.heard[rank]["posted"] if name == lane}

    def who(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        hosts = dict.fromkeys(self.records[rank].get("host", "an unknown host") for rank in ranks)
        return f"{name_ranks(ranks)} on {', '.join(hosts)}"

    def place(self, rank: int) -> str:
        record = self.records[rank]
        if "phase" not in record:
            return "at an unknown place (its record is missing or cut)"
        when = "before the first step" if record.get("step") is None else f"of step {record['step']}"
        return f"in phase {record['phase']} {when}" + (", compiling" if record.get("compiling") else "")

    def whereabouts(self) -> list[str]:
        together = defaultdict(list)
        for rank, record in self.records.items():
            text = self.place(rank) if rank in self.heard or "phase" not in record else f"last seen {self.place(rank)}"
            if exchange := self.waiting.get(rank):
                absent, name = self.absent(rank), exchange["name"].removeprefix("the ")
                text += f", waiting{f' for {name_ranks(absent)}' if absent else ''} in the {name}"
            if record.get("last_finished"):
                text += f"; last finished: {record['last_finished']['name']}"
            together[text].append(rank)
        return [f"{self.who(ranks)}: {text}" for text, ranks in together.items()]

    def _has_begun(self, rank: int, exchange: Record) -> bool:
        """A host posts far ahead of its GPU, so a rank that still waits in an earlier exchange has not."""
        own = self.waiting.get(rank)
        if own and (own["lane"], own["group"]) == (exchange["lane"], exchange["group"]):
            return own["number"] >= exchange["number"]
        return self.posted(rank, exchange["lane"]).get(tuple(exchange["group"]), 0) >= exchange["number"]


def _awaited(record: Record) -> Record | None:
    """JAX compiles a program inside the call that runs it."""
    return None if record.get("compiling") else record["waiting"]

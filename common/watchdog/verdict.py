"""From the ranks' records to a verdict in plain words. Pure, so `twinring diagnose` reaches the same one later."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from common.cluster.progress import HOST, LINK
from common.watchdog.evidence import Evidence
from common.watchdog.heartbeats import Records
from common.watchdog.probe import ANSWERED, MUTE, REFUSED, UNREACHABLE

_PROGRAM, _RING = "device", "ring"  # JAX's lanes: for a whole step, and for each hop that has arrived
_TIMES_AS_LONG = 3
# The most hopeful outcome of any witness's probe decides.
_SILENCES = {
    ANSWERED: ("frozen", "is frozen: it answers on the network but its watchdog does not, as when a driver hangs"),
    MUTE: ("frozen", "is frozen: its process exists but does not run, or holds Python's lock"),
    REFUSED: ("dead", "is dead: its process is gone. Look for the out-of-memory killer or a crash in its log"),
    UNREACHABLE: ("unreachable", "is unreachable and silent: the evidence cannot tell a dead host from a cut-off one"),
}


@dataclass(frozen=True)
class Verdict:
    kind: str
    suspect_ranks: list[int]
    summary: str
    details: list[str] = field(default_factory=list)  # who waits for whom, and where


def reach_verdict(records: Records) -> Verdict:
    """The rules run from the hardest evidence to the softest, and the first that finds something decides."""
    evidence = Evidence(records)
    rules = (
        _silent,
        _fell_silent,
        _failed,
        _folder_hangs,
        _cut_link,
        _transport_error,
        _stuck_save,
        _stuck_outside,
        _unrecorded,
        _mismatched,
        _broken_wire,
        _behind_in_ring,
        _stalled_transfer,
        _stalled_program,
        _undecided,
    )
    verdict = next(filter(None, (rule(evidence) for rule in rules)))
    return replace(verdict, suspect_ranks=sorted(verdict.suspect_ranks), details=evidence.whereabouts())


def _silent(evidence: Evidence) -> Verdict | None:
    """Ranks that did not testify, told apart by what their ports did."""
    fates: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, record in evidence.records.items():
        if evidence.witnesses and rank not in evidence.witnesses:
            outcomes = {witness["probes"][rank] for witness in evidence.witnesses.values()}
            outcome = next(outcome for outcome in _SILENCES if outcome in outcomes)
            if "left" in record:
                fates["failed", f"left the job: {record['left']}"].append(rank)
            elif outcome != ANSWERED or "cut" not in record:  # else it was well, and only its file is not
                fates[_SILENCES[outcome]].append(rank)
    if not fates:
        return None
    summary = ". Also, ".join(f"{_each_of(evidence, ranks)} {text}" for (_, text), ranks in fates.items())
    return Verdict(next(iter(fates))[0], [rank for ranks in fates.values() for rank in ranks], summary)


def _fell_silent(evidence: Evidence) -> Verdict | None:
    """With no alarm and so no probes: heartbeats that end long before the others stopped waiting."""
    idle_s = {rank: record["idle_s"] for rank, record in evidence.heard.items()}
    early = [rank for rank in idle_s if idle_s[rank] < max(idle_s.values()) / 2]
    if evidence.witnesses or not early:
        return None
    text = "fell silent while the others waited; the evidence cannot tell whether it died or froze"
    return Verdict("silent", early, f"{_each_of(evidence, early)} {text}")


def _failed(evidence: Evidence) -> Verdict | None:
    """An error of the transport is only the echo of something else."""
    failed = [rank for rank, record in evidence.heard.items() if record.get("error") and not record["error_is_echo"]]
    if not failed:
        return None
    error = evidence.records[failed[0]]["error"]
    return Verdict("failed", failed, f"{evidence.who(failed)} failed {evidence.place(failed[0])} with {error}")


def _folder_hangs(evidence: Evidence) -> Verdict | None:
    if ranks := [rank for rank, record in evidence.heard.items() if record.get("folder_hangs")]:
        return Verdict("file system", ranks, f"the run folder's file system hangs for {evidence.who(ranks)}")
    return None


def _cut_link(evidence: Evidence) -> Verdict | None:
    """Witnesses that cannot reach each other. One rank, or one host, may be an end of every such pair."""
    cut = [
        {rank, other}
        for rank, witness in evidence.witnesses.items()
        for other in evidence.witnesses
        if other != rank and witness["probes"][other] in (REFUSED, UNREACHABLE)
    ]
    if not cut:
        return None
    host = {rank: evidence.records[rank]["host"] for rank in set.union(*cut)}
    ends = set.intersection(*cut)
    if len(ends) != 1:
        common_hosts = set.intersection(*({host[rank] for rank in pair} for pair in cut))
        ends = {rank for rank in host if host[rank] in common_hosts}
    if ends and (rest := host.keys() - ends):
        return Verdict("link", list(ends), f"a broken link cuts {evidence.who(ends)} off from {evidence.who(rest)}")
    sides = " and ".join(evidence.who(r for r in host if host[r] == name) for name in sorted(set(host.values())))
    text = "all are alive, and the evidence cannot say which end is at fault"
    return Verdict("link", list(host), f"a broken link between {sides}: {text}")


def _transport_error(evidence: Evidence) -> Verdict | None:
    if not (ranks := [rank for rank, record in evidence.heard.items() if record.get("error")]):
        return None
    error = evidence.records[ranks[0]]["error"]
    return Verdict("transport", ranks, f"no rank is lost, but an exchange failed on {evidence.who(ranks)}: {error}")


def _stuck_save(evidence: Evidence) -> Verdict | None:
    """Every rank polls for the save, and the threads that have written their part know who has not."""
    if {record["phase"] for record in evidence.heard.values()} != {"save"}:
        return None
    late = {rank for record in evidence.heard.values() if record["saving"] for rank in record["saving"]["waits_for"]}
    if late:
        return Verdict("save", list(late), f"{_each_of(evidence, late)} does not finish its part of a save")
    if any("save" in record.get("stacks", {}) for record in evidence.heard.values()):
        return Verdict("save", [], "a save does not finish, and the evidence cannot say on which rank; check the disk")
    return None


def _stuck_outside(evidence: Evidence) -> Verdict | None:
    """Ranks that wait for nobody are the ones being waited for."""
    idle = [rank for rank, record in evidence.heard.items() if rank not in evidence.waiting and "error" not in record]
    if reading := [rank for rank in idle if evidence.records[rank]["phase"] == "data"]:
        text = f"is stuck in its data loader at step {evidence.records[reading[0]]['step']}; check its file system"
        return Verdict("data", reading, f"{_each_of(evidence, reading)} {text}")
    if not idle or (not evidence.waiting and len(evidence.records) > 1):
        return None
    text = f"is alive but stuck outside any exchange, {evidence.place(idle[0])}; see its stack"
    return Verdict("stuck", idle, f"{_each_of(evidence, idle)} {text}")


def _unrecorded(evidence: Evidence) -> Verdict | None:
    awaited = {other for rank in evidence.waiting for other in evidence.absent(rank)}
    if lost := awaited - evidence.heard.keys():
        text = "whose record is missing or cut, so the evidence cannot say why"
        return Verdict("unrecorded", list(lost), f"the others wait for {evidence.who(lost)}, {text}")
    return None


def _mismatched(evidence: Evidence) -> Verdict | None:
    """Exchanges with one number but several names, or a circle of ranks that each wait for one in another lane."""
    waiting = evidence.waiting
    for rivals in _split(waiting, lambda rank: [waiting[rank][key] for key in ("lane", "group", "number")]):
        if len(sides := _split(rivals, evidence.exchange_of)) > 1:
            return _blame_minority(evidence, sides)
    sides = _split(waiting, lambda rank: waiting[rank]["lane"])
    in_a_circle = len(sides) > 1 and all(evidence.absent(rank) for rank in waiting)
    return _blame_minority(evidence, sides) if in_a_circle else None


def _split(ranks: Iterable[int], by: Callable[[int], object]) -> list[list[int]]:
    parts = defaultdict(list)
    for rank in ranks:
        parts[repr(by(rank))].append(rank)
    return list(parts.values())


def _blame_minority(evidence: Evidence, sides: list[list[int]]) -> Verdict:
    *smaller, largest = sorted(sides, key=len)
    odd = [rank for ranks in smaller for rank in ranks]
    story = "; ".join(f"{evidence.who(ranks)} in {evidence.exchange_of(ranks[0])}" for ranks in (*smaller, largest))
    if len(largest) == len(smaller[-1]):
        text = "ranks are in different collectives, and the evidence cannot say which is right"
        return Verdict("mismatch", odd + largest, f"{text}: {story}")
    return Verdict("mismatch", odd, f"{evidence.who(odd)} entered a different collective from the others: {story}")


def _broken_wire(evidence: Evidence) -> Verdict | None:
    """The watchdogs reach each other, but a host's kernel sees the transport's own path fail."""
    wires = {rank: record["wires"] for rank, record in evidence.heard.items() if "wires" in record}
    if down := [rank for rank in wires if wires[rank]["ports_down"]]:
        ports = ", ".join(wires[down[0]]["ports_down"])
        return Verdict("transfer", down, f"the RDMA port {ports} of {evidence.who(down)} has gone down")
    owners = {end: rank for rank in wires for end in wires[rank]["own"]}
    pairs = [{rank, owners[end]} for rank in wires for end in wires[rank]["stuck"] if end in owners]
    if not pairs:
        return None
    suspects = list(set.intersection(*pairs) or set.union(*pairs))
    text = "though small messages do; look at the fast network there, and its MTU"
    return Verdict("transfer", suspects, f"data does not get through at {evidence.who(suspects)}, {text}")


def _behind_in_ring(evidence: Evidence) -> Verdict | None:
    """JAX's step is one program. Its trace of the ring shows whose hops stopped arriving first."""
    if {exchange["lane"] for exchange in evidence.waiting.values()} != {_PROGRAM}:
        return None
    arrivals = {rank: sum(evidence.posted(rank, _RING).values()) for rank in evidence.heard}
    behind = [rank for rank in arrivals if arrivals[rank] == min(arrivals.values())]
    if len(behind) == len(arrivals):
        return None
    return Verdict("transfer", behind, f"the ring stops at {evidence.who(behind)}; look at the links and devices there")


def _stalled_transfer(evidence: Evidence) -> Verdict | None:
    """Exchanges that every party has begun, and that do not end. Those with the fewest parties say the most."""
    begun = {rank: waits for rank, waits in evidence.waiting.items() if waits["lane"] != HOST}

    def is_held_up(rank: int) -> bool:
        """By a stage whose host has posted their trade, while its device still waits in another exchange."""
        lane = begun[rank]["lane"]
        return lane.startswith(LINK) and any(
            begun[other]["lane"] != lane for other in begun.keys() & begun[rank]["waits_for"]
        )

    parties = {rank: len(begun[rank]["waits_for"]) for rank in begun if not (evidence.absent(rank) or is_held_up(rank))}
    stalled = [rank for rank in parties if parties[rank] == min(parties.values())]
    if not stalled or (len(stalled) == len(evidence.records) == parties[stalled[0]]):
        return None
    text = "though every party has begun it and is alive; look at the links and devices there"
    name = evidence.exchange_of(stalled[0])
    return Verdict("transfer", stalled, f"{name} does not finish on {evidence.who(stalled)}, {text}")


def _stalled_program(evidence: Evidence) -> Verdict | None:
    """Every rank is inside JAX's step, and has been for many times as long as the last one took."""
    in_program = [rank for rank, waits in evidence.waiting.items() if waits["lane"] == _PROGRAM]
    before_s = [evidence.records[rank].get("took_before_s") or math.inf for rank in in_program]
    idle_s = max((evidence.records[rank]["idle_s"] for rank in in_program), default=0)
    if not 1 < len(in_program) == len(evidence.records) or idle_s < _TIMES_AS_LONG * max(before_s):
        return None
    summary = (
        f"{evidence.exchange_of(in_program[0])} took {max(before_s):.2g} s before, and has now stalled for "
        f"{idle_s:.0f} s with every rank alive and inside it, so a transfer or a device has stopped. Run the doctor "
        "on these hosts to try each link, or give --watchdog.trace_ring to see where the ring stops"
    )
    return Verdict("transfer", [], summary)


def _undecided(evidence: Evidence) -> Verdict:
    summary = (
        "the evidence cannot decide: no rank is known to be dead, frozen, behind or cut off. Run the doctor on these "
        "hosts to try each link; if a step really takes this long, raise watchdog.timeout_s"
    )
    return Verdict("undecided", [], summary)


def _each_of(evidence: Evidence, ranks: Iterable[int]) -> str:
    """The subject of a verb in the singular."""
    ranks = list(ranks)
    return evidence.who(ranks) if len(ranks) == 1 else f"each of {evidence.who(ranks)}"

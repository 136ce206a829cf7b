"""From the ranks' records to a verdict in plain words. Pure, so `twinring diagnose` reaches the same one later."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from common.cluster.heartbeats import Record
from common.cluster.peers import name_ranks
from common.cluster.probe import ANSWERED, MUTE, REFUSED, UNREACHABLE

_SILENCES = {
    REFUSED: ("dead", "is dead: its process is gone. Look for the out-of-memory killer or a crash in its log"),
    MUTE: ("frozen", "is frozen: its process exists but does not run, or holds Python's lock"),
    UNREACHABLE: ("unreachable", "is unreachable and silent: the evidence cannot tell a dead host from a cut-off one"),
    ANSWERED: ("file system", "answers on the network but no longer writes to the run folder: its file system hangs"),
}


@dataclass(frozen=True)
class Verdict:
    kind: str
    suspect_ranks: list[int]
    summary: str
    details: list[str]  # who waits for whom, and where


def reach_verdict(records: dict[int, Record]) -> Verdict:
    """A witness is a rank that saw the alarm and probed the others."""
    world = max([record.get("world", 0) for record in records.values()] + [max(records, default=-1) + 1])
    records = {rank: records.get(rank, {"cut": True}) for rank in range(world)}
    witnesses = {rank: record for rank, record in records.items() if "probes" in record}
    for rule in (_silent, _failed, _mismatched, _outside, _cut_link):
        if finding := rule(records, witnesses):
            break
    else:
        finding = "undecided", [], (
            "the evidence cannot decide: no rank is known to be dead, frozen, behind or cut off. "
            "If a step really takes this long, raise watchdog.timeout_s"
        )  # fmt: skip
    return Verdict(*finding, details=_whereabouts(records))


Finding = tuple[str, list[int], str] | None
Records = dict[int, Record]


def _silent(records: Records, witnesses: Records) -> Finding:
    kinds, sentences, suspects = [], [], []
    for rank in records.keys() - witnesses.keys() if witnesses else ():
        heard = Counter(witness["probes"][rank] for witness in witnesses.values())
        result = next(result for result in (ANSWERED, MUTE, REFUSED, UNREACHABLE) if heard[result])
        if result == ANSWERED and records[rank].get("cut"):
            continue  # it was well; only its file is not
        kind, text = _SILENCES[result]
        if reason := records[rank].get("left"):
            kind, text = "failed", f"left the job: {reason}"
        kinds.append(kind)
        suspects.append(rank)
        sentences.append(f"{_who(records, [rank])} {text}. It was last seen {_place(records[rank])}")
    return (kinds[0], sorted(suspects), ". ".join(sentences)) if suspects else None


def _failed(records: Records, witnesses: Records) -> Finding:
    """An error of the transport is only the echo of something else."""
    failed = [rank for rank, record in records.items() if record.get("error") and not record.get("error_is_echo")]
    if not failed:
        return None
    first = records[failed[0]]
    return "failed", failed, f"{_who(records, failed)} failed {_place(first)} with {first['error']}"


def _mismatched(records: Records, witnesses: Records) -> Finding:
    """Members of one group whose exchanges have the same number but not the same name."""
    names: defaultdict[tuple, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, record in witnesses.items():
        for exchange in record["open"][:1]:
            place = exchange["lane"], tuple(exchange["group"]), exchange["number"]
            names[place][exchange["name"].partition(" (")[0]].append(rank)
    for sides in names.values():
        if len(sides) > 1:
            return _minority(records, sides)
    # Or in different groups, each waiting in an exchange that another has not begun.
    waiting = {rank: record["open"][0] for rank, record in witnesses.items() if record["open"]}
    absent = {
        rank: [r for r in e["group"] if r in witnesses and not _has_posted(witnesses[r], e)]
        for rank, e in waiting.items()
    }
    if len(waiting) == len(witnesses) > 1 and all(absent.values()):
        sides = defaultdict(list)
        for rank, exchange in waiting.items():
            sides[exchange["name"].partition(" (")[0]].append(rank)
        return _minority(records, sides) if len(sides) > 1 else None
    return None


def _minority(records: Records, sides: dict[str, list[int]]) -> Finding:
    ordered = sorted(sides.items(), key=lambda side: len(side[1]))
    story = "; ".join(f"{_who(records, ranks)} in the {name}" for name, ranks in ordered)
    if len(ordered[-1][1]) == len(ordered[-2][1]):
        everyone = sorted(rank for ranks in sides.values() for rank in ranks)
        return (
            "mismatch",
            everyone,
            f"ranks are in different collectives, and the evidence cannot say which is right: {story}",
        )
    odd = sorted(rank for _, ranks in ordered[:-1] for rank in ranks)
    return "mismatch", odd, f"{_who(records, odd)} entered a different collective from the others: {story}"


def _outside(records: Records, witnesses: Records) -> Finding:
    """Ranks that wait for nobody are the ones being waited for."""
    idle = [rank for rank, record in witnesses.items() if not record["open"] and not record.get("error")]
    if not idle:
        return None
    first = records[idle[0]]
    if first["phase"] == "data":
        return (
            "data",
            idle,
            f"{_who(records, idle)} is stuck in its data loader at step {first['step']}; check its file system",
        )
    if len(idle) == len(records) > 1 or _cut_link(records, witnesses):
        return None
    return (
        "stuck",
        idle,
        f"{_who(records, idle)} is alive but stuck outside any exchange, {_place(first)}; see its stack",
    )


def _cut_link(records: Records, witnesses: Records) -> Finding:
    cut = {
        frozenset((rank, other))
        for rank, witness in witnesses.items()
        for other in witnesses
        if other != rank and witness["probes"][other] != ANSWERED
    }
    if not cut:
        return None
    involved = sorted(set().union(*cut))
    on_every_link = sorted(frozenset.intersection(*cut))
    hosts = [{records[rank]["host"] for rank in link} for link in cut]
    if len(on_every_link) != 1 and len(common_host := set.intersection(*hosts)) == 1:
        on_every_link = [rank for rank in involved if records[rank]["host"] in common_host]
    rest = [rank for rank in involved if rank not in on_every_link]
    if on_every_link and rest:
        return (
            "link",
            on_every_link,
            f"a broken link: {_who(records, on_every_link)} is alive but cut off from {_who(records, rest)}",
        )
    return "link", involved, (
        f"a broken link: {_who(records, involved)} are alive but cannot all reach each other; "
        "the evidence cannot say which end is at fault"
    )  # fmt: skip


def _has_posted(record: Record, exchange: Record) -> bool:
    wanted = [exchange["lane"], exchange["group"]]
    return any([lane, group] == wanted and count >= exchange["number"] for lane, group, count in record["posted"])


def _whereabouts(records: Records) -> list[str]:
    together = defaultdict(list)
    for rank, record in records.items():
        text = _place(record)
        if record.get("open"):
            others = [other for other in record["open"][0]["waits_for"] if other != rank] or [rank]
            text += f", waiting for {name_ranks(others)} in the {record['open'][0]['name']}"
        if record.get("last_finished"):
            text += f"; last finished: {record['last_finished']['name']}"
        together[text].append(rank)
    return [f"{_who(records, ranks)}: {text}" for text, ranks in together.items()]


def _who(records: Records, ranks: list[int]) -> str:
    hosts = dict.fromkeys(records[rank].get("host", "an unknown host") for rank in ranks)
    return f"{name_ranks(ranks)} on {', '.join(hosts)}"


def _place(record: Record) -> str:
    if "phase" not in record:
        return "at an unknown place (its record is missing or cut)"
    return f"in phase {record['phase']}" + (
        " before the first step" if record.get("step") is None else f" of step {record['step']}"
    )

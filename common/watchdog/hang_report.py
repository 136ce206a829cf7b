"""hang_report.json, and the verdict as people read it."""

import sys
from dataclasses import asdict
from pathlib import Path

from common.errors import printable
from common.files import write_json
from common.runs.run_folder import STATUS, read_status
from common.watchdog.heartbeats import Heartbeats, Record, Records
from common.watchdog.verdict import Verdict, reach_verdict

REPORT = "hang_report.json"
_RANKS_SHOWN = 3
_STACK_LINES = 12
_THREAD_AT_FAULT = {"data": "prefetch", "save": "save"}


def publish_verdict(run: Path, files: Heartbeats, rank: int, records: Records) -> str:
    """The first witness to get here writes and prints the whole report; the others print a line. Returns the gist."""
    verdict = reach_verdict(records)

    def write() -> bool:
        write_json(run / REPORT, asdict(verdict) | {"ranks": dict(sorted(records.items()))})
        if "probes" not in records.get(0, {}) and (run / STATUS).exists():  # rank 0 cannot say so itself
            write_json(run / STATUS, read_status(run) | {"state": "failed", "reason": verdict.summary})
        return True

    if not files.claim_report():
        text = f"rank {rank} leaves; the verdict is in {run / REPORT}"
    elif files.is_current and files.attempt(write):
        text = f"{describe(verdict, records)}\nThe evidence is in {run / REPORT}"
    else:
        text = f"{describe(verdict, records)}\nRank {rank} could not write {run / REPORT}"
    print(printable(text) + "\n", end="", file=sys.stderr, flush=True)
    return verdict.summary


def describe(verdict: Verdict, records: Records) -> str:
    lines = [f"VERDICT: {verdict.summary}.", *(f"  {line}" for line in verdict.details)]
    suspects_first = [rank for rank in dict.fromkeys([*verdict.suspect_ranks, *sorted(records)]) if rank in records]
    stacks: dict[str, int] = {}
    for rank in suspects_first:
        if stack := _telling_stack(records[rank], verdict):
            stacks.setdefault(stack, rank)
    for stack, rank in list(stacks.items())[:_RANKS_SHOWN]:
        lines += [f"Python stack of rank {rank}:", *stack.rstrip().split("\n")[-_STACK_LINES:]]
    flights = [(rank, (records[rank].get("flight_record") or {}).get("entries")) for rank in suspects_first]
    for rank, (oldest, *_) in [(rank, entries) for rank, entries in flights if entries][:_RANKS_SHOWN]:
        lines.append(f"NCCL's flight record on rank {rank}: {oldest.get('profiling_name')} is {oldest.get('state')}")
    return "\n".join(lines)


def _telling_stack(record: Record, verdict: Verdict) -> str | None:
    """An error that only echoes another's fault would bury the verdict; the report keeps it."""
    if record.get("error_is_echo") and verdict.kind != "transport":
        return None
    stacks = record.get("stacks", {})
    worker = stacks.get(_THREAD_AT_FAULT.get(verdict.kind)) if record["rank"] in verdict.suspect_ranks else None
    return record.get("traceback") or worker or stacks.get("MainThread")

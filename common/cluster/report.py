"""hang_report.json, and the verdict as people read it."""

import sys
import time
from dataclasses import asdict
from pathlib import Path

from common.cluster.heartbeats import CLAIM, REPORT, Record, read_records
from common.cluster.preflight import RANKS
from common.cluster.verdict import Verdict, reach_verdict
from common.errors import printable
from common.files import write_json

_STACKS_SHOWN = 3
_STACK_LINES = 16


def publish_verdict(run: Path, own: Record) -> str:
    """The first witness to get here writes and prints the whole report; the others print one line. Returns it."""
    rank = own["rank"]
    records = dict(sorted((read_records(run) | {rank: own}).items()))
    verdict = reach_verdict(records)
    text = describe(verdict, records)
    try:
        (run / RANKS / CLAIM).touch(exist_ok=False)
        write_json(run / REPORT, asdict(verdict) | {"ranks": records})
        text += f"\nThe evidence is in {run / REPORT}"
    except FileExistsError:
        time.sleep(1)  # a launcher kills every rank once one has left
        text = f"rank {rank} leaves; the verdict is in {run / REPORT}"
    except OSError as error:
        text += f"\nCannot write {run / REPORT}: {error.strerror}"
    print(printable(text), file=sys.stderr, flush=True)
    return verdict.summary


def describe(verdict: Verdict, records: dict[int, Record]) -> str:
    lines = [f"VERDICT: {verdict.summary}.", *(f"  {line}" for line in verdict.details)]
    stacks: dict[str, int] = {}
    for rank in (*verdict.suspect_ranks, *records):
        if stack := records.get(rank, {}).get("traceback") or records.get(rank, {}).get("stack"):
            stacks.setdefault(stack, rank)
    for stack, rank in list(stacks.items())[:_STACKS_SHOWN]:
        lines += [f"Python stack of rank {rank}:", *stack.rstrip().split("\n")[-_STACK_LINES:]]
    for rank, record in records.items():
        entries = (record.get("flight_record") or {}).get("entries") or []
        if entries:
            lines.append(
                f"NCCL's flight record on rank {rank}: {entries[0].get('profiling_name')} is {entries[0].get('state')}"
            )
    return "\n".join(lines)

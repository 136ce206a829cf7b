"""One small file for each rank in the run folder. They outlive a frozen rank 0 and a stuck collective."""

import json
import re
from pathlib import Path
from typing import Any

from common.cluster.preflight import RANKS

Record = dict[str, Any]
ALARM, CLAIM, REPORT = "alarm", "reporter", "hang_report.json"


def write_record(run: Path, record: Record) -> None:
    draft = run / RANKS / f".rank_{record['rank']}"
    draft.write_text(json.dumps(record))
    draft.replace(run / RANKS / f"rank_{record['rank']}.json")


def read_records(run: Path) -> dict[int, Record]:
    """Whatever can be read. Of a cut file that is its first fields, which say who the rank was and where."""
    records = {}
    for path in (run / RANKS).glob("rank_*.json"):
        number = path.stem.removeprefix("rank_")
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        if number.isdecimal():
            records[int(number)] = _parse(text) | {"rank": int(number)}
    return dict(sorted(records.items()))


def _parse(text: str) -> Record:
    try:
        if isinstance(record := json.loads(text), dict):
            return record
    except (ValueError, RecursionError):
        pass
    fields = re.findall(r'"(world|host|beat|state|step|phase)": (\d+|"[\w .-]*")[,}]', text[:400])
    return {name: json.loads(value) for name, value in fields} | {"cut": True}

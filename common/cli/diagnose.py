"""Give the verdict on a hang or a lost rank from what the ranks left in the run folder, whole or not."""

import argparse
import contextlib
from pathlib import Path

from common.cluster.heartbeats import REPORT, read_records
from common.cluster.report import describe
from common.cluster.verdict import reach_verdict
from common.errors import InputError, printable
from common.files import read_json
from common.training.run_folder import read_status


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="twinring diagnose", description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    folder = parser.parse_args(arguments).run
    records = read_records(folder)
    with contextlib.suppress(InputError, KeyError):  # the report holds the records as they were at the verdict
        records = {int(rank): record for rank, record in read_json(folder / REPORT)["ranks"].items()}
    if not records:
        raise InputError(f"{folder} holds no rank's record; give the folder of a run with watchdog.timeout_s above 0")
    status = read_status(folder)
    alarmed = any("probes" in record for record in records.values())
    if not alarmed and all("left" in record for record in records.values()):
        return print(printable(f"No hang: the run is {status.get('state')} ({status.get('reason') or 'no error'})."))
    if not alarmed:
        print("No rank raised an alarm: the job is still running, or was killed as a whole.")
    print(printable(describe(reach_verdict(records), records)))

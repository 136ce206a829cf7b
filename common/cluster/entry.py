"""How a process enters a job, and how it leaves: an error is told once, and a failed rank never lingers."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from common.cluster.job import Job, find_job
from common.cluster.launch import follow_supervisor, is_supervised
from common.cluster.limits import busy_timeout_s
from common.cluster.peers import AgreedError, AgreedFault, Peers
from common.cluster.progress import Progress
from common.config.repeats import repeated_flags
from common.config.schema import WatchdogConfig
from common.errors import BAD_INPUT, FAULT, Fault, InputError, exit_status, printable
from common.process import guard_streams

_TIME_TO_SPEAK_S = 2


class _ToldElsewhere(Exception):
    """Rank 0 has the same error, and tells it."""

    def __init__(self, status: int) -> None:
        self.status = status


def exit_after(command: Callable[[], int | None]) -> NoReturn:
    """A failure skips Python's orderly shutdown, in which the frameworks would wait for ranks that are gone."""

    def run() -> int | None:
        _check_repeats()
        return command()

    guard_streams()
    try:
        status = exit_status(run)
    except _ToldElsewhere as told:
        status = told.status
    except Exception:
        traceback.print_exc()
        status = FAULT
    if not status:
        gc.freeze()  # or the shutdown would spend seconds in collecting
        sys.exit(0)
    leave_now(status)


def _check_repeats() -> None:
    """Told once for the whole job. The ranks of a plain start leave it to the process that started them."""
    if is_supervised():
        return
    try:
        warnings = repeated_flags(sys.argv[1:])
    except InputError:
        with told_by_first_rank(find_job(os.environ)):
            raise
    if warnings and ((job := find_job(os.environ)) is None or job.rank == 0):
        for warning in warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)


def leave_now(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


@contextmanager
def told_by_first_rank(job: Job | None) -> Iterator[None]:
    """For errors that every rank must meet alike, before the ranks can talk."""
    try:
        yield
    except InputError:
        if job is None or job.rank == 0:
            raise
        time.sleep(_TIME_TO_SPEAK_S)  # a launcher kills every rank once one has left
        raise _ToldElsewhere(BAD_INPUT) from None


def run_as_rank(job: Job | None, timeout_s: float, rank_main: Callable[[Peers, Progress], int | None]) -> int:
    follow_supervisor()
    progress = Progress()
    peers = Peers(job or Job(), progress)
    peers.roll_call(timeout_s)
    peers.patience_s = busy_timeout_s(WatchdogConfig(timeout_s))  # a rank may have much to verify or download
    try:
        return rank_main(peers, progress) or 0
    except (AgreedError, AgreedFault) as error:
        if peers.rank == 0:
            raise
        time.sleep(0.5)
        raise _ToldElsewhere(BAD_INPUT if isinstance(error, InputError) else FAULT) from None
    except ConnectionError as error:
        raise Fault(f"rank {peers.rank} cannot go on: {error}; see the log there") from None
    finally:
        peers.close()

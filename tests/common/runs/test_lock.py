"""The run folder's lock on file systems that do not keep their word."""

import errno
import fcntl
import os
import queue
import socket

import pytest

from common.errors import InputError
from common.runs import lock
from common.runs.lock import LOCK, RunLock
from tests.support import column, train


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for name, seconds in (("BEAT_S", 0.01), ("WAIT_S", 1), ("STALE_AFTER_S", 1)):
        monkeypatch.setattr(lock, name, seconds)


def fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    "flock", [fail_with(errno.ENOSYS), lambda *_: None, fcntl.flock], ids=["none", "local", "good"]
)
def test_a_job_on_another_host_keeps_a_second_out_whatever_flock_does(flock, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock)
    first = RunLock(tmp_path, print)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    with pytest.raises(InputError, match="in use by another job"):
        RunLock(tmp_path, print)
    first.release()
    RunLock(tmp_path, print).release()


@pytest.mark.parametrize("holder", ["live process 7 on dead-host", "process 7 on dead-host"])
def test_a_stale_lock_is_taken_over_only_from_a_job_that_would_have_beaten(holder, tmp_path):
    (tmp_path / LOCK).write_text(holder)
    with (tmp_path / LOCK).open() as kept_by_the_server:
        fcntl.flock(kept_by_the_server, fcntl.LOCK_EX)
        if holder.startswith("live"):
            RunLock(tmp_path, (said := []).append).release()
            assert said[0].startswith("took over the lock of process 7 on dead-host")
        else:
            with pytest.raises(InputError, match=r"If that job is gone for sure, delete .*\.lock"):
                RunLock(tmp_path, print)


def test_of_two_jobs_that_start_at_one_moment_without_locks_the_first_to_write_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fail_with(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / LOCK).write_text("live process 7 on rival"))
    with pytest.raises(InputError, match=r"in use by another job \(process 7 on rival\)"):
        RunLock(tmp_path, print)
    assert (tmp_path / LOCK).read_text() == "live process 7 on rival"


def test_a_job_that_finds_another_name_in_its_lock_ends(tmp_path, monkeypatch):
    statuses = queue.Queue()
    monkeypatch.setattr(os, "_exit", statuses.put)
    held = RunLock(tmp_path, print)
    (tmp_path / LOCK).write_text("live process 7 on rival")
    try:
        assert statuses.get(timeout=30) == 1
    finally:
        held.release()


def lose_the_lock(run):
    from tests.saboteur import at_step, forever

    def take_over():
        (run / "new").touch()
        (run / "new").replace(run / LOCK)
        forever()

    at_step(2, take_over)


def without_locks_or_fsync():
    fcntl.flock, os.fsync = fail_with(errno.ENOLCK), fail_with(errno.EINVAL)


@pytest.mark.slow
def test_a_job_whose_folder_was_taken_over_ends(tmp_path):
    from functools import partial

    assert "has taken over" in train("numpy", tmp_path, status=1, before=partial(lose_the_lock, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_run_saves_and_resumes_with_no_locks_and_no_fsync(backend, tmp_path):
    assert "stopped after 3" in train(backend, tmp_path, {"train.stop_at": 3}, before=without_locks_or_fsync)
    assert "resuming" in train(backend, tmp_path, before=without_locks_or_fsync) and len(column(tmp_path)) == 6

import os

import pytest

from common.cluster.progress import HOST, Progress
from common.watchdog.heartbeats import Heartbeats
from common.watchdog.stall import StallClock


def first_alarm(other, own=lambda now: {}, until=5000):
    """The second at which rank 0 calls a hang. `other` gives rank 1's record at each second."""
    clock = StallClock(timeout_s=600, poll_s=2, busy_limit_s=3600)
    for now in range(0, until, 2):
        mine = {"rank": 0, "ticks": 0, "beat": now} | own(now)
        if clock.is_hang(2, mine, lambda now=now: {1: {"ticks": 0, "beat": now} | other(now)}):
            return now
    return None


@pytest.mark.parametrize(
    ("other", "second"),
    [
        pytest.param(lambda now: {}, 602, id="both stand still"),
        pytest.param(lambda now: {"beat": 0}, 604, id="frozen"),
        pytest.param(lambda now: {"busy": now <= 2000}, 2602, id="a long compile, then a hang"),
        pytest.param(lambda now: {"ticks": min(now, 1000)}, 1602, id="slow, but working"),
        pytest.param(lambda now: {"busy": True}, 3602, id="a compile without end"),
        pytest.param(lambda now: {"busy": True, "beat": min(now, 1000)}, 1602, id="frozen in a compile"),
    ],
)
def test_the_alarm_comes_a_timeout_after_the_last_sign_of_work(other, second):
    assert first_alarm(other) == pytest.approx(second, abs=2)


@pytest.mark.parametrize(
    ("follows_steps", "compiles_until", "second"),
    [
        pytest.param(True, 0, 1700 + 3 * 1200, id="three times the longest step"),
        pytest.param(False, 0, 500 + 600, id="the user's timeout stays"),
        pytest.param(True, 490, 500 + 600, id="a compile is no step"),
    ],
)
def test_the_timeout_follows_steps_of_500_and_1200_seconds(follows_steps, compiles_until, second):
    clock = StallClock(600, 2, 6000, follows_steps)
    records = (
        {"rank": 0, "beat": now, "ticks": (now >= 500) + (now >= 1700), "busy": now < compiles_until}
        for now in range(0, 9000, 2)
    )
    assert next(own["beat"] for own in records if clock.is_hang(2, own, dict)) == pytest.approx(second, abs=6)


def test_a_rank_that_makes_progress_reads_no_other_ranks_file():
    assert first_alarm(lambda now: pytest.fail("read"), own=lambda now: {"ticks": now // 200}) is None


def test_a_job_that_was_suspended_for_a_day_has_not_hung():
    clock, own = StallClock(600, 2, 3600), {"rank": 0, "ticks": 1, "beat": 1}
    assert not any(clock.is_hang(elapsed_s, own, dict) for elapsed_s in (2, 86400, 2))


def test_polling_for_a_save_is_no_progress():
    progress = Progress()
    for lane, ticks in ((HOST, 0), ("ring", 1)):
        with progress.exchange("anything", [0, 1], lane):
            pass
        assert progress.snapshot()["ticks"] == ticks


def test_a_device_that_has_failed_does_not_take_the_watchdog_along():
    def query():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    progress = Progress()
    exchange = progress.post("keys", [0, 1], "ring")
    progress.wait_for(exchange, query)
    exchange.finish(query)
    assert progress.snapshot()["last_finished"] is None


@pytest.mark.slow
def test_a_file_system_that_hangs_does_not_hang_the_heartbeat(tmp_path):
    os.mkfifo(tmp_path / ".rank_0")  # opening it blocks
    files = Heartbeats(tmp_path)
    assert not files.beat({"rank": 0})
    assert files.blocked_s > 0 and files.read() == {} and files.claim_report()
    assert (tmp_path / ".rank_0").read_text() == '{"rank": 0}'

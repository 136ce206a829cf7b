import threading

import pytest

from common.data.prefetch import Prefetcher


def test_the_next_step_is_read_unasked_and_only_once():
    reads, read_ahead = [], threading.Event()

    def read(step):
        reads.append(step)
        if step == 6:
            read_ahead.set()
        return step * 10

    prefetcher = Prefetcher(read)
    assert prefetcher.batch(5) == 50
    assert read_ahead.wait(timeout=30)
    assert prefetcher.batch(6) == 60
    assert reads.count(6) == 1


def test_a_jump_gets_its_own_batch():
    prefetcher = Prefetcher(lambda step: step * 10)
    assert [prefetcher.batch(step) for step in (0, 7, 7, 3)] == [0, 70, 70, 30]


def test_an_error_surfaces_at_its_own_step():
    prefetcher = Prefetcher(lambda step: 6 // (1 - step))
    assert prefetcher.batch(0) == 6
    with pytest.raises(ZeroDivisionError):
        prefetcher.batch(1)

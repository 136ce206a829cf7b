"""Real jobs, with real faults."""

import signal
import time

import psutil
import pytest

from common.step.backend import BACKENDS
from common.tools.cli.diagnose import diagnosis
from tests.jobs import ENDLESS, PAIR, TRIO, finish, job, read, steps_done

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jobs")]
QUICK = ENDLESS | {"watchdog.timeout_s": 4}
MESH = {"torch": TRIO, "numpy": TRIO, "jax": PAIR}


def verdict(run):
    report = read(run, "hang_report.json")
    return report["kind"], report["suspect_ranks"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("blow", "kind"), [(signal.SIGKILL, "dead"), (signal.SIGSTOP, "frozen")])
@pytest.mark.thorough
def test_rank_0_is_named_like_any_other(backend, blow, kind, tmp_path):
    with job(backend, tmp_path, MESH[backend] | (QUICK if kind == "frozen" else ENDLESS)) as ranks:
        ranks.wait_until(lambda: steps_done(tmp_path) > 2)
        helpers = psutil.Process(ranks.processes[0].pid).children()
        ranks.processes[0].send_signal(blow)
        assert set(ranks.statuses(but=0)) == {1}, ranks.log()
        log = ranks.log()
    assert verdict(tmp_path) == (kind, [0])
    assert log.count("VERDICT") == 1
    assert read(tmp_path, "status.json")["state"] == "failed"
    assert diagnosis(tmp_path).splitlines()[0] in log
    assert all(has_ended(helper) for helper in helpers)


def has_ended(process):
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    ("backend", "fault", "kind", "words"),
    [
        ("numpy", "stuck_loader", "data", "read_dead_disk"),
        ("torch", "stuck_with_a_send_posted", "stuck", "waiting for rank 1 in the forward keys"),
        ("torch", "other_collective", "mismatch", "in the agreement on something else"),
        ("torch", "crash", "failed", "ZeroDivisionError"),
        pytest.param("jax", "stuck_compute", "stuck", "in stuck_compute.<locals>.spin", marks=pytest.mark.thorough),
    ],
)
def test_a_rank_that_is_alive_is_named_with_its_fault(backend, fault, kind, words, tmp_path):
    log = finish(backend, tmp_path, MESH[backend] | QUICK, status=1, sabotage={1: fault})
    assert verdict(tmp_path) == (kind, [1]), log
    assert words in log


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mesh", "exchange"),
    [
        ({"parallel.cp": 1, "parallel.tp": 2}, "reduce-scatter of tp's tokens"),
        ({"model.n_experts": 4, "parallel.ep": 2}, "all-to-all of the experts' counts"),
    ],
    ids=["tp", "ep"],
)
def test_a_rank_that_freezes_in_an_exchange_of_tp_or_ep_is_named_with_it(mesh, exchange, tmp_path):
    with job("torch", tmp_path, PAIR | QUICK | mesh, sabotage={1: "frozen_in_an_exchange_of_tp_or_ep"}) as ranks:
        assert set(ranks.statuses(but=1)) == {1}, ranks.log()
        assert exchange in ranks.log()
    assert verdict(tmp_path) == ("frozen", [1]) and exchange in (tmp_path / "hang_report.json").read_text()


def test_ranks_that_wait_in_fsdps_own_collectives_are_not_taken_for_stuck(tmp_path):
    log = finish("torch", tmp_path, PAIR | QUICK | {"parallel.sharding": "fsdp"}, 1, sabotage={1: "stuck_compute"})
    assert verdict(tmp_path) == ("stuck", [1]), log


@pytest.mark.thorough
def test_a_frozen_rank_of_a_subgroup_is_named_and_cannot_disturb_the_next_start(tmp_path):
    mesh = PAIR | {"parallel.dp": 2}
    with job("torch", tmp_path, mesh | QUICK) as old:
        old.wait_until(lambda: steps_done(tmp_path) > 2)
        old.processes[3].send_signal(signal.SIGSTOP)
        assert old.statuses(but=3) == [1, 1, 1]
        assert verdict(tmp_path) == ("frozen", [3])
        with job("torch", tmp_path, PAIR | ENDLESS) as new:
            new.wait_until(lambda: read(tmp_path, "status.json")["state"] == "running")
            for rank in new.processes:  # so that it costs nothing meanwhile
                rank.send_signal(signal.SIGSTOP)
            old.processes[3].send_signal(signal.SIGCONT)
            assert old.statuses() == [1, 1, 1, 1]
            for rank in new.processes:
                rank.send_signal(signal.SIGCONT)
            steps = steps_done(tmp_path)
            new.wait_until(lambda: steps_done(tmp_path) > steps + 20)
    assert not (tmp_path / "hang_report.json").exists()
    assert read(tmp_path, "earlier_hang_report.json")["suspect_ranks"] == [3]


@pytest.mark.thorough
def test_with_no_watchdog_a_subgroup_has_our_timeout_and_not_torchs_half_hour(tmp_path):
    faults = dict.fromkeys(range(3), "short_transport_timeout") | {3: "stuck_under_short_transport_timeout"}
    with job("torch", tmp_path, PAIR | {"parallel.dp": 2, "watchdog.timeout_s": 0}, sabotage=faults) as ranks:
        assert ranks.statuses(but=3) == [1, 1, 1]
        assert "Timed out waiting 8000ms" in ranks.log()
    assert not (tmp_path / "hang_report.json").exists()


def test_a_save_and_a_validation_that_outlast_the_timeout_are_no_hang(tmp_path):
    settings = {"train.steps": 3, "watchdog.timeout_s": 4, "data.val": "builtin:stdlib-val", "eval.batches": 4}
    finish("numpy", tmp_path, PAIR | settings, sabotage={1: "slow_save_and_validation"})
    assert diagnosis(tmp_path) == "No hang: the run is finished (no error)."


def test_a_rank_whose_data_is_steadily_slow_is_named_while_the_job_runs(tmp_path):
    with job("numpy", tmp_path, PAIR | ENDLESS, sabotage={1: "slow_loader"}) as ranks:
        ranks.wait_until(lambda: "rank 1 (" in ranks.log() and "is steadily slow" in ranks.log(), timeout_s=120)

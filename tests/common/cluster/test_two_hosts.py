"""Jobs on two hosts."""

import sys
from contextlib import contextmanager

import pytest

from common.cluster.job import torchrun_variables
from common.step.backend import BACKENDS
from experiments.helpers.harness import flags
from experiments.helpers.ranks import Ranks
from tests.hosts import ADDRESSES, IPV6_ADDRESSES, ip, namespace, on_host, two_hosts
from tests.jobs import ENDLESS, PAIR, QUICK_COMPILE, read, steps_done
from tests.support import column, environment, train

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("two hosts")]


@contextmanager
def job(backend, folder, settings, addresses=ADDRESSES):
    arguments = flags(PAIR | {"run.dir": folder / "run"} | settings)
    with Ranks(folder / f"logs_{len(list(folder.glob('logs_*')))}") as ranks:
        for rank, host in enumerate(addresses):
            # As Debian sets a host up. JAX's CPU transport goes by the name, and cannot be told otherwise.
            prefix = on_host(host, folder, backend == "torch", addresses)
            variables = environment(**torchrun_variables(rank, 2, 29500, "alder"), **QUICK_COMPILE)
            del variables["LOCAL_RANK"]
            ranks.start([*prefix, sys.executable, "-m", f"{backend}_impl.train", *arguments], variables)
        yield ranks


def drop_at_birch(packets):
    rules = (
        f'table inet cut {{ chain input {{ type filter hook input priority 0; iifname "cable" {packets} drop; }}; }}'
    )
    ip("netns", "exec", namespace("birch"), "nft", "--file", "-", text=rules)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cut_link_is_told_from_a_lost_rank(backend, tmp_path):
    with two_hosts(), job(backend, tmp_path, ENDLESS | {"watchdog.timeout_s": 10}) as ranks:
        ranks.wait_until(lambda: steps_done(tmp_path / "run") > 2)
        drop_at_birch("")
        assert ranks.statuses() == [1, 1], ranks.log()
        assert ranks.log().count("VERDICT: a broken link between rank 0 on alder and rank 1 on birch") == 1, ranks.log()
    report = read(tmp_path / "run", "hang_report.json")
    assert (report["kind"], report["suspect_ranks"]) == ("link", [0, 1])


def test_a_transfer_that_stalls_inside_a_jax_step_is_found(tmp_path):
    """Only large packets are lost, as with a wrong MTU, so the watchdogs still reach each other."""
    with two_hosts(), job("jax", tmp_path, ENDLESS | {"watchdog.timeout_s": 10, "checkpoint.every": 0}) as ranks:
        ranks.wait_until(lambda: steps_done(tmp_path / "run") > 2)
        drop_at_birch("meta length gt 1200")
        assert ranks.statuses() == [1, 1], ranks.log()
    report = read(tmp_path / "run", "hang_report.json")
    assert (report["kind"], report["suspect_ranks"]) == ("transfer", [0, 1]), report["summary"]


def test_jax_starts_twice_on_hosts_with_caches_of_their_own(tmp_path):
    with two_hosts():
        for stop_at in (3, 6):
            with job("jax", tmp_path, {"speed.compile_cache": tmp_path / "local", "train.stop_at": stop_at}) as ranks:
                assert ranks.statuses() == [0, 0], ranks.log()
                assert "rank 1 (birch) cannot share rank 0's compile cache, so it is off" in ranks.log()
    assert column(tmp_path / "run", "step") == list(range(6)) and not list(tmp_path.glob("disk_of_*/jax/*"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pipeline_crosses_hosts_whose_names_lead_only_to_ipv6(backend, tmp_path):
    stages = {"parallel.cp": 1, "parallel.pp": 2, "watchdog.timeout_s": 60}
    with two_hosts(IPV6_ADDRESSES), job(backend, tmp_path, stages, IPV6_ADDRESSES) as ranks:
        assert ranks.statuses() == [0, 0], ranks.log()
    train("torch", tmp_path / "alone")
    assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "alone"), rel=1e-5)

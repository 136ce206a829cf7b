"""A job on two hosts, which are network namespaces joined by one cable and by nothing else."""

import os
import shutil
import subprocess
import sys

import pytest

from common.cluster.job import torchrun_variables
from common.training.backend import BACKENDS
from experiments.harness import flags
from experiments.ranks import Ranks
from tests.jobs import ENDLESS, PAIR, QUICK_COMPILE, read, steps_done
from tests.support import environment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two hosts")]
ADDRESSES = {"alder": "10.77.0.1", "birch": "10.77.0.2"}
DROP_ALL = """table inet cut {
    chain input { type filter hook input priority 0; iifname "cable" drop; }
}"""


def namespace(host):
    return f"twinring-{os.getpid()}-{host}"


def ip(*arguments, text=None):
    subprocess.run(["ip", *arguments], input=text, text=True, check=True)


@pytest.fixture
def hosts():
    if subprocess.run("unshare --net --mount --uts true", shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    if not (shutil.which("ip") and shutil.which("nft")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install iproute2 and nftables")
    first, second = map(namespace, ADDRESSES)
    try:
        ip("netns", "add", first)
        ip("netns", "add", second)
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for host, address in ADDRESSES.items():
            ip("-n", namespace(host), "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", namespace(host), "link", "set", device, "up")
        yield
    finally:
        for name in (first, second):
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_host(host, folder, own_name_is_loopback):
    """A command's prefix. The host's name and its /etc/hosts are private to that command."""
    known = ADDRESSES | ({host: "127.0.1.1"} if own_name_is_loopback else {}) | {"localhost": "127.0.0.1"}
    table = folder / f"hosts_of_{host}"
    table.write_text("".join(f"{address} {name}\n" for name, address in known.items()))
    script = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
    return ["ip", "netns", "exec", namespace(host), "unshare", "--uts", "--mount", "sh", "-c", script, "-", host, table]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cut_link_is_told_from_a_lost_rank(backend, hosts, tmp_path):
    run = tmp_path / "run"
    arguments = flags(PAIR | ENDLESS | {"run.dir": run, "watchdog.timeout_s": 10})
    with Ranks(tmp_path / "logs") as ranks:
        for rank, host in enumerate(ADDRESSES):
            # As Debian sets a host up. JAX's CPU transport goes by the name, and cannot be told otherwise.
            prefix = on_host(host, tmp_path, own_name_is_loopback=backend == "torch")
            variables = environment(**torchrun_variables(rank, 2, 29500, "alder") | {"LOCAL_RANK": 0}, **QUICK_COMPILE)
            ranks.start([*prefix, sys.executable, "-m", f"{backend}_impl.train", *arguments], variables)
        ranks.wait_until(lambda: steps_done(run) > 2)
        ip("netns", "exec", namespace("birch"), "nft", "--file", "-", text=DROP_ALL)
        assert ranks.statuses() == [1, 1], ranks.log()
        assert ranks.log().count("VERDICT: a broken link between rank 0 on alder and rank 1 on birch") == 1, ranks.log()
    report = read(run, "hang_report.json")
    assert (report["kind"], report["suspect_ranks"]) == ("link", [0, 1])

"""Two hosts, which are network namespaces joined by one cable and by nothing else."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

ADDRESSES = {"alder": "10.77.0.1", "birch": "10.77.0.2"}
IPV6_ADDRESSES = {"alder": "fd77::1", "birch": "fd77::2"}


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed; see .ci/run")


def namespace(host):
    return f"twinring-{os.getpid()}-{host}"


def ip(*arguments, text=None):
    subprocess.run(["ip", *arguments], input=text, text=True, check=True)


@contextmanager
def two_hosts(addresses=ADDRESSES):
    if subprocess.run("unshare --net --mount --uts true", shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    require_programs("ip", "nft")
    first, second = map(namespace, addresses)
    try:
        ip("netns", "add", first)
        ip("netns", "add", second)
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for host, address in addresses.items():
            assigned = [f"{address}/64", "nodad"] if ":" in address else [f"{address}/24"]
            ip("-n", namespace(host), "address", "add", *assigned, "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", namespace(host), "link", "set", device, "up")
        yield
    finally:
        for name in (first, second):
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_host(host, folder, own_name_is_loopback=False, addresses=ADDRESSES):
    """A command's prefix. The host's name, its /etc/hosts and its `folder/local` are private to that command."""
    known = addresses | ({host: "127.0.1.1"} if own_name_is_loopback else {}) | {"localhost": "127.0.0.1"}
    table, disk = folder / f"hosts_of_{host}", folder / f"disk_of_{host}"
    if not table.exists():
        table.write_text("".join(f"{address} {name}\n" for name, address in known.items()))
    for path in (disk, folder / "local"):
        path.mkdir(exist_ok=True)
    script = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" "$4" && shift 4 && exec "$@"'
    private = ["unshare", "--uts", "--mount", "sh", "-c", script, "-", host, table, disk, folder / "local"]
    return ["ip", "netns", "exec", namespace(host), *private]

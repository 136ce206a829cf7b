"""What this host's kernel knows of the transport, which is all there is when a step stalls inside one program."""

import contextlib
from pathlib import Path

_ESTABLISHED = "01"


def wire_evidence() -> dict[str, list[str]]:
    """This process's ends of its TCP connections, the far ends that have stopped reading, and dead RDMA ports."""
    own, stuck = [], []
    sockets = _open_sockets()
    for table in ("tcp", "tcp6"):
        for line in _read(Path("/proc/self/net", table)).splitlines()[1:]:
            _, near, far, state, queues, _, resent, _, _, inode, *_ = line.split()
            if state == _ESTABLISHED and f"socket:[{inode}]" in sockets:
                own.append(_end(near))
                if int(queues.partition(":")[0], 16) and int(resent, 16):
                    stuck.append(_end(far))
    return {"own": own, "stuck": stuck, "ports_down": ports_down()}


def ports_down() -> list[str]:
    states = sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return [f"{path.parts[-4]}:{path.parts[-2]}" for path in states if "ACTIVE" not in _read(path)]


def _end(address: str) -> str:
    """The same whether a socket is IPv4, or IPv6 with an IPv4 address in it."""
    return address[-13:]


def _open_sockets() -> set[str]:
    found = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            found.add(str(descriptor.readlink()))
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

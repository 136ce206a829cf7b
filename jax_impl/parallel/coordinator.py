"""JAX's coordination service, in a process of its own.

Every JAX process aborts the moment that this service goes. Inside rank 0, where JAX would put it, it would take the
witnesses of that rank's death along.
"""

import os
import signal
import subprocess
import sys
import time

import psutil

from common.cluster.launch import python_with_same_path

_LINGER_S = 60


def start_coordinator(address: str, world: int, timeout_s: int) -> bool:
    """Returns whether it listens. It ends by itself once this process and the other ranks have gone."""
    command, environment = python_with_same_path([__file__, address, str(world), str(timeout_s), str(os.getpid())])
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, env=environment, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, start_new_session=True
    )
    assert process.stdout is not None
    with process.stdout:
        return process.stdout.readline() == b"listening\n"


def _serve(address: str, world: int, timeout_s: int, parent: int) -> None:
    # A scheduler sends these to every process, and the ranks still save.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    from jaxlib import _jax

    _service = _jax.get_distributed_runtime_service(
        address, world, heartbeat_timeout=timeout_s, shutdown_timeout=timeout_s
    )
    print("listening", flush=True)
    while os.getppid() == parent:
        time.sleep(0.2)
    deadline = time.monotonic() + _LINGER_S
    while _has_clients() and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(0)


def _has_clients() -> bool:
    return any(line.status == psutil.CONN_ESTABLISHED for line in psutil.Process().net_connections())


if __name__ == "__main__":
    _serve(sys.argv[1], *map(int, sys.argv[2:]))

"""Jobs under the real torchrun and the real mpirun."""

import socket
import subprocess
import sys

import pytest

from common.cluster.job import LOOPBACK, free_port
from experiments.helpers.harness import flags
from tests.hosts import on_host, require_programs, two_hosts
from tests.jobs import PAIR
from tests.support import column, environment

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("two hosts")]


def launch(launcher, run, settings=None, status=0):
    command = [*map(str, launcher), "-m", "torch_impl.train", *flags(PAIR | {"run.dir": run} | (settings or {}))]
    done = subprocess.run(command, env=environment(), text=True, capture_output=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def torchrun(port, *options):
    here = ["--nproc-per-node=2", f"--master-addr={LOOPBACK}", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *here, *options]


def test_a_job_under_mpirun_equals_one_under_torchrun_whose_next_port_is_taken(tmp_path):
    require_programs("mpirun")
    with two_hosts():  # mpirun listens on every interface
        mpirun = [*on_host("alder", tmp_path), "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
        assert launch([*mpirun, sys.executable], tmp_path / "mpi").count("2 ranks, dp=1 x cp=2") == 1
    with socket.create_server((LOOPBACK, taken := free_port())):
        launch(torchrun(taken - 1), tmp_path / "torchrun")
    assert len(column(tmp_path / "mpi")) == 6 and column(tmp_path / "mpi") == column(tmp_path / "torchrun")


def test_torchrun_does_not_train_again_what_would_end_the_same_way_and_shows_why(tmp_path):
    import numpy as np

    stream = np.arange(400_000) % 256
    stream[3 * 128 + 9] = 999
    np.save(tmp_path / "a.npy", stream)
    settings = {"data.train": tmp_path / "a.npy", "data.shuffle": False, "checkpoint.every": 0}
    said = launch(torchrun(free_port(), "--max-restarts=1"), tmp_path / "run", settings, status=1)
    assert said.count("training from step 0") == 1
    assert "would only end as before" in said.partition("Root Cause")[2] and "holds token 999" in said

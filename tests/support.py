"""Runs the product as a user does, on a model small enough for a test."""

import csv
import functools
import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from common.cluster import fork_server, launch
from common.cluster.launch import kill_all, wait_for_ranks
from common.process import import_for_good
from experiments.helpers.harness import flags
from experiments.helpers.ranks import SLOW_IMPORTS

ROOT = Path(__file__).parents[1]
PACKAGES = ("_twinring", "twinring", "common", "configs", "torch_impl", "jax_impl", "parity_tests", "experiments")
_PATH_AT_START = list(sys.path)
COUNT_TIMEOUT_S = 3600  # in CI, a count runs only while the other tests leave a core idle
# Tests that keep these shapes share JAX's compiled programs.
TINY = {
    "config": "demo",
    "run.device": "cpu",
    "model.d_model": 32,
    "model.n_layers": 2,
    "model.head_dim": 8,
    "model.ffn_hidden": 48,
    "data.val": "none",
    "data.seq_len": 32,
    "train.steps": 6,
    "train.global_batch_tokens": 128,
    "train.micro_batch_size": 2,
    "schedule.warmup_steps": 2,
    "parallel.dp": 1,
    "parallel.cp": 1,
}


def copy_source(folder):
    """What a wheel is built from. A build in the checkout would take in what earlier builds left there."""
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def python_path(*folders):
    """These folders first, and then the user's own."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def environment(**extra):
    return os.environ | {"PYTHONPATH": python_path(ROOT)} | {name: str(value) for name, value in extra.items()}


def run_module(module, *arguments, status=0, cwd=None, timeout=300, **extra_environment):
    """Returns all that it printed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**extra_environment), text=True, capture_output=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def collect_garbage_seldom():
    """Imports and JAX's tracing make many objects and little garbage."""
    gc.set_threshold(50_000)


def preload():
    collect_garbage_seldom()
    for name in ("common.training.main", "matplotlib.figure", *SLOW_IMPORTS["torch"], *SLOW_IMPORTS["jax"]):
        import_for_good(name)


@functools.cache
def server():
    with mock.patch.object(sys, "path", _PATH_AT_START):  # it outlives the test that asks first, which may have its own
        return fork_server.ForkServer(preload)


def run_forked(module, *arguments, status=0, before=None, timeout=300):
    """As `run_module`, from a server that has already imported the frameworks. The process first calls `before`.

    Without that, its ranks are forks too. Tests of how ranks start and end use `run_module`.
    """
    work = functools.partial(_forked_main, [module, *map(str, arguments)], environment(), Path.cwd(), before)
    return printed_by_fork(server(), work, status, timeout)


def printed_by_fork(forks, work, status=0, timeout=300):
    with tempfile.NamedTemporaryFile("r") as log:
        process = forks.fork(work, Path(log.name))
        wait_for_ranks([process], 0, timeout)
        kill_all([process])
        found, printed = process.wait(), log.read()
    assert found == status, f"exit status {found}\n{printed}"
    return printed


def _forked_main(arguments, environ, cwd, before):
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(cwd)
    sys.argv = arguments
    if before:
        before()
    elif arguments[0].startswith(("torch_impl.", "tests.numpy_impl.", "tests.greedy")):
        _RankServer()
    fork_server.run_module(sys.argv)


class _RankServer(fork_server.ForkServer):
    """Stands in for `exec` when a command starts its local ranks. They fork from a copy of it that has run nothing."""

    def __init__(self):
        self._lock = threading.RLock()
        self._connection, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._connection.close()
            fork_server._serve(theirs)
        theirs.close()
        self._connection.send(int)  # it has its imports already
        self._start_python, launch.start_python = launch.start_python, self._start

    def _start(self, arguments, variables=os.environ, **options):
        if options != {"stdin": subprocess.DEVNULL} or arguments[0] != "-m":
            return self._start_python(arguments, variables, **options)
        variables = {**variables, launch._SUPERVISOR: str(self._pid)}
        return self.fork(functools.partial(fork_server.run_module, arguments[1:]), variables=variables)


def package(backend):
    return "tests.numpy_impl" if backend == "numpy" else f"{backend}_impl"


def train(backend, folder, settings=None, status=0, before=None):
    arguments = flags(TINY | {"run.dir": folder} | (settings or {}))
    return run_forked(f"{package(backend)}.train", *arguments, status=status, before=before)


def column(folder, name="loss", table="metrics.csv"):
    with (Path(folder) / table).open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]

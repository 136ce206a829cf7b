"""Runs the product as a user does, on a model small enough for a test."""

import csv
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.helpers.harness import flags

ROOT = Path(__file__).parents[1]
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


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in extra.items()}


def run_module(module, *arguments, status=0, cwd=None, timeout=300, **extra_environment):
    """Returns all that it printed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**extra_environment), text=True, capture_output=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_forked(module, *arguments, status=0, before=None, timeout=300):
    """As `run_module`, from a server that has already imported the frameworks. The process first calls `before`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    with tempfile.NamedTemporaryFile("r") as log:
        setup = (module, [*map(str, arguments)], environment(), Path.cwd(), log.name, before)
        process = context.Process(target=_forked_main, args=setup)
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        printed = log.read()
    assert process.exitcode == status, f"exit status {process.exitcode}\n{printed}"
    return printed


def _forked_main(module, arguments, environ, cwd, log, before):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(cwd)
    sys.argv, sys.orig_argv = [module, *arguments], [sys.executable, "-m", module, *arguments]
    if before:
        before()
    runpy.run_module(module, run_name="__main__")


def train(backend, folder, settings=None, status=0, before=None):
    arguments = flags(TINY | {"run.dir": folder} | (settings or {}))
    return run_forked(f"{backend}_impl.train", *arguments, status=status, before=before)


def column(folder, name="loss", table="metrics.csv"):
    with (Path(folder) / table).open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]

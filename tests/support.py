"""Runs the product as a user does, on a model small enough for a test."""

import csv
import os
import subprocess
import sys
from pathlib import Path

from common.config.keys import show

ROOT = Path(__file__).parents[1]
BACKENDS = ("torch", "jax")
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


def flags(settings):
    return [f"--{name}={show(value)}" for name, value in settings.items()]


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


def train(backend, folder, settings=None, status=0):
    return run_module(f"{backend}_impl.train", *flags(TINY | {"run.dir": folder} | (settings or {})), status=status)


def column(folder, name="loss", table="metrics.csv"):
    with (Path(folder) / table).open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]

"""Runs a one-rank PyTorch command in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from tests.support import TINY, flags

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch_impl.backend", "torch._dynamo", "common.training.main", "matplotlib.figure"])


def run_to_log(module, arguments, log):
    """Returns the exit status."""
    child = _CONTEXT.Process(target=_main, args=(module, list(map(str, arguments)), str(log), dict(os.environ)))
    child.start()
    child.join(300)
    child.kill()
    return child.exitcode


def run_forked(module, *arguments, status=0):
    """Returns all that it printed."""
    with tempfile.TemporaryDirectory() as scratch:
        found, text = run_to_log(module, arguments, Path(scratch, "log")), Path(scratch, "log").read_text()
    assert found == status, text
    return text


def train_forked(folder, settings=None):
    return run_forked("torch_impl.train", *flags(TINY | {"run.dir": folder} | (settings or {})))


def _main(module, arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")

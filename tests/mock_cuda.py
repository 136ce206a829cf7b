"""Counts PyTorch's step over the mock CUDA runtime, by the users' command."""

import json
import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

from common.cluster import fork_server
from common.process import import_for_good
from experiments.counting.mock_cuda.environment import mock_environment
from experiments.counting.targets import TARGETS
from experiments.helpers.harness import flags
from tests.support import COUNT_TIMEOUT_S, environment, printed_by_fork, run_module

# The tests' own cache is new each time, and PyTorch's CUDA build takes minutes to install.
USERS_CACHE = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
SLOW_IMPORTS = ("torch", "experiments.counting.in_torch", "torch_impl.parallel.fsdp", "torch._inductor.compile_fx")


def preload():
    for name in SLOW_IMPORTS:
        import_for_good(name)


@cache
def server():
    """On a mock H100. Each of Inductor's workers would import torch again, and there is no core to spare for them."""
    with mock.patch.dict(os.environ, environment(XDG_CACHE_HOME=USERS_CACHE, TORCHINDUCTOR_COMPILE_THREADS=1)):
        variables = mock_environment(TARGETS["h100"])
    with mock.patch.object(sys, "path", [*variables["PYTHONPATH"].split(os.pathsep), *sys.path]):
        return fork_server.ForkServer(preload, **variables)


def on_mock(preset, settings, *more, forked=True):
    """Unless it is `forked`, the command starts the mock itself, as it must for any card but the H100."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "counts.json")
        command = ["experiments.counting", *flags({"backend": "torch", "config": preset, "out": out} | settings), *more]
        if forked:
            assert not any(word.startswith("--target") for word in more)
            printed = printed_by_fork(server(), partial(fork_server.run_module, command), timeout=COUNT_TIMEOUT_S)
        else:
            printed = run_module(*command, timeout=COUNT_TIMEOUT_S, XDG_CACHE_HOME=USERS_CACHE)
        assert "Counted, not timed" in printed and "Warning" not in printed, printed
        return json.loads(out.read_text())

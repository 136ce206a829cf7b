"""What `common` needs to know about this backend before JAX is imported."""

import importlib.util
import json
import sys
from functools import cache

from common.backend.devices import keep_freed_memory
from common.cluster.launch import ask_python
from common.process import require
from common.step.backend import Backend, Engine, Gpu, Setup

MEMORY_FRACTION = 0.9  # of a GPU, that XLA's allocator may take
_LIST_GPUS = f"""
import json, os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "{MEMORY_FRACTION}")
import jax
cards = [device for device in jax.local_devices() if device.platform != "cpu"]
print(json.dumps([(card.device_kind, (card.memory_stats() or dict()).get("bytes_limit", 0)) for card in cards]))
"""


@cache
def _find_gpus() -> list[Gpu]:
    """In another process: JAX fixes its devices and flags on first use, and those depend on what this finds.

    JAX tells only its allocator's limit. So a card counts as smaller if the user has lowered that.
    """
    if importlib.util.find_spec("jax_plugins") is None:
        return []
    return [Gpu(name, limit / MEMORY_FRACTION) for name, limit in json.loads(ask_python(_LIST_GPUS) or "[]")]


def _count_gpus() -> int:
    return len(_find_gpus())


def _start(setup: Setup) -> Backend:
    setup.peers.agree("installed packages", lambda: [require(name, extra="jax") for name in ("jax", "optax")])
    from jax_impl.backend import JaxBackend
    from jax_impl.parallel.mesh import join
    from jax_impl.pipeline import start_stages

    mesh, device = join(setup)
    if device == "cpu":
        keep_freed_memory()
    return start_stages(setup, mesh, device) if setup.layout.pp > 1 else JaxBackend(setup, mesh, device)


_COMPILER_FILES = (
    "jax/_src/compiler",
    "jax/_src/interpreters/partial_eval",
    "jax/_src/interpreters/mlir",
    "<frozen importlib",
)


def _gpu_bytes() -> int:
    return (sys.modules["jax"].local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


ENGINE = Engine("jax", False, _count_gpus, _start, _COMPILER_FILES, gpu_bytes=_gpu_bytes, find_gpus=_find_gpus)

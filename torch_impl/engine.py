"""What `common` needs to know about this backend before torch is imported."""

import json
import sys
from typing import Any

from common.cluster.launch import ask_python
from common.process import import_for_good, require
from common.step.backend import Backend, Engine, Gpu, Setup

_FLIGHT_ENTRIES = 50  # the oldest that are unfinished; the rest only queue behind them


def _count_gpus() -> int:
    return require("torch", extra="torch").cuda.device_count()


def _find_gpus() -> list[Gpu]:
    """In another process: reading a card's properties initialises CUDA, and fixes the allocator's settings."""
    program = (
        "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))\n"
        "print(json.dumps([(card.name, card.total_memory) for card in cards]))"
    )
    return [Gpu(*card) for card in json.loads(ask_python(program) or "[]")] if _count_gpus() else []


def _start(setup: Setup) -> Backend:
    setup.peers.agree("installed packages", lambda: require("torch", extra="torch"))
    import_for_good("torch._dynamo")  # even an eager step would import it
    from torch_impl.backend import start

    return start(setup)


def _flight_record() -> Any:
    """NCCL's; gloo's leaves out the ring's sends and receives."""
    try:
        dump = sys.modules["torch"]._C._distributed_c10d._dump_nccl_trace_json
        record = json.loads(dump(includeCollectives=True, onlyActive=True))
    except (KeyError, AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return record | {"entries": record.get("entries", [])[:_FLIGHT_ENTRIES]}


def _gpu_bytes() -> int:
    cuda = sys.modules["torch"].cuda
    return cuda.get_device_properties().total_memory if cuda.is_initialized() else 0


_COMPILER_FILES = (
    "_dynamo/convert_frame",
    "_inductor/compile_fx",
    "_inductor/codecache",
    "triton_heuristics",
    "<frozen importlib",
)
ENGINE = Engine("torch", True, _count_gpus, _start, _COMPILER_FILES, _flight_record, _gpu_bytes, _find_gpus)

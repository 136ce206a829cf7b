"""Names for stretches of a step, which Nsight and the profiler both show, and the profiler itself."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from common.profiling.events import TRACE, Event, innermost_spans, read_events
from common.profiling.summary import Span

_ALLOCATIONS_KEPT = 200_000


@contextmanager
def named(name: str) -> Iterator[None]:
    with record_function(name):
        if torch.cuda.is_initialized():
            with torch.cuda.nvtx.range(name):
                yield
        else:
            yield


def start_trace(folder: Path, device: torch.device) -> Callable[[], list[Span]]:
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11 says so even of a single cycle
    profiler = profile(activities=activities, profile_memory=True)
    if on_gpu:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=_ALLOCATIONS_KEPT)
    profiler.start()

    def stop() -> list[Span]:
        profiler.stop()
        profiler.export_chrome_trace(str(folder / TRACE))
        events = read_events(folder / TRACE)
        _write_memory(folder / "memory.csv", events, on_gpu)
        if on_gpu:
            torch.cuda.memory._dump_snapshot(str(folder / "memory_snapshot.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
        return innermost_spans(filter(_is_kernel if on_gpu else _is_operation, events), lambda event: event["name"])

    return stop


def _is_kernel(event: Event) -> bool:
    return event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")


def _is_operation(event: Event) -> bool:
    return event.get("cat") == "cpu_op" or (event.get("ph") == "X" and event["name"].startswith("wait for "))


def _write_memory(path: Path, events: list[Event], on_gpu: bool) -> None:
    """On a CPU the count begins at zero with the trace."""
    changes = [e for e in events if e.get("name") == "[memory]" and bool(e["args"]["Device Type"]) == on_gpu]
    changes.sort(key=lambda event: event["ts"])
    rows = (f"{(e['ts'] - changes[0]['ts']) / 1e3:.3f},{e['args']['Total Allocated'] / 2**20:.3f}\n" for e in changes)
    path.write_text("ms,allocated_mb\n" + "".join(rows))

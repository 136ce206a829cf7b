"""The profiler. The step's `named_scope`s name its operations here, and in Nsight."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

import jax

from common.profiling.events import TRACE, Event, innermost_spans, read_events
from common.profiling.summary import Span

# These only hold other operations.
_CONTAINERS = ("while", "call", "conditional")


def start_trace(folder: Path, program_text: Callable[[], str]) -> Callable[[], list[Span]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    jax.profiler.start_trace(folder, profiler_options=options)

    def stop() -> list[Span]:
        jax.profiler.stop_trace()
        shutil.copyfile(max(folder.glob("plugins/profile/*/*.trace.json.gz")), folder / TRACE)
        jax.profiler.save_device_memory_profile(folder / "memory.prof")
        sources = dict(re.findall(r'%(\S+) = .*op_name="([^"]*)"', program_text()))
        return innermost_spans(_of_first_device(read_events(folder / TRACE)), lambda event: _name(event, sources))

    return stop


def _of_first_device(events: list[Event]) -> list[Event]:
    """A GPU is a process in the trace, with a thread for each stream. CPU devices share the host's threads."""
    timed = [event for event in events if event.get("ph") == "X" and "hlo_op" in event.get("args", ())]
    gpus = [e["pid"] for e in events if e.get("name") == "process_name" and "/device:GPU" in e["args"]["name"]]
    if gpus:
        return [event for event in timed if event["pid"] == min(gpus)]
    first = min((event["args"].get("device_ordinal", "") for event in timed), default="")
    return [e for e in timed if e["args"].get("device_ordinal", "") == first and not e["name"].startswith(_CONTAINERS)]


def _name(event: Event, sources: dict[str, str]) -> str:
    """The kernel, and where in the step it comes from."""
    path = sources.get(event["args"]["hlo_op"], "").split("/")
    scopes = [part for part in path[:-1] if part in ("forward", "loss", "backward", "attention", "optimizer")]
    return f"{event['name']} ({'/'.join([*dict.fromkeys(scopes), path[-1]])})"

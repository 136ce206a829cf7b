"""The profiler. The step's `named_scope`s name its operations here, and in Nsight."""

import re
import shutil
from bisect import bisect_left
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
        programs = re.split(r"^HloModule ", program_text(), flags=re.MULTILINE)  # a pipeline's stage has several
        sources = {text.partition(",")[0]: sources_of(text) for text in programs}
        return innermost_spans(_of_first_device(read_events(folder / TRACE)), lambda event: _name(event, sources))

    return stop


def sources_of(program: str) -> dict[str, str]:
    """Each operation's path of scopes. One that XLA made up has none, and takes the scopes of the one before it."""
    sources, scopes = {}, ""
    for name, rest in re.findall(r"%(\S+) = (.*)", program):
        named = re.search(r'op_name="([^"]*)"', rest)
        sources[name] = named[1] if named else f"{scopes}/"
        scopes = sources[name].rpartition("/")[0]
    return sources


def _of_first_device(events: list[Event]) -> list[Event]:
    """A GPU is a process in the trace, with a thread for each stream. CPU devices share the host's threads."""
    timed = [event for event in events if event.get("ph") == "X" and "hlo_op" in event.get("args", ())]
    gpus = [e["pid"] for e in events if e.get("name") == "process_name" and "/device:GPU" in e["args"]["name"]]
    if gpus:
        return [event for event in timed if event["pid"] == min(gpus)]
    first = min((event["args"].get("device_ordinal", "") for event in timed), default="")
    mine = [e for e in timed if e["args"].get("device_ordinal", "") == first and not e["name"].startswith(_CONTAINERS)]
    return until_their_ends(mine, events)


def until_their_ends(operations: list[Event], events: list[Event]) -> list[Event]:
    """On a CPU, an operation that hands its work to other threads is timed only that far. A mark says when it ended."""
    marks = sorted((e["name"], e["ts"]) for e in events if e.get("name", "").startswith("end: "))

    def whole(event: Event) -> Event:
        wanted = f"end: {event['name']}"
        name, end = marks[min(bisect_left(marks, (wanted, event["ts"])), len(marks) - 1)]
        if name != wanted or end <= event["ts"] + event["dur"]:
            return event
        return event | {"dur": end - event["ts"], "tid": wanted}  # its thread went on to other operations

    return list(map(whole, operations)) if marks else operations


def _name(event: Event, sources: dict[str, dict[str, str]]) -> str:
    """The kernel, and where in the step it comes from."""
    path = sources.get(event["args"].get("hlo_module"), {}).get(event["args"]["hlo_op"], "").split("/")
    scopes = [part for part in path[:-1] if part in ("forward", "loss", "backward", "attention", "optimizer")]
    return f"{event['name']} ({'/'.join([*dict.fromkeys(scopes), path[-1]])})"

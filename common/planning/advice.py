"""What to say when a run has run out of device memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil

from common.causes import MEMORY_WORDS, Cause, cause_of
from common.config.schema import Config
from common.errors import Fault
from common.mesh.cards import CARDS
from common.mesh.layout import Layout
from common.planning.memory import footprint
from common.planning.search import Search, fewest_cards


def says_out_of_memory(text: str) -> bool:
    """For the label of another process's failure, of which there is only the log."""
    return bool(MEMORY_WORDS.search(text))


@contextmanager
def advice_on_memory(config: Config, layout: Layout, backend: str, gpu_bytes: Callable[[], int]) -> Iterator[None]:
    """Both frameworks raise a kind of RuntimeError, or in places a ValueError. `gpu_bytes` is 0 on a CPU."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if cause_of(error) is not Cause.MEMORY:
            raise
        cause = str(error).partition("\n")[0][:300]
        device = "cuda" if gpu_bytes() else "cpu"
        capacity = gpu_bytes() or psutil.virtual_memory().total // layout.world
        raise Fault(f"out of memory ({cause}). {advice(config, layout, backend, device, capacity)}") from None


def advice(config: Config, layout: Layout, backend: str, device: str, capacity: float) -> str:
    if device == "cpu":  # the search assumes a GPU's defaults
        compute = "fp32" if config.precision.compute == "auto" else config.precision.compute
        speed = replace(config.speed, compile=bool(config.speed.compile))
        config = replace(config, precision=replace(config.precision, compute=compute), speed=speed)
    needed = footprint(config, layout, backend)
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in needed.parts.items())
    text = f"This layout needs an estimated {needed.total / 1e9:.1f} GB a device ({parts}), of {capacity / 1e9:.0f} GB."
    host_gb = psutil.virtual_memory().total / 1e9 if device == "cuda" else 1e-9  # a CPU has nowhere to offload to
    card = replace(CARDS["h100"], memory_gb=capacity / 1e9, host_gb=host_gb)
    if needed.fits(card):
        text += " That should fit, so check that no other process is using the device."
        card = replace(card, memory_gb=needed.total / 1e9)  # whatever is offered must need less than this did
    if best := Search(config, backend, card, layout.world).fastest():
        return f"{text} To need {best.memory.total / 1e9:.1f} GB, try {best.flags(config)}"
    if larger := fewest_cards(config, backend, card, layout.world):
        return f"{text} No layout here is small enough; on {larger.layout.world} devices, try {larger.flags(config)}"
    return f"{text} No layout is small enough; lower data.seq_len or the model's size"

"""Times a step's phases on the device, without making the host wait for it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from common.cluster.progress import Progress
from torch_impl.tracing import named


class PhaseTimer:
    def __init__(self, device: torch.device, progress: Progress) -> None:
        self._on_gpu, self._progress = device.type == "cuda", progress
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._progress.enter(phase)
        start = self._now()
        with named(phase):
            yield
        self._spans.append((phase, start, self._now()))

    def collect(self) -> dict[str, float]:
        """Milliseconds by phase since the last call. The device must have finished."""
        totals: dict[str, float] = defaultdict(float)
        for phase, start, end in self._spans:
            totals[phase] += start.elapsed_time(end) if self._on_gpu else 1e3 * (end - start)
        self._spans = []
        return dict(totals)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

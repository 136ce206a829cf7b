"""Reaches into a started backend for the tensors that its training step keeps to itself.

Arrays "by rank" have a first axis with one entry for each rank of the mesh.
"""

import importlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from common.config.schema import Group
from common.kernels.check import Attended
from common.kernels.check import Case as KernelCase
from common.step.backend import Backend, Setup
from common.step.batch import Batch
from parity_tests.records import Tensors


class Probe(Protocol):
    kernels: Sequence[str]

    def matmul_precision(self) -> str: ...

    def rotate(self, x: np.ndarray, places: np.ndarray, window: int) -> np.ndarray:
        """By rank: `x` under those rows of the rank's own RoPE tables that `places` names for it, and this window."""

    def norm(self, x: np.ndarray, gain: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        """The output, and the gradients of `x` and of the gain."""

    def linear(self, group: Group, x: np.ndarray, weight: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        """The output of a Linear of that group, and the gradients of `x` and of the weight."""

    def loopback(self, kernel: str, heads: KernelCase, size: int, sinks: np.ndarray | None) -> Attended: ...

    def sink_gradients(self, sinks: np.ndarray, attended: Attended, dout: np.ndarray) -> np.ndarray: ...

    def attend(
        self, batch: Batch, q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray, sinks: np.ndarray | None
    ) -> Tensors:
        """By rank, in and out, but the sinks come whole.

        The log-sum-exp is [rows, tokens, heads]; behind an all-to-all there is none.
        """

    def blocks(self, batch: Batch, x: np.ndarray) -> Tensors:
        """By rank, in and out: each block's attention, MLP and output, all from the same input."""


def probe_of(backend: Backend, setup: Setup) -> Probe:
    return importlib.import_module(f"parity_tests.probes.in_{backend.platform.backend}").Probe(backend, setup)

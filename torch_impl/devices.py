"""The device's allocator, copies to it, and what a run reports of the device."""

import os

import numpy as np
import torch
from torch import Tensor

from common.backend.devices import cpu_name, host_memory
from common.step.backend import Memory


def use_expandable_segments() -> None:
    """Freed neighbours then merge. Among fixed segments, tensors of many sizes leave gaps of a third of the peak."""
    is_users_choice = any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if not is_users_choice and not torch.version.hip:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait."""
    on_host = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def peak_memory(device: torch.device) -> Memory:
    if device.type != "cuda":
        return host_memory()
    return Memory(torch.cuda.max_memory_allocated() / 2**20, torch.cuda.max_memory_reserved() / 2**20)

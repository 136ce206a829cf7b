"""What a run reports of its device."""

import torch

from common.backend.devices import cpu_name, host_memory
from common.backend.interface import Memory


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def peak_memory(device: torch.device) -> Memory:
    if device.type != "cuda":
        return host_memory()
    return Memory(torch.cuda.max_memory_allocated() / 2**20, torch.cuda.max_memory_reserved() / 2**20)

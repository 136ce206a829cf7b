"""The GPUs that we know, from their makers' data sheets: for MFU, for the planner, and to count a step for one."""

import re
from dataclasses import dataclass
from typing import NamedTuple

RESERVABLE_SHARE = 0.97  # of a card's memory; the rest goes to the driver and to NCCL's buffers
USABLE_SHARE = 0.9  # for live tensors, whatever the allocator's gaps
PINNABLE_SHARE = 0.5  # of the host: PyTorch rounds a pinned buffer up to a power of two, and a save needs room too


class Chip(NamedTuple):
    """As the driver reports it. A compiler, or a mock runtime, needs this to stand in for the card."""

    name: str
    cores: int
    clock_ghz: float
    memory_gb: float
    bandwidth_tb_s: float
    l2_mib: float
    shared_kib: int = 228  # of one core


@dataclass(frozen=True)
class Card:
    name: str
    pattern: str  # of the device's name
    tflops: float  # dense bf16
    memory_gb: float
    link_gb_s: float  # one way, to the other cards of the node
    network_gb_s: float = 50  # one way, for each card, to other nodes
    capability: tuple[int, int] | None = (9, 0)  # NVIDIA's compute capability
    host_link_gb_s: float = 32  # one way; PCIe 5 has 64, and two cards often share it
    host_gb: float = 1024  # of a node
    per_node: int = 8
    chip: Chip | None = None

    @property
    def peak_flops(self) -> float:
        return 1e12 * self.tflops

    @property
    def usable_bytes(self) -> float:
        return USABLE_SHARE * self.memory_gb * 1e9

    @property
    def reservable_bytes(self) -> float:
        return RESERVABLE_SHARE * self.memory_gb * 1e9

    @property
    def pinnable_bytes(self) -> float:
        return PINNABLE_SHARE * self.host_gb * 1e9


_A100 = Chip("NVIDIA A100-SXM4-80GB", 108, 1.41, 85.1, 2.04, 40, shared_kib=164)
_H100 = Chip("NVIDIA H100 80GB HBM3", 132, 1.98, 84.9, 3.35, 50)
_H200 = Chip("NVIDIA H200", 132, 1.98, 150.1, 4.8, 50)
_B200 = Chip("NVIDIA B200", 148, 1.965, 191.5, 7.67, 126.5)

# The first whose pattern matches a device is taken for it.
CARDS = {
    "a100-40-pcie": Card("A100 40 GB PCIe", r"\bA[18]00-PCIE-40GB", 312, 40, 32, 25, (8, 0), 16),
    "a100-pcie": Card("A100 80 GB PCIe", r"\bA[18]00\b.*PCI[eE]", 312, 80, 32, 25, (8, 0), 16),
    "a100-40": Card("A100 40 GB", r"\bA[18]00\b.*40GB", 312, 40, 300, 25, (8, 0), 16),
    "a100": Card("A100 80 GB", r"\bA[18]00\b", 312, 80, 300, 25, (8, 0), 16, chip=_A100),
    "l40s": Card("L40S", r"\bL40S", 362, 48, 32, 12.5, (8, 9), 16),
    "h100-pcie": Card("H100 PCIe", r"H[18]00[ -]PCI[eE]", 756, 80, 64),
    "h100-nvl": Card("H100 NVL", r"H[128]00[ -]NVL", 835, 94, 64),  # its NVLink joins only pairs
    "h100": Card("H100", r"\bH100", 989, 80, 450, chip=_H100),
    "h800": Card("H800", r"\bH800", 989, 80, 200),
    "h200": Card("H200", r"\bG?H200", 989, 141, 450, chip=_H200),
    "b200": Card("B200", r"\bB200", 2250, 180, 900, capability=(10, 0), chip=_B200),
    "gb200": Card("GB200", r"\bGB200", 2500, 186, 900, capability=(10, 0)),
    "mi250x": Card("MI250X, one of its two dies", r"MI250X", 191.5, 64, 50, 12.5, capability=None),
    "mi250": Card("MI250, one of its two dies", r"MI250\b", 181, 64, 50, 12.5, capability=None),
    "mi300x": Card("MI300X", r"MI3(00|25)X", 1307, 192, 64, capability=None),  # a ring's hop has one link of seven
}


def card_named(device_name: str) -> Card | None:
    return next((card for card in CARDS.values() if re.search(card.pattern, device_name)), None)


def peak_tflops(device_name: str) -> float | None:
    """A MIG slice such as `3g.40gb` has about that many sevenths of its card."""
    if not (card := card_named(device_name)):
        return None
    if "MIG" not in device_name:
        return card.tflops
    part = re.search(r"MIG (\d)[cg]\.", device_name)
    return card.tflops * int(part[1]) / 7 if part else None

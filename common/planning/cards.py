"""The cards that the planner knows, from their makers' data sheets."""

from dataclasses import dataclass

from common.model.flops import peak_tflops
from common.planning.memory import Footprint

RESERVABLE_SHARE = 0.97  # of a card's memory; the rest goes to the driver and to NCCL's buffers
USABLE_SHARE = 0.9  # for live tensors, whatever the allocator's gaps


@dataclass(frozen=True)
class Card:
    name: str
    memory_gb: float
    link_gb_s: float  # one way, to the other cards of the node
    network_gb_s: float  # one way, for each card, to other nodes
    per_node: int = 8
    tflops: float | None = None  # dense bf16; None: by the name
    capability: tuple[int, int] | None = (9, 0)  # NVIDIA's compute capability
    host_link_gb_s: float = 32  # one way; PCIe 5 has 64, and two cards often share it
    host_gb: float = 1024  # of a node

    @property
    def peak_flops(self) -> float:
        return 1e12 * (self.tflops or peak_tflops(self.name) or 0)

    @property
    def usable_bytes(self) -> float:
        return USABLE_SHARE * self.memory_gb * 1e9

    def holds(self, needed: Footprint) -> bool:
        return needed.total <= self.usable_bytes and needed.reserved <= RESERVABLE_SHARE * self.memory_gb * 1e9


CARDS = {
    "a100-40": Card("A100 40 GB", 40, 300, 25, capability=(8, 0), host_link_gb_s=16),
    "a100": Card("A100 80 GB", 80, 300, 25, capability=(8, 0), host_link_gb_s=16),
    "l40s": Card("L40S", 48, 32, 12.5, capability=(8, 9), host_link_gb_s=16),
    "h100": Card("H100", 80, 450, 50),
    "h800": Card("H800", 80, 200, 50),
    "h200": Card("H200", 141, 450, 50),
    "b200": Card("B200", 180, 900, 50, capability=(10, 0)),
    "mi250x": Card("MI250X, one of its two dies", 64, 50, 12.5, capability=None),
    "mi300x": Card("MI300X", 192, 64, 50, capability=None),  # a full mesh: a ring's hop has one link of seven
}

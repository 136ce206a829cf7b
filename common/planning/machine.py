"""From the GPUs that a job finds to the one card that the planner reckons with."""

from collections.abc import Collection
from dataclasses import replace

from common.mesh.cards import CARDS, Card, card_named, peak_tflops
from common.step.backend import Gpu

# A card that we do not know is taken to compute like an A100, and to have no links but PCIe.
_UNKNOWN = replace(CARDS["l40s"], tflops=CARDS["a100"].tflops, memory_gb=0)
_BEYOND_THE_DATA_SHEET = 1.1  # a driver reports 85 GB for a card of 80
_FIGURES = ("tflops", "memory_gb", "link_gb_s", "network_gb_s", "host_link_gb_s")


def weakest_card(gpus: Collection[Gpu], stated_tflops: float | None) -> Card:
    """Every rank has the same share and waits for the slowest, so of each figure the least counts."""
    cards = [_card_of(gpu) for gpu in sorted(set(gpus))]
    least = {figure: min(getattr(card, figure) for card in cards) for figure in _FIGURES}
    least["tflops"] = stated_tflops or least["tflops"]
    return replace(cards[0], name=" and ".join(dict.fromkeys(card.name for card in cards)), **least)


def _card_of(gpu: Gpu) -> Card:
    """What the driver reports outranks the data sheet where they differ, as for a MIG slice."""
    card = card_named(gpu.name) or replace(_UNKNOWN, name=f"{gpu.name} (speed and links guessed)")
    read_gb = gpu.memory_bytes / 1e9
    if read_gb and not card.memory_gb <= read_gb <= _BEYOND_THE_DATA_SHEET * card.memory_gb:
        card = replace(card, memory_gb=read_gb)
    return replace(card, tflops=peak_tflops(gpu.name) or card.tflops)

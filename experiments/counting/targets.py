"""The cards that a step can be counted for without having one, and XLA's compiler for them."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.mesh.cards import CARDS, Chip

# `make gpu-compiler` keeps JAX's CUDA plugin off the path: without a card, every run would warn that it cannot start.
COMPILER_FOLDER = Path(sys.prefix, "gpu-compiler")


class Target(NamedTuple):
    name: str
    chip: Chip
    generation: int  # of its compute capability


TARGETS = {
    name: Target(card.name, card.chip, card.capability[0])
    for name, card in CARDS.items()
    if card.chip and card.capability
}


def xla_description(target: Target) -> str:
    """A `GpuTargetConfigProto` as text."""
    chip, is_ampere = target.chip, target.generation == 8
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": 64 if is_ampere else 128,
        "clock_rate_ghz": chip.clock_ghz,
        "device_memory_size": int(chip.memory_gb * 1e9),
        "memory_bandwidth": int(chip.bandwidth_tb_s * 1e12),
        "l2_cache_size": int(chip.l2_mib * 2**20),
        "shared_memory_per_core": chip.shared_kib * 2**10,
        "shared_memory_per_block_optin": (chip.shared_kib - 1) * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    facts = " ".join(f"{name}: {value}" for name, value in fields.items())
    features = "NONE" if is_ampere else "ACCELERATED_FEATURES"
    return (
        f"gpu_device_info {{ {facts} "
        f"cuda_compute_capability {{ major: {target.generation} feature_extension: {features} }} }} "
        f'platform_name: "CUDA" device_description_str: "{chip.name}" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    )


def find_compiler() -> None:
    """Before JAX is imported, which is when it looks for the CUDA tools."""
    sys.path.append(str(COMPILER_FOLDER))
    if importlib.util.find_spec("jax_plugins") is None:
        raise InputError(
            "--target needs XLA's GPU compiler, but no GPU; in Twinring's checkout run `make gpu-compiler`, "
            "or install the jax-cuda extra"
        )
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"  # tuning needs a card

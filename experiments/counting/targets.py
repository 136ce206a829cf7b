"""The cards that a step can be counted for without having one, and XLA's compiler for them."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError

# `make gpu-compiler` keeps JAX's CUDA plugin off the path: without a card, every run would warn that it cannot start.
COMPILER_FOLDER = Path(sys.prefix, "gpu-compiler")


class Target(NamedTuple):
    name: str
    generation: int  # of the compute capability
    cores: int
    clock_ghz: float
    memory_gb: float
    bandwidth_tb_s: float
    l2_mib: float

    @property
    def shared_kib(self) -> int:
        """Of one core."""
        return 164 if self.generation == 8 else 228

    def description(self) -> str:
        """A `GpuTargetConfigProto` as text."""
        is_ampere = self.generation == 8
        fields = {
            "core_count": self.cores,
            "fpus_per_core": 64 if is_ampere else 128,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": int(self.memory_gb * 1e9),
            "memory_bandwidth": int(self.bandwidth_tb_s * 1e12),
            "l2_cache_size": int(self.l2_mib * 2**20),
            "shared_memory_per_core": self.shared_kib * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) * 2**10,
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
        card = " ".join(f"{name}: {value}" for name, value in fields.items())
        features = "NONE" if is_ampere else "ACCELERATED_FEATURES"
        return (
            f"gpu_device_info {{ {card} "
            f"cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }} }} "
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
        )


TARGETS = {
    "a100": Target("NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 85.1, 2.04, 40),
    "h100": Target("NVIDIA H100 80GB HBM3", 9, 132, 1.98, 84.9, 3.35, 50),
    "h200": Target("NVIDIA H200", 9, 132, 1.98, 150.1, 4.8, 50),
    "b200": Target("NVIDIA B200", 10, 148, 1.965, 191.5, 7.67, 126.5),
}


def find_compiler() -> None:
    """Before JAX is imported, which is when it looks for the CUDA tools."""
    sys.path.append(str(COMPILER_FOLDER))
    if importlib.util.find_spec("jax_plugins") is None:
        raise InputError(
            "--target needs XLA's GPU compiler, but no GPU; in Twinring's checkout run `make gpu-compiler`, "
            "or install the jax-cuda extra"
        )
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"  # tuning needs a card

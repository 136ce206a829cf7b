"""What a token costs, and what a device can do."""

import re
from collections.abc import Collection
from typing import get_args

import numpy as np

from common.config.schema import Config, Group, ModelConfig
from common.model.layers import all_alike, layers_by_window
from common.model.parameters import Parameter
from common.model.slices import Split, first_slices

Lengths = float | np.ndarray  # of the sequence, or of each document in a batch

# Dense bf16 TFLOP/s from the makers' data sheets. The first match wins.
_PEAK_TFLOPS = {
    r"H[18]00[ -]PCI[eE]": 756.0,
    r"H[128]00[ -]NVL": 835.0,
    r"\bG?H[12]00|\bH800": 989.0,
    r"\bGB200": 2500.0,
    r"\bB200": 2250.0,
    r"\bA[18]00\b": 312.0,
    r"\bL40S": 362.0,
    r"MI3(00|25)X": 1307.0,
    r"MI250X": 191.5,  # a rank has one of the card's two dies
    r"MI250\b": 181.0,
}


def matmul_flops_per_token(model: ModelConfig, groups: Collection[Group] = get_args(Group)) -> float:
    """Forward, and backward to the input. A weight that trains has a third product, for its gradient."""
    table = first_slices(model, Split())
    linears = [entry for entry in table if entry.group in groups]
    if model.tie_embeddings and "head" in groups:
        linears.append(table[0])
    return float(sum((6 if entry.trains else 4) * active_size(entry, model) for entry in linears))


def active_size(entry: Parameter, model: ModelConfig) -> int:
    """What one token meets of it."""
    return entry.size // entry.experts * model.experts_per_token if entry.experts else entry.size


def attention_flops_per_token(model: ModelConfig, context: Lengths) -> float:
    return sum(attention_flops_by_window(model, context).values())


def attention_flops_by_window(model: ModelConfig, context: Lengths) -> dict[int, float]:
    """A token's, in all the layers that have each window.

    Causal attention counts as half of the square. A window takes a smaller half square out of that.
    """
    lengths = np.atleast_1d(context).astype(np.float64)
    flops = {}
    for window, layers in layers_by_window(model, lengths.max()).items():
        hidden = (lengths - window).clip(min=0) if window else 0
        twice_the_keys = np.sum(lengths**2 - hidden**2) / lengths.sum()
        flops[window] = 6.0 * layers * model.n_heads * model.head_dim * float(twice_the_keys)
    return flops


def flops_per_token(model: ModelConfig, context: Lengths) -> float:
    """Forward and backward, without recomputation."""
    return matmul_flops_per_token(model) + attention_flops_per_token(model, context)


def peak_tflops(device_name: str) -> float | None:
    """A MIG slice such as `3g.40gb` has about that many sevenths of its card."""
    whole = next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_name)), None)
    if whole and "MIG" in device_name:
        part = re.search(r"MIG (\d)[cg]\.", device_name)
        return whole * int(part[1]) / 7 if part else None
    return whole


def loss_chunk_tokens(config: Config, device: str) -> int:
    """A GPU wants few, large chunks of logits (about 1 GiB); a CPU wants them near its cache (16 MiB)."""
    logits = 2**22 if device == "cpu" else 2**28
    return config.speed.loss_chunk_tokens or max(128, 1 << (logits // config.model.vocab_size).bit_length() >> 1)


def unrolls(config: Config, device: str) -> bool:
    """Whether JAX compiles every block apart. That spares a copy of each activation that is kept, and takes longer.

    In a rolled loop FSDP's transfers hide better, and LoRA's frozen weights need no second copy. Blocks of experts take
    too long to compile one by one. A rolled loop runs one block's code, so it serves only layers of one kind, and
    cannot overlap one block's offload with the next.
    """
    if not all_alike(config.model) or config.speed.offload:
        return True
    if config.speed.unroll is not None:
        return config.speed.unroll
    is_better_rolled = config.parallel.sharding == "fsdp" or config.lora.rank or config.model.n_experts
    return device != "cpu" and not is_better_rolled

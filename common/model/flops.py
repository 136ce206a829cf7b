"""What a token costs."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import get_args

import numpy as np

from common.config.models import teacher_of
from common.config.schema import Config, Group, ModelConfig
from common.model.layers import layer_kinds, recurrent_layers
from common.model.parameters import Parameter
from common.model.parts.delta_net import DeltaNet
from common.model.slices import Split, first_slices

Lengths = float | np.ndarray  # of the sequence, or of each document in a batch


def flops_per_token(model: ModelConfig, context: Lengths) -> float:
    """Forward and backward, without recomputation."""
    return matmul_flops_per_token(model) + _mixing_flops_per_token(model, context)


def step_flops_per_token(config: Config, context: Lengths, visible: float = 1) -> float:
    """The model's, and the forward pass of any teacher. `visible` is the share of attention that pairs leave."""
    flops = matmul_flops_per_token(config.model) + _mixing_flops_per_token(config.model, context, visible)
    if teacher := teacher_of(config):  # the forward pass is a third of attention's count
        flops += forward_flops_per_token(teacher.model) + _mixing_flops_per_token(teacher.model, context) / 3
    return flops


def matmul_flops_per_token(model: ModelConfig, groups: Collection[Group] = get_args(Group)) -> float:
    """Forward, and backward to the input. A weight that trains has a third product, for its gradient."""
    table = first_slices(model, Split())
    linears = [entry for entry in table if entry.group in groups]
    if model.tie_embeddings and "head" in groups:
        linears.append(table[0])
    return float(sum((6 if entry.trains else 4) * active_size(entry, model) for entry in linears))


def forward_flops_per_token(model: ModelConfig, groups: Collection[Group] = get_args(Group)) -> float:
    """In the Linears. A frozen one has two products, and this is one of them."""
    return matmul_flops_per_token(replace(model, freeze=("*",)), groups) / 2


def active_size(entry: Parameter, model: ModelConfig) -> int:
    """What one token meets of it."""
    return entry.size // entry.experts * model.experts_per_token if entry.experts else entry.size


def _mixing_flops_per_token(model: ModelConfig, context: Lengths, visible: float = 1) -> float:
    """A recurrence's do not depend on the context."""
    of_recurrence = recurrent_layers(model) * DeltaNet().flops_per_token(model, np.atleast_1d(context))
    return visible * attention_flops_per_token(model, context) + of_recurrence


def attention_flops_per_token(model: ModelConfig, context: Lengths) -> float:
    return sum(attention_flops_by_window(model, context).values())


def attention_flops_by_window(model: ModelConfig, context: Lengths) -> dict[int, float]:
    """A token's, beside the Linears, in the layers of attention with each window. One that hides nothing is 0."""
    lengths = np.atleast_1d(context).astype(np.float64)
    flops: dict[int, float] = {}
    for kind, layers in Counter(kind for kind in layer_kinds(model) if not kind.recurrent).items():
        window = kind.window if kind.window < lengths.max() else 0
        flops[window] = flops.get(window, 0) + layers * sum(part.flops_per_token(model, lengths) for part in kind.parts)
    return flops

"""Weights that do not train. They exist only in the type that they compute in."""

from collections.abc import Iterable

import torch
from torch import nn

from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl.optimizer import Piece


def place_frozen(
    model: nn.Module, table: Iterable[Parameter], precision: Precision, device: torch.device
) -> list[Piece]:
    """Whole on every rank. Returns where to load them."""
    pieces = []
    for entry in table:
        values = torch.empty(entry.shape, dtype=getattr(torch, precision.dtype(entry.group)), device=device)
        set_frozen(model, entry, values)
        pieces.append(Piece(entry, 0, values.view(-1)))
    return pieces


def set_frozen(model: nn.Module, entry: Parameter, values: torch.Tensor) -> None:
    owner = model.get_submodule(entry.name.rpartition(".")[0])
    owner.register_parameter(entry.leaf, nn.Parameter(values, requires_grad=False))

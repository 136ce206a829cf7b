"""Trades a share of the tokens with all heads for all of a group's tokens with a share of the heads, and back."""

from collections.abc import Callable

from torch import Tensor

AllToAll = Callable[[Tensor], Tensor]  # sends part `i` of the first dimension to member `i`


def split_heads(x_BTHK: Tensor, size: int, all_to_all: AllToAll) -> Tensor:
    return all_to_all(x_BTHK.unflatten(2, (size, -1)).movedim(2, 0)).movedim(0, 1).flatten(1, 2)


def split_tokens(x_BTHK: Tensor, size: int, all_to_all: AllToAll) -> Tensor:
    return all_to_all(x_BTHK.unflatten(1, (size, -1)).movedim(1, 0)).movedim(0, 2).flatten(2, 3)

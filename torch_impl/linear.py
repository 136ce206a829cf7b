"""A Linear made of its forward product and its two backward ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Linear = Callable[[Tensor, Tensor], Tensor]


def linear_of(forward: Linear, backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Linear:
    """Both take matrices: the input and the weight, and `backward` also the output's gradient."""

    class Products(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x_NI: Tensor, weight_OI: Tensor) -> Tensor:
            ctx.save_for_backward(x_NI, weight_OI)
            return forward(x_NI, weight_OI)

        @staticmethod
        def backward(ctx: Any, dy_NO: Tensor) -> tuple[Tensor, Tensor]:
            x_NI, weight_OI = ctx.saved_tensors
            return backward(x_NI, weight_OI, dy_NO)

    def linear(x: Tensor, weight_OI: Tensor) -> Tensor:
        return Products.apply(x.flatten(0, -2), weight_OI).unflatten(0, x.shape[:-1])

    return linear

"""What the oracle's parts have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Leaves = dict[str, list[torch.Tensor]]  # by the trainers' name: the tensors that they stack, by rows, under it


def leaves_of(**stacks: list[Any]) -> Leaves:
    """The weights of these modules, and their biases if they have any."""
    leaves = {leaf: [module.weight for module in modules] for leaf, modules in stacks.items()}
    biased = {leaf: modules for leaf, modules in stacks.items() if getattr(modules[0], "bias", None) is not None}
    return leaves | {f"{leaf}_bias": [module.bias for module in modules] for leaf, modules in biased.items()}


class InFloat64(TorchFunctionMode):
    """`transformers` casts norms, RoPE and the softmax to float32. Under this mode those casts give float64."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})

"""PyTorch's products for common/backend/linear.py. jax_impl/linear.py matches it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from common.backend.linear import LayerWeights
from common.config.schema import Group, ModelConfig, RopeConfig
from common.model.parameters import Parameter
from common.model.precision import Precision
from torch_impl import fp8, onednn
from torch_impl.lora import linear_with_dropout
from torch_impl.parallel.group import Group as Ranks
from torch_impl.parallel.overlap import Overlapped
from torch_impl.parallel.tensor import TensorParallel
from torch_impl.products import PLAIN


@dataclass(frozen=True)
class Runtime:
    """What all the layers of a rank share."""

    model: ModelConfig
    rope: RopeConfig
    precision: Precision
    tp: TensorParallel
    ep: Ranks
    mlp_chunk_tokens: int
    compile: Callable[[Callable], Callable]  # it remembers each function, so it can be asked at every call

    def cast(self, x: Tensor, group: Group | None) -> Tensor:
        return x.to(getattr(torch, self.precision.dtype(group)))

    def product(self, x: Tensor, weight: Tensor, group: Group | None, rounded: fp8.Rounded | None = None) -> Tensor:
        """x @ weight.T, in the group's precision."""
        # The weight already has this type, unless FSDP holds it in a block of mixed types.
        weight = self.cast(weight, group)
        x = self.cast(x, group)
        if group in self.precision.fp8_groups:
            return fp8.linear(x, weight, rounded)
        return onednn.linear(x, weight) if onednn.serves(x) else F.linear(x, weight)


class Weights(LayerWeights[Tensor]):
    runtime: Runtime
    tp: TensorParallel

    def _overlapped(self, row: Parameter, group: Group | None) -> Overlapped:
        return Overlapped(self.tp, fp8.PRODUCTS if group in self.runtime.precision.fp8_groups else PLAIN)

    def _with_adapters(self, y: Tensor, x: Tensor, row: Parameter) -> Tensor:
        outputs = list(y.split(row.projection_rows, dim=-1))
        for index, adapter in enumerate(row.adapters):
            if adapter:
                thin = self._into_adapter(x, adapter.a, is_cut=row.tp_axis == 1) * self.runtime.model.lora.scale
                outputs[index] = outputs[index] + self._adapter_product(thin, adapter.b)
        return torch.cat(outputs, dim=-1)

    def _adapter_product(self, x: Tensor, leaf: str, keys_BT: Tensor | None = None, first_column: int = 0) -> Tensor:
        weight = self.values[leaf].to(x.dtype)
        if keys_BT is None:
            return F.linear(x, weight)
        return linear_with_dropout(x, weight, keys_BT, leaf, first_column, self.runtime.model.lora.dropout)

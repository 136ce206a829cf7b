"""The one Linear. It owns the cast, FP8, the bias, LoRA and tp, and reads them all from the weight's row of the table.

jax_impl/linear.py matches it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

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
    compile: Callable[[Callable], Callable]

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


class Weights:
    """One layer's parameters, by leaf, as this rank computes with them in one pass."""

    def __init__(
        self,
        runtime: Runtime,
        rows: Mapping[str, Parameter],
        values: Mapping[str, Tensor],
        dropout_keys_BT: Tensor | None = None,
        tp: TensorParallel | None = None,
        rounded: Mapping[str, fp8.Rounded] | None = None,
    ) -> None:
        self.runtime = runtime
        self.rows = rows
        self.values = values
        self.dropout_keys_BT = dropout_keys_BT
        self.tp = tp or runtime.tp
        self.rounded = {} if rounded is None else rounded  # to FP8, once for the whole step
        self._gathered: dict[str, Tensor] = {}

    def linear(self, x: Tensor, weight: str | Tensor, group: Group | None = None) -> Tensor:
        """`weight` is a leaf, or its value from `whole`. `group` is in place of the one in its row.

        The two differ only under tp. By its leaf, a Linear computes with this rank's slice, as parallel/tensor.py draws
        it: one that begins a branch gives all tokens at a share of the width, and one that ends it takes those. By its
        value it takes and gives this rank's tokens at the whole width, which is right for any code around it.
        """
        leaf = weight if isinstance(weight, str) else self._leaf_of(weight)
        if leaf is None:  # computed from the parameters, so it has no row
            return self.runtime.product(x, weight, group)  # type: ignore[arg-type]
        row = self.rows[leaf]
        group = group or row.group
        x = self.runtime.cast(x, group)
        if self.tp.size > 1 and (not isinstance(weight, str) or row.tp_axis is None):
            return self._without_tp(row).linear(x, leaf, group)
        if row.tp_axis == 1:
            x = self.tp.without_padding(x, row.whole.shape[1])
        y = self._product(x, row, group)
        if row.bias:
            y = self.runtime.cast(y + self.values[row.bias], group)
        return self._with_adapters(y, x, row) if row.adapters else y

    def whole(self, leaf: str) -> Tensor:
        """Gathered from the ranks of tp, if they have cut it."""
        if self.tp.size == 1 or self.rows[leaf].tp_axis is None:
            return self.values[leaf]
        if leaf not in self._gathered:
            self._gathered[leaf] = self.tp.whole(self.values[leaf], self.rows[leaf])
        return self._gathered[leaf]

    def with_dropout(self, keys_BT: Tensor | None) -> "Weights":
        return Weights(self.runtime, self.rows, self.values, keys_BT, self.tp, self.rounded)

    def on_all_tokens(self) -> "Weights":
        return Weights(self.runtime, self.rows, self.values, self.dropout_keys_BT, self.runtime.tp.with_all_tokens())

    def _product(self, x: Tensor, row: Parameter, group: Group | None) -> Tensor:
        runtime, tp, weight = self.runtime, self.tp, self.values[row.leaf]
        if tp.token_shares == 1:
            y = runtime.product(x, weight, group, self.rounded.get(row.leaf))
            return tp.scatter(y) if row.tp_axis == 1 else y
        linear = Overlapped(tp, fp8.PRODUCTS if group in runtime.precision.fp8_groups else PLAIN)
        return (linear.scattering if row.tp_axis == 1 else linear.gathering)(x, runtime.cast(weight, group))

    def _with_adapters(self, y: Tensor, x: Tensor, row: Parameter) -> Tensor:
        outputs = list(y.split(row.projection_rows, dim=-1))
        for index, adapter in enumerate(row.adapters):
            if adapter:
                thin = self._into_adapter(x, adapter.a, is_cut=row.tp_axis == 1) * self.runtime.model.lora.scale
                outputs[index] = outputs[index] + F.linear(thin, self.values[adapter.b].to(x.dtype))
        return torch.cat(outputs, dim=-1)

    def _into_adapter(self, x: Tensor, leaf: str, is_cut: bool) -> Tensor:
        """Under tp only this thin result crosses the ranks. `is_cut`: `x` has all tokens at a share of the width."""
        weight = self.values[leaf].to(x.dtype)
        if (keys_BT := self.dropout_keys_BT) is None:
            thin = F.linear(x, weight)
        else:
            keys_BT, first = (keys_BT, self.tp.index * x.shape[-1]) if is_cut else (self.tp.own_tokens(keys_BT), 0)
            thin = linear_with_dropout(x, weight, keys_BT, leaf, first, self.runtime.model.lora.dropout)
        return self.tp.scatter(thin) if is_cut else self.tp.all_tokens(thin)

    def _leaf_of(self, weight: Tensor) -> str | None:
        for leaf, values in (*self.values.items(), *self._gathered.items()):
            if values is weight:
                return leaf
        return None

    def _without_tp(self, row: Parameter) -> "Weights":
        """That Linear's parameters, whole, for this rank's own tokens."""
        values = {leaf: self.whole(leaf) for leaf in row.leaves_of_linear}
        keys_BT = None if self.dropout_keys_BT is None else self.tp.own_tokens(self.dropout_keys_BT)
        return Weights(self.runtime, {row.leaf: row.whole}, values, keys_BT, TensorParallel())

"""The one Linear. It owns the cast, FP8, the bias, LoRA and tp, and reads them all from the weight's row of the table.

torch_impl/linear.py matches it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.config.schema import Group, ModelConfig, RopeConfig
from common.model.parameters import Parameter
from common.model.precision import Precision
from jax_impl import fp8
from jax_impl.grouped import TileByTile
from jax_impl.lora import linear_with_dropout
from jax_impl.parallel.overlap import Overlapped
from jax_impl.parallel.tensor import TensorParallel
from jax_impl.products import PLAIN, Products

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Runtime:
    """What all the layers of a rank share."""

    model: ModelConfig
    rope: RopeConfig
    precision: Precision
    tp: TensorParallel
    ep: int
    mlp_chunk_tokens: int
    grouped: TileByTile  # the experts' kernel

    def cast(self, x: Array, group: Group | None) -> Array:
        return x.astype(self.precision.dtype(group))

    def product(self, x: Array, weight: Array, group: Group | None, rounded: fp8.Rounded | None = None) -> Array:
        """x @ weight.T, in the group's precision."""
        rows = self.cast(x, group).reshape(-1, x.shape[-1])  # or XLA copies each gradient to transpose it
        if group in self.precision.fp8_groups:
            product = fp8.linear(rows, weight if rounded else self.cast(weight, group), rounded)
        else:
            product = rows @ self.cast(weight, group).T
        return product.reshape(*x.shape[:-1], -1)

    def halves(self, y: Array, group: Group) -> list[Array]:
        """Of a product. In FP8 as slices, since XLA then finds their gradient's scale in the kernel that makes it."""
        half = y.shape[-1] // 2
        return [y[..., :half], y[..., half:]] if group in self.precision.fp8_groups else list(jnp.split(y, 2, axis=-1))

    def products(self, group: Group | None) -> Products:
        return fp8.PRODUCTS if group in self.precision.fp8_groups else PLAIN


class Weights:
    """One layer's parameters, by leaf, as this rank computes with them in one pass."""

    def __init__(
        self,
        runtime: Runtime,
        rows: Mapping[str, Parameter],
        values: Arrays,
        dropout_keys_BT: Array | None = None,
        tp: TensorParallel | None = None,
        rounded: Mapping[str, fp8.Rounded] | None = None,
    ) -> None:
        self.runtime = runtime
        self.rows = rows
        self.values = values
        self.dropout_keys_BT = dropout_keys_BT
        self.tp = tp or runtime.tp
        self.rounded = rounded or {}  # to FP8, once for the whole step
        self._gathered: Arrays = {}

    def linear(self, x: Array, weight: str | Array, group: Group | None = None) -> Array:
        """`weight` is a leaf, or its value from `whole`. `group` is in place of the one in its row.

        The two differ only under tp. By its leaf, a Linear computes with this rank's slice, as parallel/tensor.py has
        it: one that begins a branch gives all tokens at a share of the width, and one that ends it takes those. By its
        value it takes and gives this rank's tokens at the whole width, which is right for any code around it.
        """
        leaf = weight if isinstance(weight, str) else self._leaf_of(weight)
        if leaf is None:  # computed from the parameters, so it has no row
            return checkpoint_name(self.runtime.product(x, weight, group), str(group))  # type: ignore[arg-type]
        row = self.rows[leaf]
        group = group or row.group
        x = self.runtime.cast(x, group)
        if self.tp.size > 1 and (not isinstance(weight, str) or row.tp_axis is None):
            return self._without_tp(row).linear(x, leaf, group)
        if row.tp_axis == 1:
            x = self.tp.without_padding(x, row.whole.shape[1])
        y = checkpoint_name(self._product(x, row, group), str(group))  # so that a recomputation policy can keep it
        if row.bias:
            y = self.runtime.cast(y + self.values[row.bias], group)
        return self._with_adapters(y, x, row) if row.adapters else y

    def whole(self, leaf: str) -> Array:
        """Gathered from the ranks of tp, if they have cut it."""
        if leaf in self.rounded:  # and so held in a wider type
            return self._gathered.setdefault(leaf, self.runtime.cast(self.values[leaf], self.rows[leaf].group))
        if self.tp.size == 1 or self.rows[leaf].tp_axis is None:
            return self.values[leaf]
        if leaf not in self._gathered:
            self._gathered[leaf] = self.tp.whole(self.values[leaf], self.rows[leaf])
        return self._gathered[leaf]

    def with_dropout(self, keys_BT: Array | None) -> "Weights":
        return Weights(self.runtime, self.rows, self.values, keys_BT, self.tp, self.rounded)

    def on_all_tokens(self) -> "Weights":
        return Weights(self.runtime, self.rows, self.values, self.dropout_keys_BT, self.runtime.tp.with_all_tokens())

    def _product(self, x: Array, row: Parameter, group: Group | None) -> Array:
        runtime, tp, weight = self.runtime, self.tp, self.values[row.leaf]
        if tp.token_shares == 1:
            y = runtime.product(x, weight, group, self.rounded.get(row.leaf))
            return tp.scatter(y) if row.tp_axis == 1 else y
        linear = Overlapped(tp, runtime.products(group), row.trains)
        return (linear.scattering if row.tp_axis == 1 else linear.gathering)(x, runtime.cast(weight, group))

    def _with_adapters(self, y: Array, x: Array, row: Parameter) -> Array:
        outputs = list(jnp.split(y, list(accumulate(row.projection_rows[:-1])), axis=-1))
        for index, adapter in enumerate(row.adapters):
            if adapter:
                thin = self._into_adapter(x, adapter.a, is_cut=row.tp_axis == 1) * self.runtime.model.lora.scale
                outputs[index] += thin @ self.values[adapter.b].astype(x.dtype).T
        return jnp.concatenate(outputs, axis=-1)

    def _into_adapter(self, x: Array, leaf: str, is_cut: bool) -> Array:
        """Under tp only this thin result crosses the ranks. `is_cut`: `x` has all tokens at a share of the width."""
        weight = self.values[leaf].astype(x.dtype)
        if (keys_BT := self.dropout_keys_BT) is None:
            thin = x @ weight.T
        else:
            keys_BT, first = (keys_BT, self.tp.index * x.shape[-1]) if is_cut else (self.tp.own_tokens(keys_BT), 0)
            thin = linear_with_dropout(x, weight, keys_BT, leaf, first, self.runtime.model.lora.dropout)
        return self.tp.scatter(thin) if is_cut else self.tp.all_tokens(thin)

    def _leaf_of(self, weight: Array) -> str | None:
        for leaf, values in (*self.values.items(), *self._gathered.items()):
            if values is weight:
                return leaf
        return None

    def _without_tp(self, row: Parameter) -> "Weights":
        """That Linear's parameters, whole, for this rank's own tokens."""
        values = {leaf: self.whole(leaf) for leaf in row.leaves_of_linear}
        keys_BT = None if self.dropout_keys_BT is None else self.tp.own_tokens(self.dropout_keys_BT)
        return Weights(self.runtime, {row.leaf: row.whole}, values, keys_BT, TensorParallel())

"""JAX's products for common/backend/linear.py. torch_impl/linear.py matches it."""

from dataclasses import dataclass
from itertools import accumulate

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.backend.linear import LayerWeights
from common.config.schema import Group, ModelConfig, RopeConfig
from common.model.parameters import Parameter
from common.model.precision import Precision
from jax_impl import fp8
from jax_impl.grouped import TileByTile
from jax_impl.lora import linear_with_dropout
from jax_impl.parallel.overlap import Overlapped
from jax_impl.parallel.tensor import TensorParallel
from jax_impl.pointwise import scaled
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


class Weights(LayerWeights[Array]):
    runtime: Runtime
    values: Arrays
    tp: TensorParallel

    def whole(self, leaf: str) -> Array:
        if leaf in self.rounded:  # and so held in a wider type
            return self._gathered.setdefault(leaf, self.runtime.cast(self.values[leaf], self.rows[leaf].group))
        return super().whole(leaf)

    def _named(self, y: Array, group: Group | None) -> Array:
        return checkpoint_name(y, str(group))

    def _overlapped(self, row: Parameter, group: Group | None) -> Overlapped:
        return Overlapped(self.tp, self.runtime.products(group), row.trains)

    def _with_adapters(self, y: Array, x: Array, row: Parameter) -> Array:
        outputs = list(jnp.split(y, list(accumulate(row.projection_rows[:-1])), axis=-1))
        for index, adapter in enumerate(row.adapters):
            if adapter:
                thin = self._into_adapter(x, adapter.a, is_cut=row.tp_axis == 1)
                thin = scaled(thin, self.runtime.model.lora.scale).astype(x.dtype)
                outputs[index] += self._adapter_product(thin, adapter.b)
        return jnp.concatenate(outputs, axis=-1)

    def _adapter_product(
        self, x: Array, leaf: str, keys_BT: Array | None = None, first_column: Array | int = 0
    ) -> Array:
        weight = self.values[leaf].astype(x.dtype)
        if keys_BT is None:
            return x @ weight.T
        return linear_with_dropout(x, weight, keys_BT, leaf, first_column, self.runtime.model.lora.dropout)

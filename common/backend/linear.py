"""The one Linear. It owns the cast, FP8, the bias, LoRA and tp, and reads them all from the weight's row of the table.

Which product runs, and what crosses the ranks, is decided here. The products themselves are in each backend's
linear.py. Arrays are either framework's, and PyTorch's compiler traces this code.
"""

from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar

from common.config.schema import Group
from common.model.parameters import Parameter

Array = TypeVar("Array")


class LayerWeights(Generic[Array]):
    """One layer's parameters, by leaf, as this rank computes with them in one pass."""

    def __init__(
        self,
        runtime: Any,
        rows: Mapping[str, Parameter],
        values: Mapping[str, Array],
        dropout_keys_BT: Array | None = None,
        tp: Any = None,
        rounded: Mapping[str, Any] | None = None,
    ) -> None:
        self.runtime = runtime
        self.rows = rows
        self.values = values
        self.dropout_keys_BT = dropout_keys_BT
        self.tp = tp or runtime.tp
        self.rounded = {} if rounded is None else rounded  # to FP8, once for the whole step
        self._gathered: dict[str, Array] = {}

    def linear(self, x: Array, weight: str | Array, group: Group | None = None) -> Array:
        """`weight` is a leaf, or its value from `whole`. `group` is in place of the one in its row.

        The two differ only under tp. By its leaf, a Linear computes with this rank's slice, as parallel/tensor.py draws
        it: one that begins a branch gives all tokens at a share of the width, and one that ends it takes those. By its
        value it takes and gives this rank's tokens at the whole width, which is right for any code around it.
        """
        leaf = weight if isinstance(weight, str) else self._leaf_of(weight)
        if leaf is None:  # computed from the parameters, so it has no row
            return self._named(self.runtime.product(x, weight, group), group)
        row = self.rows[leaf]
        group = group or row.group
        x = self.runtime.cast(x, group)
        if self.tp.size > 1 and (not isinstance(weight, str) or row.tp_axis is None):
            return self._without_tp(row).linear(x, leaf, group)
        if row.tp_axis == 1:
            x = self.tp.without_padding(x, row.whole.shape[1])
        y: Any = self._named(self._product(x, row, group), group)
        if row.bias:
            y = self.runtime.cast(y + self.values[row.bias], group)
        return self._with_adapters(y, x, row) if row.adapters else y

    def whole(self, leaf: str) -> Array:
        """Gathered from the ranks of tp, if they have cut it."""
        if self.tp.size == 1 or self.rows[leaf].tp_axis is None:
            return self.values[leaf]
        if leaf not in self._gathered:
            self._gathered[leaf] = self.tp.whole(self.values[leaf], self.rows[leaf])
        return self._gathered[leaf]

    def with_dropout(self, keys_BT: Array | None) -> Self:
        return type(self)(self.runtime, self.rows, self.values, keys_BT, self.tp, self.rounded)

    def on_all_tokens(self) -> Self:
        return type(self)(self.runtime, self.rows, self.values, self.dropout_keys_BT, self.runtime.tp.with_all_tokens())

    def _product(self, x: Array, row: Parameter, group: Group | None) -> Array:
        runtime, tp, weight = self.runtime, self.tp, self.values[row.leaf]
        if tp.token_shares == 1:
            y = runtime.product(x, weight, group, self.rounded.get(row.leaf))
            return tp.scatter(y) if row.tp_axis == 1 else y
        linear = self._overlapped(row, group)
        return (linear.scattering if row.tp_axis == 1 else linear.gathering)(x, runtime.cast(weight, group))

    def _into_adapter(self, x: Any, leaf: str, is_cut: bool) -> Array:
        """Under tp only this thin result crosses the ranks. `is_cut`: `x` has all tokens at a share of the width."""
        keys_BT, first_column = self.dropout_keys_BT, 0
        if keys_BT is not None and is_cut:
            first_column = self.tp.index * x.shape[-1]
        elif keys_BT is not None:
            keys_BT = self.tp.own_tokens(keys_BT)
        thin = self._adapter_product(x, leaf, keys_BT, first_column)
        return self.tp.scatter(thin) if is_cut else self.tp.all_tokens(thin)

    def _leaf_of(self, weight: Array) -> str | None:
        for leaf, values in (*self.values.items(), *self._gathered.items()):
            if values is weight:
                return leaf
        return None

    def _without_tp(self, row: Parameter) -> Self:
        """That Linear's parameters, whole, for this rank's own tokens."""
        values = {leaf: self.whole(leaf) for leaf in row.leaves_of_linear}
        keys_BT = None if self.dropout_keys_BT is None else self.tp.own_tokens(self.dropout_keys_BT)
        one_rank = type(self.tp)()
        return type(self)(self.runtime, {row.leaf: row.whole}, values, keys_BT, one_rank)

    # What a backend adds.

    def _named(self, y: Array, group: Group | None) -> Array:
        """For a recomputation policy that keeps products by name."""
        return y

    def _overlapped(self, row: Parameter, group: Group | None) -> Any:
        raise NotImplementedError

    def _with_adapters(self, y: Array, x: Array, row: Parameter) -> Array:
        raise NotImplementedError

    def _adapter_product(self, x: Array, leaf: str, keys_BT: Array | None = None, first_column: Any = 0) -> Array:
        """With one of an adapter's two matrices; after dropout, if there are keys."""
        raise NotImplementedError

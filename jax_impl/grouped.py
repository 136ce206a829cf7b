"""A grouped matmul: each run of rows meets its own expert's matrix.

For a GPU, XLA expands `jax.lax.ragged_dot` into a dense product with every expert, which is that many times the work.
So here each expert's rows are padded to whole tiles, and a tile meets one matrix (Gale et al. 2022). The waste is under
one tile for each expert. Tiles past the last expert's are not computed, and give zeros.

M is rows, E experts, I inputs and O outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from common.model.fp8 import FORWARD, GRADIENT
from jax_impl.fp8 import Quantized, quantize
from jax_impl.products import widen

_BLOCK = 128  # rows and columns of the result that one program computes
_SHALLOWEST_IN_FP8 = 32  # of the sums that tensor cores make


@dataclass(frozen=True)
class TileByTile:
    """A loop of plain products, for any device and type. `ends` counts the tiles up to each expert's last.

    `dtype` is that of the result. The operands have it too, or are FP8.
    """

    tile: int = 128

    def forward(self, rows_MI: Array, weights_EOI: Array, ends_E: Array, dtype: Any, transposed: bool = False) -> Array:
        """With `transposed`, it goes from O to I."""
        tiles = rows_MI.astype(dtype).reshape(-1, self.tile, rows_MI.shape[1])
        experts = _expert_of_tile(ends_E, len(tiles))

        def one_tile(index: Array, results: Array) -> Array:
            weight = weights_EOI[experts[index]].astype(dtype)
            return results.at[index].set(tiles[index] @ (weight if transposed else weight.T))

        zeros = jnp.zeros((*tiles.shape[:2], weights_EOI.shape[2 if transposed else 1]), dtype)
        return jax.lax.fori_loop(0, ends_E[-1], one_tile, zeros).reshape(len(rows_MI), -1)

    def weight_gradients(self, dy_MO: Array, rows_MI: Array, ends_E: Array, dtype: Any) -> Array:
        dys, tiles = (x.astype(dtype).reshape(-1, self.tile, x.shape[1]) for x in (dy_MO, rows_MI))
        experts = _expert_of_tile(ends_E, len(tiles))
        zeros = widen(jnp.zeros((len(ends_E), dy_MO.shape[1], rows_MI.shape[1]), dtype))

        def one_tile(index: Array, sums: Array) -> Array:
            return sums.at[experts[index]].add(jnp.dot(dys[index].T, tiles[index], preferred_element_type=sums.dtype))

        return jax.lax.fori_loop(0, ends_E[-1], one_tile, zeros).astype(dtype)


class _Blocks:
    """Cuts an axis of a result. Where the blocks do not divide it, as at 2880, the last overlaps the one before it.

    Both then write the same values there. Blocks of half the size would read their operands twice as often.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._unit = math.gcd(length, _BLOCK)
        self.size = _BLOCK if length > _BLOCK else self._unit
        self.count = -(-length // self.size)

    def at(self, number: Array) -> Any:
        from jax.experimental import pallas as pl

        first = jnp.minimum(number * (self.size // self._unit), (self._length - self.size) // self._unit)
        return pl.ds(first * self._unit, self.size)  # a product, from which Triton can tell that it is aligned


@dataclass(frozen=True)
class Triton(TileByTile):
    """One GPU kernel for all tiles, written in Pallas. Each program computes one block of the result, in fp32."""

    interpret: bool = False  # run it with plain operations, on any device

    def forward(self, rows_MI: Array, weights_EOI: Array, ends_E: Array, dtype: Any, transposed: bool = False) -> Array:
        from jax.experimental import pallas as pl

        inputs, outputs = rows_MI.shape[1], weights_EOI.shape[2 if transposed else 1]
        depth, across = math.gcd(inputs, 64), _Blocks(outputs)
        tiles = len(rows_MI) // self.tile

        def program(rows: Any, weights: Any, experts: Any, ends: Any, result: Any) -> None:
            tile = pl.program_id(0) // across.count
            columns = across.at(pl.program_id(0) % across.count)
            mine = pl.ds(tile * self.tile, self.tile)
            expert = experts[tile]

            def add(step: Array, total: Array) -> Array:
                inner = pl.ds(step * depth, depth)
                weight = weights[expert, inner, columns] if transposed else weights[expert, columns, inner].T
                return total + _product(rows[mine, inner], weight, dtype)

            is_used = tile < ends[len(ends_E) - 1]
            steps = is_used.astype(jnp.int32) * (inputs // depth)  # Pallas lowers a `where` of two constants wrongly
            total = jax.lax.fori_loop(0, steps, add, jnp.zeros((self.tile, across.size), jnp.float32))
            result[mine, columns] = total.astype(result.dtype)

        call = self._call(program, tiles * across.count, (len(rows_MI), outputs), dtype)
        return call(rows_MI, weights_EOI, _expert_of_tile(ends_E, tiles), ends_E)

    def weight_gradients(self, dy_MO: Array, rows_MI: Array, ends_E: Array, dtype: Any) -> Array:
        from jax.experimental import pallas as pl

        outputs, inputs = dy_MO.shape[1], rows_MI.shape[1]
        down, across, depth = _Blocks(outputs), _Blocks(inputs), math.gcd(self.tile, 64)
        blocks = down.count * across.count

        def program(dys: Any, rows: Any, edges: Any, result: Any) -> None:
            expert, block = pl.program_id(0) // blocks, pl.program_id(0) % blocks
            of_outputs, of_inputs = down.at(block // across.count), across.at(block % across.count)

            def add(step: Array, total: Array) -> Array:
                some = pl.ds(step * depth, depth)
                return total + _product(dys[some, of_outputs].T, rows[some, of_inputs], dtype)

            zeros = jnp.zeros((down.size, across.size), jnp.float32)
            total = jax.lax.fori_loop(edges[expert], edges[expert + 1], add, zeros)
            result[expert, of_outputs, of_inputs] = total.astype(result.dtype)

        call = self._call(program, len(ends_E) * blocks, (len(ends_E), outputs, inputs), dtype)
        return call(dy_MO, rows_MI, jnp.pad(ends_E, (1, 0)) * (self.tile // depth))

    def _call(self, program: Callable[..., None], count: int, shape: tuple[int, ...], dtype: Any) -> Any:
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton

        return pl.pallas_call(
            program,
            jax.ShapeDtypeStruct(shape, dtype),
            grid=(count,),
            compiler_params=triton.CompilerParams(num_warps=8, num_stages=3),
            interpret=self.interpret,
            name="grouped_matmul",
        )


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_linear(kernel: TileByTile, rows_MI: Array, weights_EOI: Array, ends_E: Array) -> Array:
    return kernel.forward(rows_MI, weights_EOI, ends_E, rows_MI.dtype)


def _backward(kernel: TileByTile, saved: Any, dy_MO: Array) -> tuple[Array | None, ...]:
    rows_MI, weights_EOI, ends_E = saved
    drows_MI = kernel.forward(dy_MO, weights_EOI, ends_E, dy_MO.dtype, transposed=True)
    return drows_MI, kernel.weight_gradients(dy_MO, rows_MI, ends_E, dy_MO.dtype), None


grouped_linear.defvjp(lambda kernel, *inputs: (grouped_linear(kernel, *inputs), inputs), _backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_linear_in_fp8(kernel: TileByTile, rows_MI: Array, weights_EOI: Array, ends_E: Array) -> Array:
    """By the recipe of common/model/fp8.py. All of this rank's experts share a scale."""
    return _forward_in_fp8(kernel, rows_MI, weights_EOI, ends_E)[0]


def _forward_in_fp8(kernel: TileByTile, rows_MI: Array, weights_EOI: Array, ends_E: Array) -> tuple[Array, Any]:
    rows, weights = quantize(rows_MI, FORWARD), quantize(weights_EOI, FORWARD)
    y_MO = kernel.forward(rows.values, weights.values, ends_E, rows_MI.dtype)
    return _scaled(y_MO, rows, weights), (rows, weights, ends_E)


def _backward_in_fp8(kernel: TileByTile, saved: Any, dy_MO: Array) -> tuple[Array | None, ...]:
    rows, weights, ends_E = saved
    dy = quantize(dy_MO, GRADIENT)
    drows_MI = kernel.forward(dy.values, weights.values, ends_E, dy_MO.dtype, transposed=True)
    dweights_EOI = kernel.weight_gradients(dy.values, rows.values, ends_E, dy_MO.dtype)
    return _scaled(drows_MI, dy, weights), _scaled(dweights_EOI, dy, rows), None


grouped_linear_in_fp8.defvjp(_forward_in_fp8, _backward_in_fp8)


def _scaled(product: Array, a: Quantized, b: Quantized) -> Array:
    return product * (a.scale * b.scale).astype(product.dtype)


def _product(a: Array, b: Array, dtype: Any) -> Array:
    """Pallas multiplies only operands of one type. So a gradient in FP8 is widened, which changes no value."""
    if a.dtype != b.dtype or a.shape[1] < _SHALLOWEST_IN_FP8:
        a, b = a.astype(dtype), b.astype(dtype)
    return jax.lax.dot(a, b, precision=jax.lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def with_grouped_bias(kernel: TileByTile, y_MO: Array, bias_EO: Array, ends_E: Array) -> Array:
    tiles = y_MO.reshape(-1, kernel.tile, y_MO.shape[1])
    return (tiles + bias_EO[_expert_of_tile(ends_E, len(tiles)), None]).astype(y_MO.dtype).reshape(y_MO.shape)


def _expert_of_tile(ends_E: Array, tiles: int) -> Array:
    return (jnp.arange(tiles)[:, None] >= ends_E[:-1]).sum(axis=1, dtype=jnp.int32)

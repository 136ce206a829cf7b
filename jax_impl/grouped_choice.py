"""Picks the experts' kernel, and checks it at the start."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.config.schema import Config
from common.kernels.check import TOLERANCES
from common.model.fp8 import GRADIENT
from common.model.precision import Precision
from common.model.slices import share
from common.step.backend import Setup
from jax_impl.grouped import TileByTile, Triton, grouped_linear, grouped_linear_in_fp8

_SMALLEST_BLOCK = 16  # of a product on tensor cores


def kernel_for(config: Config, device: str) -> TileByTile:
    """The best that could serve."""
    dtype = Precision.of(config.precision, device).dtype("mlp")
    has_whole_blocks = all(size % _SMALLEST_BLOCK == 0 for size in _sizes(config))
    return Triton() if device == "cuda" and dtype == "bfloat16" and has_whole_blocks else TileByTile()


def pick_grouped(setup: Setup, device: str) -> TileByTile:
    """The same on all ranks. It falls back loudly."""
    config = setup.config
    if not config.model.n_experts or device == "cpu":
        return TileByTile()
    kernel, problem = kernel_for(config, device), None
    if not isinstance(kernel, Triton):
        problem = "it needs bf16, and widths that are multiples of 16"
    else:
        try:
            # Small, but with the same blocks as at the real sizes.
            width, hidden = (min(size, 128 + size % 128) for size in _sizes(config))
            in_fp8 = "mlp" in config.precision.fp8_layers
            check_kernel(kernel, width, 2 * hidden, in_fp8)
            check_kernel(kernel, hidden, width, in_fp8)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"[:500]
    if problems := list(filter(None, setup.peers.gather("the experts' kernel", problem))):
        setup.warn(f"the experts run tile by tile, which is slow on a GPU, since their kernel fails: {problems[0]}")
    return TileByTile() if problems else kernel


def _sizes(config: Config) -> tuple[int, int]:
    return config.model.d_model, share(config.model.expert_width, config.parallel.tp)


def check_kernel(kernel: TileByTile, inputs: int, outputs: int, in_fp8: bool) -> None:
    """Against NumPy, with an expert of two tiles, an empty one, and a spare tile. Raises if it is wrong."""
    generator = np.random.default_rng(0)
    shapes = ((4 * kernel.tile, inputs), (3, outputs, inputs), (4 * kernel.tile, outputs))
    exact = GRADIENT if in_fp8 else jnp.bfloat16  # values that the kernel need not round
    given = [generator.standard_normal(shape, np.float32).astype(exact).astype(jnp.bfloat16) for shape in shapes]
    linear = partial(grouped_linear_in_fp8 if in_fp8 else grouped_linear, kernel)

    def run(rows: Array, weights: Array, dy: Array) -> list[Array]:
        y, backward = jax.vjp(lambda *x: linear(*x, jnp.array([2, 2, 3], jnp.int32)), rows, weights)
        return [y, *backward(dy)]

    rows, weights, dy = (x.astype(np.float32) for x in given)
    chosen = (np.repeat([0, 0, 2, -1], kernel.tile) == np.arange(3)[:, None])[..., None]  # [experts, rows, 1]
    expected = [(chosen * rows @ weights.mT).sum(axis=0), (chosen * dy @ weights).sum(axis=0), (chosen * dy).mT @ rows]
    for found, plain in zip(jax.device_get(jax.jit(run)(*given)), expected, strict=True):
        if not (error := np.linalg.norm(found - plain) / np.linalg.norm(plain)) <= TOLERANCES["bfloat16"]:
            raise ArithmeticError(f"against the plain formula it is off by {error:.2g}")

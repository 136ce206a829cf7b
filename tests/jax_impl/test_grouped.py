import pytest

from jax_impl.grouped import TileByTile, Triton
from jax_impl.grouped_choice import check_kernel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kernel", [TileByTile(16), Triton(interpret=True)], ids=["loop", "pallas"])
@pytest.mark.parametrize("in_fp8", [False, True], ids=["bf16", "fp8"])
def test_a_kernel_gives_the_plain_products_and_their_gradients(kernel, in_fp8):
    check_kernel(kernel, 160, 48, in_fp8)  # raises if it does not; blocks of 128 overlap in 160


def test_the_check_catches_a_kernel_that_leaves_out_a_tile():
    class Forgetful(TileByTile):
        def weight_gradients(self, dy, rows, *rest):
            return super().weight_gradients(dy.at[: self.tile].set(0), rows, *rest)

    with pytest.raises(ArithmeticError, match="is off by"):
        check_kernel(Forgetful(16), 16, 16, in_fp8=False)

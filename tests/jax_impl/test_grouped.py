import pytest

from jax_impl.grouped import TileByTile, Triton, check_kernel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kernel", [TileByTile(16), Triton(interpret=True)], ids=["loop", "pallas"])
def test_a_kernel_gives_the_plain_products_and_their_gradients(kernel):
    check_kernel(kernel, 96, 48)  # raises if it does not


def test_the_check_catches_a_kernel_that_leaves_out_a_tile():
    class Forgetful(TileByTile):
        def weight_gradients(self, dy, rows, ends):
            return super().weight_gradients(dy.at[: self.tile].set(0), rows, ends)

    with pytest.raises(ArithmeticError, match="is off by"):
        check_kernel(Forgetful(16), 16, 16)

"""The edges of FP8's range, on both backends. tests/parity holds the roundings against an oracle."""

import ml_dtypes
import numpy as np
import pytest

from common.errors import Fault
from common.model.fp8 import FORWARD, GRADIENT

pytestmark = pytest.mark.slow


@pytest.fixture
def round_trip(backend):
    def in_torch(x, dtype):
        import torch

        from torch_impl.fp8 import quantize

        values, scale = quantize(torch.tensor(x), dtype)
        return (values.float() * scale)[: len(x), : x.shape[1]].numpy()

    def in_jax(x, dtype):
        from jax_impl.fp8 import quantize

        values, scale = quantize(x, dtype)
        return np.asarray(values.astype(np.float32) * scale)

    return {"torch": in_torch, "jax": in_jax}[backend]


@pytest.mark.parametrize("dtype", [FORWARD, GRADIENT])
@pytest.mark.parametrize("exponent", [-40, 0, 100])
def test_a_tensor_of_any_size_rounds_as_the_type_itself_does(round_trip, dtype, exponent):
    x = np.linspace(-255.99, 255.99, 1024, dtype=np.float32)[None]
    expected = x.astype(getattr(ml_dtypes, dtype)).astype(np.float32)
    np.testing.assert_array_equal(round_trip(np.ldexp(x, exponent), dtype), np.ldexp(expected, exponent))


def test_zeros_stay_zeros(round_trip):
    assert not round_trip(np.zeros((2, 2), np.float32), GRADIENT).any()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_is_not_clamped_into_one_that_is(round_trip, value):
    assert not np.isfinite(round_trip(np.array([[1, value]], np.float32), FORWARD)[0, 1])


def test_a_product_that_xla_compiled_without_fp8_stops_the_run():
    from jax_impl.fp8 import require_kernels

    line = '%m = bf16[] custom-call(%a), custom_call_target="__cublas$lt$matmul{}", metadata={{op_name="{}/dot"}}'
    require_kernels("\n".join([line.format("$f8", "layer/in_fp8"), line.format("", "loss")]))
    with pytest.raises(Fault, match="without FP8"):
        require_kernels(line.format("", "layer/in_fp8"))

"""LoRA's two constant factors in bf16, on both backends."""

from importlib import import_module

import numpy as np
import pytest

from common.config.schema import LoraConfig, ModelConfig, RopeConfig
from common.model.parameters import Adapter, Parameter
from common.model.precision import Precision

pytestmark = pytest.mark.slow
WIDTH = 8


@pytest.mark.parametrize(("alpha", "dropout"), [(16, 0), (3, 0.1)])
def test_the_scale_and_the_dropouts_factor_are_not_rounded_to_bf16(backend, alpha, dropout):
    """Rounded, 16 / 3 and 0.9 are each off by a part in 600. The roundings of the results cancel in the mean."""
    linear = import_module(f"{backend}_impl.linear")
    xp = import_module("torch" if backend == "torch" else "jax.numpy")
    model = ModelConfig(lora=LoraConfig(rank=3, alpha=alpha, dropout=dropout))
    precision = Precision("float32", ("mlp",), "float32")
    runtime = linear.Runtime(model, RopeConfig(), precision, linear.TensorParallel(), None, 0, None)
    row = Parameter("up", (WIDTH, WIDTH), "mlp", projections=("up",), adapters=(Adapter("a", "b"),))
    values = {"up": xp.zeros(row.shape), "a": xp.eye(WIDTH), "b": xp.eye(WIDTH)}
    x = runtime.cast(xp.asarray(np.linspace(1, 2, 512 * WIDTH, dtype=np.float32).reshape(1, -1, WIDTH)), "mlp")
    keys = xp.arange(512)[None] if dropout else None
    y = linear.Weights(runtime, {"up": row}, values, keys).linear(x, "up")
    factors = np.asarray(runtime.cast(y, None) / runtime.cast(x, None))
    assert factors[factors > 0].mean() == pytest.approx(alpha / 3 / (1 - dropout), rel=5e-4)

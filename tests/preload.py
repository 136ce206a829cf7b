"""What the fork server imports once, so that no test's process has to."""

import gc
import importlib

for name in (
    "tests.support",
    "common.training.main",
    "torch_impl.backend",
    "torch_impl.dcp_writer",
    "torch._dynamo",
    "jax_impl.backend",
    "orbax.checkpoint",
):
    importlib.import_module(name)
gc.freeze()  # or each fork would copy every page as it collects

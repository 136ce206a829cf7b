"""What the fork server imports once, so that no test's process has to."""

import gc
import importlib

from experiments.spawner import SLOW_IMPORTS

for name in ("tests.support", "common.training.main", *SLOW_IMPORTS["torch"], *SLOW_IMPORTS["jax"]):
    importlib.import_module(name)
gc.freeze()  # or each fork would copy every page as it collects

"""What the fork server imports once, so that no test's process has to."""

from common.imports import import_for_good
from experiments.helpers.spawner import SLOW_IMPORTS

for name in ("tests.support", "common.training.main", *SLOW_IMPORTS["torch"], *SLOW_IMPORTS["jax"]):
    import_for_good(name)

import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from parity_tests.processes import quick_compile_flags
from tests.support import collect_garbage_seldom

collect_garbage_seldom()
sys.dont_write_bytecode = False  # or each suite would rewrite the tests' assertions again

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Under `&` or nohup these are ignored, and the processes that the tests send them to would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    gc.freeze()  # the frameworks' objects, which each full collection would walk


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No job, no GPU, and one compile cache for all workers that is not the user's."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SLURM_") or name in ("RANK", "WORLD_SIZE")]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("XLA_FLAGS", quick_compile_flags())
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every process would compile the source again
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # vector code takes longer to compile than these programs run
        patch.setenv("OMP_NUM_THREADS", "1")
        yield

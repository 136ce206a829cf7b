"""What runs in a party's processes: one job of a case, in a fork for each rank."""

import importlib
import multiprocessing
import os
import signal
from functools import cache
from typing import NamedTuple, NoReturn

from common.cluster.cores import granted_cores
from common.cluster.entry import exit_after
from common.process import import_for_good
from parity_tests.case import WHOLE_MODEL, Case
from parity_tests.records import ORACLE, Records
from parity_tests.single_step import record_levels
from parity_tests.tolerances import NARROW
from parity_tests.whole_run import run_trainer

_SLOW_IMPORTS = {
    "torch": ("parity_tests.probes.in_torch", "torch._dynamo", "torch_impl.parallel.fsdp", "torch_impl.dcp_writer"),
    "jax": ("parity_tests.probes.in_jax", "orbax.checkpoint"),
    ORACLE: ("parity_tests.oracle.answers",),
}
_LAUNCHERS_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
# Good machine code takes longer to make than these programs run. The passes that rewrite the arithmetic stay on.
_QUICK_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


class Task(NamedTuple):
    case: Case
    party: str
    job: str
    records: Records


def prepare_server(party: str | None) -> None:
    """With no party, the server imports no framework: CUDA does not survive a fork, and an import may start it."""
    for name in list(os.environ):
        if name.startswith("SLURM_") or name in (*_LAUNCHERS_VARIABLES, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
            del os.environ[name]
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the card may be shared
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, granted_cores() // 4)))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if party:
        import_party(party)
    if party == "jax":
        os.environ["XLA_FLAGS"] = f"{quick_compile_flags()} {os.environ.get('XLA_FLAGS', '')}"


def import_party(party: str) -> None:
    for module in _SLOW_IMPORTS[party]:
        import_for_good(module)


@cache
def quick_compile_flags() -> str:
    """Unless this XLA does not know them, which it says by aborting."""

    def start_xla() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.environ["XLA_FLAGS"] = _QUICK_COMPILE
        jax = importlib.import_module("jax")
        jax.config.update("jax_platforms", "cpu")
        jax.devices()

    attempt = multiprocessing.get_context("fork").Process(target=start_xla)
    attempt.start()
    attempt.join()
    return "" if attempt.exitcode else _QUICK_COMPILE


def run_task(task: Task) -> NoReturn:
    exit_after(lambda: _record(*task))


def _record(case: Case, party: str, job: str, records: Records) -> int:
    if party == ORACLE:
        from parity_tests.oracle.answers import write_answers

        unknown = WHOLE_MODEL if case.beyond_oracle else ()
        write_answers(records, [level for level in case.levels if level not in unknown], case.precision in NARROW)
        return 0
    return record_levels(case, party, records) if job == "step" else run_trainer(case, party, job, records)

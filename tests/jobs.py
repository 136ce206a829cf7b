"""Jobs of several ranks, forked from one process for each backend, and faults to put into them."""

import functools
import json
import math
import tempfile
from contextlib import contextmanager
from pathlib import Path

from common.cluster.job import free_port, torchrun_variables
from common.runs.tables import read_rows
from experiments.helpers.harness import flags
from experiments.helpers.ranks import Ranks, server_for
from tests.support import TINY, package

# JAX compiles for each rank and each shape, so its jobs keep to `PAIR`.
PAIR = TINY | {"parallel.cp": 2, "watchdog.poll_s": 0.2}
TRIO = PAIR | {"parallel.cp": 3, "data.seq_len": 48, "train.global_batch_tokens": 96}
ENDLESS = {"train.steps": 100_000}
QUICK_COMPILE = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}

server = functools.cache(functools.partial(server_for, **QUICK_COMPILE))


def under_srun(rank, world, port):
    step = {"JOB_ID": port, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": world}
    return {f"SLURM_{name}": str(value) for name, value in (step | {"STEP_NODELIST": "localhost"}).items()}


@contextmanager
def job(backend, run, settings, module="train", sabotage=None, variables=torchrun_variables):
    """`sabotage` maps a rank to the name of a function in tests/saboteur.py."""
    world, port = math.prod(settings.get(f"parallel.{axis}", 1) for axis in ("dp", "cp", "tp", "pp")), free_port()
    arguments = [
        f"{package(backend)}.{module}",
        *flags(settings | ({"run.dir": run} if module == "train" or run else {})),
    ]
    forks = server("torch" if backend == "numpy" else backend)
    with tempfile.TemporaryDirectory() as scratch, Ranks(Path(scratch, "logs")) as ranks:
        for rank in range(world):
            prefix = ["tests.saboteur", sabotage[rank]] if rank in (sabotage or {}) else []
            ranks.fork(forks, [*prefix, *arguments], variables(rank, world, port))
        yield ranks


def finish(backend, run, settings, status=0, **options):
    """Returns all that the ranks printed."""
    with job(backend, run, settings, **options) as ranks:
        assert set(ranks.statuses()) == {status}, ranks.log()
        return ranks.log()


def steps_done(run):
    return len(read_rows(run / "metrics.csv"))


def read(run, name):
    return json.loads((run / name).read_text())

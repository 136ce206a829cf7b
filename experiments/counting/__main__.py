"""Count one rank's step for a config, on a card that need not be there. Other flags are the trainer's.

PyTorch's step runs on its CUDA build, over a mock runtime: that gives every refusal, wait, allocation and NCCL call.
JAX's is compiled for --target, and XLA's schedule gives the transfers that nothing hides, the bytes that move outside
matmuls and attention, and the peak memory. With no --target, JAX's FLOPs and exchanges are read from its trace.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from common.cluster.entry import exit_after
from common.config.flags import ToolParser, parse_request
from common.config.schema import Config
from common.errors import Fault, InputError
from common.files import write_outputs
from common.mesh.cards import RESERVABLE_SHARE, USABLE_SHARE
from common.mesh.layout import Layout
from common.mesh.pipeline import Stage, stages_of
from common.planning.memory import stage_footprint
from common.planning.plan import with_teacher_by_shape
from common.planning.torch_memory import PLANNED_EXPERT_LOAD
from common.process import require
from common.step.backend import BACKENDS
from common.training.console import Console
from common.training.start.find import origin_to_plan
from common.training.start.fitting import fit_to_job
from common.wording import count_of
from experiments.counting.mock_cuda import runtime
from experiments.counting.mock_cuda.environment import mock_environment
from experiments.counting.mock_cuda.nccl import first_mismatch
from experiments.counting.targets import TARGETS, Target, find_compiler
from experiments.counting.workload import MEAN_DOCUMENT, Workload


def main() -> None:
    parser = ToolParser("python -m experiments.counting", __doc__)
    parser.flag("--out", Path, help="write JSON here")
    parser.flag("--backend", BACKENDS, help="jax with --target")
    parser.flag("--target", TARGETS, help="the card; h100 for PyTorch")
    parser.flag("--rank", int, 0, "the rank to count; in JAX only its stage matters", at_least=0)
    parser.flag("--all_ranks", bool, help="PyTorch: run every rank in turn, and check that their NCCL calls match")
    parser.flag("--mean_document", int, MEAN_DOCUMENT, "PyTorch: in tokens, under data.document_mask", at_least=1)
    parser.flag("--prompt", int, help="PyTorch: the tokens of a pair's; by default it fills the row", at_least=1)
    parser.flag("--answer", int, help="PyTorch: those of each answer; by default a 32nd of the row", at_least=1)
    fullest = "PyTorch: the rows that the fullest rank of parallel.ep gets, over the mean; at 2 the last gets none"
    parser.flag("--expert_load", float, PLANNED_EXPERT_LOAD, fullest, at_least=1, at_most=2)
    parser.flag("--hlo", Path, help="JAX, with --target: write the compiled text here", metavar="FILE")
    options, rest = parser.parse_known()
    _check(options)
    target = TARGETS[options.target or "h100"]
    if options.backend == "torch" and not runtime.is_loaded():
        os.execve(sys.executable, sys.orig_argv, mock_environment(target))
    request = with_teacher_by_shape(parse_request(rest))
    origin = origin_to_plan(request, options.backend or "jax", Console(speaks=True).warn)
    config = fit_to_job(origin.config(), None, lambda: 0)
    layout = Layout.of(config)
    if options.rank >= layout.world:
        raise InputError(f"--rank={options.rank} is not a rank of {layout}; give one from 0 to {layout.world - 1}")
    stage = stages_of(config)[layout.index_along("pp", options.rank)]
    if options.backend == "torch":
        counts = _on_mock(config, stage, target, options)
    elif options.target:
        counts = _compiled(config, stage, target, options.hlo)
    else:
        counts = _traced(config, stage)
    if options.out:
        write_outputs({options.out: json.dumps(counts)})


def _check(options: argparse.Namespace) -> None:
    if not options.backend and not options.target:
        raise InputError("give --backend torch, --backend jax, or --target h100")
    if options.hlo and options.backend == "torch":
        raise InputError("--hlo writes the step as XLA compiles it; drop it, or use --backend jax")
    if options.hlo and not options.target:
        raise InputError("--hlo writes the step as compiled for a card; add --target h100")
    if options.all_ranks and options.backend != "torch":
        raise InputError("JAX's ranks all run one program, or their stage's; drop --all_ranks, or use --backend torch")
    for flag, path in (("--out", options.out), ("--hlo", options.hlo)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InputError(f"{flag}={path} cannot be written; name a file in a folder that exists")


def _on_mock(config: Config, stage: Stage, target: Target, options: argparse.Namespace) -> dict[str, Any]:
    layout = Layout.of(config)
    print(f"The second step of rank {options.rank} of {layout}, on a mock {target.chip.name}.", flush=True)
    require("torch", extra="torch")
    from experiments.counting.in_torch import count

    ranks = list(range(layout.world)) if options.all_ranks else [options.rank]
    steps = count(config, ranks, Workload(options.mean_document, options.expert_load, options.prompt, options.answer))
    step = steps[ranks.index(options.rank)]
    planned_gb = stage_footprint(config, layout, "torch", stage).total / 1e9
    print(f"Counted, not timed: no kernel has run.\n{step.describe(planned_gb)}")
    if step.reserved_gb > RESERVABLE_SHARE * target.chip.memory_gb:
        print("That DOES NOT FIT the card; try `twinring plan`.")
    if options.all_ranks:
        if mismatch := first_mismatch([one.nccl_log for one in steps]):
            raise Fault(f"the ranks' NCCL calls do not match, and the job could hang: {mismatch}")
        print(f"The NCCL calls of all {count_of(layout.world, 'rank')} match.")
    counts = [one.counts() for one in steps]
    return step.counts() | {"planned_gb": planned_gb} | ({"ranks": counts} if options.all_ranks else {})


def _traced(config: Config, stage: Stage) -> dict[str, Any]:
    jax = require("jax", extra="jax")
    from experiments.counting.in_jax import count_operations

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", Layout.of(config).stage_size)
    counts = vars(count_operations(config, stage.index))
    print(json.dumps({name: value for name, value in counts.items() if name != "order"}, indent=1))
    return counts


def _compiled(config: Config, stage: Stage, target: Target, hlo: Path | None) -> dict[str, Any]:
    find_compiler()
    require("jax", extra="jax")
    from experiments.counting.for_gpu import compile_for

    layout = Layout.of(config)
    what = "One step" if layout.pp == 1 else f"Stage {stage.index}'s forward and backward passes in one step"
    print(f"{what} of one rank of {layout}, compiled for an {target.chip.name}.", flush=True)
    compiled = compile_for(config, target, stage.index)
    print(f"Counted, not timed. A transfer is exposed if no matmul or attention runs beside it.\n{compiled.describe()}")
    if compiled.peak_bytes > USABLE_SHARE * target.chip.memory_gb * 1e9:
        print("That DOES NOT FIT the card, and XLA may have exposed transfers to save memory; try `twinring plan`.")
    if hlo:
        write_outputs({hlo: compiled.text})
    memory = {name: getattr(compiled, name) for name in ("peak_bytes", "state_bytes", "host_bytes")}
    return vars(compiled.schedule) | memory


if __name__ == "__main__":
    exit_after(main)

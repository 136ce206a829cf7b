"""Count one rank's step for a config: peak memory, FLOPs and bytes exchanged. Other flags are the trainer's.

With --target, compile the JAX step for that card, which need not be there, and read XLA's schedule: the transfers that
nothing hides, the bytes that move outside matmuls and attention, and the peak memory.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from common.backend.interface import BACKENDS
from common.cluster.entry import exit_after
from common.config.build import assemble
from common.config.schema import Config
from common.config.sources import parse_request
from common.config.tool_flags import ToolParser
from common.context.layout import Layout
from common.errors import InputError
from common.imports import require
from common.planning.cards import USABLE_SHARE
from common.training.console import Console
from common.training.start.origin import settings_to_plan
from common.training.start.run import fit_to_job
from experiments.counting.tally import Tally
from experiments.counting.targets import TARGETS, find_compiler


def main() -> None:
    parser = ToolParser("python -m experiments.counting", __doc__)
    parser.flag("--out", Path, help="write JSON here")
    parser.flag("--backend", BACKENDS, help="jax with --target")
    parser.flag("--rank", int, 0)
    parser.flag("--no_memory", bool, help="JAX: skip the compilation that gives the memory")
    parser.flag("--target", TARGETS, help="JAX: compile for this card")
    parser.flag("--hlo", Path, help="with --target: write the compiled text here", metavar="FILE")
    options, rest = parser.parse_known()
    _check(options)
    settings = settings_to_plan(parse_request(rest), options.backend or "jax", Console(speaks=True).warn)
    config = fit_to_job(assemble(settings), None, lambda: 0)
    if options.target:
        counts = _for_target(config, options.target, options.hlo)
    else:
        counts = vars(_in_torch(config, options.rank) if options.backend == "torch" else _in_jax(config, options))
        print(json.dumps({name: value for name, value in counts.items() if name != "order"}, indent=1))
    if options.out:
        options.out.write_text(json.dumps(counts))


def _check(options: argparse.Namespace) -> None:
    if not options.backend and not options.target:
        raise InputError("give --backend torch, --backend jax, or --target h100")
    if options.target and options.backend == "torch":
        raise InputError("--target compiles the JAX step; drop it, or use --backend jax")
    if options.hlo and not options.target:
        raise InputError("--hlo writes the step as compiled for a card; add --target h100")
    for flag, path in (("--out", options.out), ("--hlo", options.hlo)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InputError(f"{flag}={path} cannot be written; name a file in a folder that exists")


def _in_torch(config: Config, rank: int) -> Tally:
    if config.parallel.sharding == "fsdp":
        raise InputError("FSDP2 does not run on meta tensors; count parallel.sharding=fsdp with --backend=jax")
    if config.model.n_experts:
        raise InputError("the router's choices need values, which meta tensors lack; count experts with --target h100")
    if config.optim.kind == "muon" and config.parallel.ranks > 1:
        raise InputError("Muon's plan needs the other ranks' shards; count optim.kind=muon with --backend=jax")
    from experiments.counting.in_torch import count

    return count(config, rank)


def _in_jax(config: Config, options: argparse.Namespace) -> Tally:
    jax = require("jax", extra="jax")
    from experiments.counting.in_jax import count_memory, count_operations

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", Layout.of(config).world)
    tally = count_operations(config)
    if not options.no_memory:
        memory = count_memory(config)
        tally.peak_bytes, tally.state_bytes = memory.peak_bytes, memory.state_bytes
    return tally


def _for_target(config: Config, name: str, hlo: Path | None) -> dict[str, Any]:
    find_compiler()
    require("jax", extra="jax")
    from experiments.counting.for_gpu import compile_for

    layout, target = Layout.of(config), TARGETS[name]
    print(f"One step of one rank of {layout}, compiled for an {target.name}.", flush=True)
    compiled = compile_for(config, target)
    print(f"Counted, not timed. A transfer is exposed if no matmul or attention runs beside it.\n{compiled.describe()}")
    if compiled.peak_bytes > USABLE_SHARE * target.memory_gb * 1e9:
        print("That DOES NOT FIT the card, and XLA may have exposed transfers to save memory; try `twinring plan`.")
    if hlo:
        hlo.write_text(compiled.text)
    memory = {name: getattr(compiled, name) for name in ("peak_bytes", "state_bytes", "host_bytes")}
    return vars(compiled.schedule) | memory


if __name__ == "__main__":
    exit_after(main)

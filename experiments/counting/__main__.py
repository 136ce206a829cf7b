"""Count one rank's step for a config: peak memory, FLOPs and bytes exchanged. Other flags are the trainer's."""

import argparse
import json
from pathlib import Path

from common.cluster.entry import exit_after
from common.config.build import assemble
from common.config.sources import parse_request
from common.context.layout import Layout
from common.errors import InputError
from common.training.backend import BACKENDS
from common.training.run import fit_to_job


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.counting", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, help="write JSON here")
    parser.add_argument("--backend", choices=BACKENDS, required=True)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--no_memory", action="store_true", help="JAX: skip the compilation that gives the memory")
    options, rest = parser.parse_known_args()
    config = fit_to_job(assemble(parse_request(rest).settings), None, lambda: 0)
    if options.backend == "torch":
        if config.parallel.sharding == "fsdp":
            raise InputError("FSDP2 does not run on meta tensors; count parallel.sharding=fsdp with --backend=jax")
        from experiments.counting.in_torch import count

        tally = count(config, options.rank)
    else:
        import jax

        from experiments.counting.in_jax import count_memory, count_operations

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", Layout.of(config).world)
        tally = count_operations(config)
        if not options.no_memory:
            memory = count_memory(config)
            tally.peak_bytes, tally.state_bytes = memory.peak_bytes, memory.state_bytes
    counts = {name: value for name, value in vars(tally).items() if name != "order"}
    print(json.dumps(counts, indent=1))
    if options.out:
        options.out.write_text(json.dumps(vars(tally)))


if __name__ == "__main__":
    exit_after(main)

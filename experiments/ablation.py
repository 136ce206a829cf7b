"""Switches off one optimisation at a time, and shows what each is worth in speed, memory and start-up time."""

import statistics
import sys
from typing import Any

from common.config.keys import Settings, settings_of
from common.config.schema import Config
from common.config.sources import read_config
from common.config.tool_flags import value_of
from common.display import new_figure, table
from common.errors import Fault, exit_status
from experiments.harness import BackendName, flags, run_job
from experiments.study import Study, checked, parse_study, study_parser

NAME = "ablation"
SMALL = {"data.seq_len": 4096, "train.micro_batch_size": 1, "train.global_batch_tokens": 4096, "parallel.cp": 2}
Row = dict[str, Any]


def switches(config: Config, backend: str, on_cpu: bool) -> dict[str, Settings]:
    """Those that change something for this config, backend and device."""
    parallel, in_torch = config.parallel, backend == "torch"
    several_ranks = parallel.cp * (parallel.dp or 1) > 1
    compiled = not on_cpu if config.speed.compile is None else config.speed.compile
    whole = config.data.seq_len * config.train.micro_batch_size
    candidates: list[tuple[bool, str, Settings]] = [
        (in_torch or not on_cpu, "the fast attention kernel", {"speed.attention": "tiled"}),
        (parallel.cp > 1, "head-tail balance", {"parallel.load_balance": "none"}),
        (parallel.cp > 1, "the ring, for an all-gather", {"parallel.cp_mode": "allgather"}),
        (True, "the loss in chunks", {"speed.loss_chunk_tokens": whole}),
        (several_ranks, "sharded optimizer state", {"parallel.sharding": "none"}),
        (in_torch and several_ranks, "reducing during the backward pass", {"parallel.overlap_reduce": False}),
        (True, "keeping activations", {"speed.recompute": "full"}),
        (in_torch and compiled, "compiled blocks", {"speed.compile": False}),
        (not in_torch or compiled, "the compile cache", {"speed.compile_cache": "off"}),
        (not on_cpu, "bf16", {"precision.compute": "fp32"}),
    ]
    return {
        name: change for applies, name, change in candidates if applies and change.items() - settings_of(config).items()
    }


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.add_argument("--backends", type=value_of("--backends", BackendName, True), default="torch,jax")
    parser.add_argument("--steps", type=value_of("--steps", int, at_least=1), default=5, help="timed for each (5)")
    options, settings = parse_study(parser, read_config("benchmark") | SMALL)
    config, rows = checked(settings), list[Row]()
    study = Study(NAME, options.out, settings)

    def measure(backend: str, name: str, change: Settings, steps: int = options.steps) -> Row:
        job = {"system": backend, "warmup": 1, "steps": steps, "config": study.config_file} | change
        outcome, row = run_job("experiments.measure", flags(job)), {"backend": backend, "without": name}
        print(f"{backend} without {name}: {outcome.problem or f'{outcome.seconds:.0f} s'}", flush=True)
        if outcome.problem:
            return row | {"problem": outcome.problem.splitlines()[-1][:100]}
        found = {name: outcome.result[name] for name in ("peak_mb", "first_step_s", "device")}
        return row | found | {"tokens_per_s": statistics.median(outcome.result["tokens_per_s"])}

    for backend in dict.fromkeys(options.backends):
        if "problem" in (first := measure(backend, "nothing, to fill the caches", {}, steps=1)):
            raise Fault(f"{backend} does not run this config: {first['problem']}")
        changes: dict[str, Settings] = {"nothing": {}}
        changes |= switches(config, backend, first["device"].startswith("CPU"))
        found = [measure(backend, name, change) for name, change in changes.items()]
        for row in found:
            if "problem" not in row and "problem" not in found[0]:
                row["speed"] = row["tokens_per_s"] / found[0]["tokens_per_s"]
        rows += found
    header = ("backend", "without", "tokens/s", "speed", "peak MiB", "first step, s")
    study.publish(table(header, map(_cells, rows)), rows, plot(rows))


def _cells(row: Row) -> list[str]:
    forms = {"tokens_per_s": ",.0f", "speed": ".2f", "peak_mb": ",.0f", "first_step_s": ".0f"}
    figures = [format(row[name], form) if name in row else "" for name, form in forms.items()]
    return [row["backend"], row["without"], row.get("problem", figures[0]), *figures[1:]]


def plot(rows: list[Row]) -> Any:
    ran = [row for row in reversed(rows) if "speed" in row]
    figure, axes = new_figure()
    axes.barh([f"{row['backend']} without {row['without']}" for row in ran], [row["speed"] for row in ran])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed, as a share of the whole")
    axes.tick_params(labelsize=7)
    return figure


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Switches off one optimisation at a time, and shows what each is worth in speed, memory and start-up time."""

import sys

from common.config.keys import Settings, settings_of
from common.config.schema import Config
from common.config.sources import read_config
from common.errors import exit_status
from common.mesh.layout import Layout
from common.step.backend import BACKENDS
from common.step.choices import unrolls
from experiments.helpers.harness import result_of
from experiments.helpers.results import bar_chart, publish, table_of
from experiments.helpers.study import Study, checked, parse_study, study_parser
from experiments.helpers.timing import SPEED_COLUMNS, Timing, add_timing_flags, those_that_ran, time_in_rounds

NAME = "ablation"
SMALL = {"data.seq_len": 4096, "train.micro_batch_size": 1, "train.global_batch_tokens": 4096, "parallel.cp": 2}
_COLUMNS = {
    "backend": "{backend}",
    "without": "{without}",
    **SPEED_COLUMNS,
    "speed": "{speed:.2f}",
    "peak MiB": "{peak_mb:,.0f}",
    "first step, s": "{last_first_step_s:.0f}",
}


def switches(config: Config, backend: str, on_cpu: bool) -> dict[str, Settings]:
    """Those that change something for this config, backend and device."""
    parallel, in_torch = config.parallel, backend == "torch"
    several_ranks = parallel.cp * (parallel.dp or 1) > 1
    compiled = not on_cpu if config.speed.compile is None else config.speed.compile
    unrolled = unrolls(config, "cpu" if on_cpu else "cuda")
    whole = config.data.seq_len * config.train.micro_batch_size
    has_pieces = max(parallel.tp, parallel.ep, Layout.of(config).all_to_all_size) > 1
    candidates: list[tuple[bool, str, Settings]] = [
        (in_torch or not on_cpu, "the fast attention kernel", {"speed.attention": "tiled"}),
        (parallel.cp > 1, "head-tail balance", {"parallel.load_balance": "none"}),
        (parallel.cp > 1, "the ring, for an all-gather", {"parallel.cp_mode": "allgather"}),
        (has_pieces, "exchanges in pieces", {"parallel.pieces": 1}),
        (True, "the loss in chunks", {"speed.loss_chunk_tokens": whole}),
        (several_ranks, "sharded optimizer state", {"parallel.sharding": "none"}),
        (in_torch and several_ranks, "reducing during the backward pass", {"parallel.overlap_reduce": False}),
        (True, "keeping activations", {"speed.recompute": "full"}),
        (in_torch and compiled, "compiled blocks", {"speed.compile": False}),
        (not in_torch or compiled, "the compile cache", {"speed.compile_cache": "off"}),
        (not in_torch and unrolled, "unrolled blocks", {"speed.unroll": False}),
        (Layout.of(config).by_documents, "balance by documents", {"parallel.load_balance": "headtail"}),
        (True, "FP8", {"precision.fp8_layers": ()}),
        (not on_cpu, "bf16", {"precision.compute": "fp32"}),
    ]
    return {
        name: change for applies, name, change in candidates if applies and change.items() - settings_of(config).items()
    }


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.flag("--backends", BACKENDS, "torch,jax", is_list=True)
    add_timing_flags(parser)
    options, settings = parse_study(parser, read_config("benchmark") | SMALL)
    config, study, timings = checked(settings), Study(NAME, options.out, settings), []
    for backend in dict.fromkeys(options.backends):
        job: Settings = {"system": backend, "config": study.config_file}
        device = result_of("experiments.measure", job | {"warmup": 0, "steps": 1})["device"]  # it also fills the caches
        for name, change in {"nothing": {}, **switches(config, backend, device.startswith("CPU"))}.items():
            timings.append(Timing({"backend": backend, "without": name}, job | change))
    rows = time_in_rounds(timings, options)
    whole = {row["backend"]: row["tokens_per_s"] for row in those_that_ran(rows) if row["without"] == "nothing"}
    compared = [row for row in those_that_ran(rows) if row["backend"] in whole]
    for row in compared:
        row["speed"] = row["tokens_per_s"] / whole[row["backend"]]
    figure = bar_chart(compared, "without", "backend", "speed", "speed, as a share of the whole")
    publish(study.folder / NAME, table_of(rows, _COLUMNS), rows, figure)


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Both backends beside a plain transformers loop and PyTorch's own context parallelism, on the same random tokens.

The systems take turns, each in a process of its own and under a memory cap. Warm-up steps are left out.
"""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from itertools import product
from typing import Any

from common.config.keys import Settings
from common.config.schema import Config
from common.config.sources import read_config
from common.config.tool_flags import ToolParser, value_of
from common.display import new_figure, table
from common.errors import Fault, InputError, exit_status
from common.model.precision import Precision
from common.report.charts import colour_of
from experiments.harness import BACKENDS, Outcome, flags, run_job
from experiments.measure import PEERS
from experiments.study import Study, checked, parse_study, study_parser

NAME = "benchmark"
SHAPES = "8x512,1x4096,1x8192,1x8192+documents,1x8192+cp2"
Row = dict[str, Any]


def main() -> None:
    options, settings = parse_study(_parser(), read_config("benchmark"))
    own_config = any(word.startswith("--config") for word in sys.argv)
    names = options.shapes or ([] if own_config else SHAPES.split(","))
    shapes = {name: shape_settings(name) for name in names} or {"as configured": {}}
    configs = {name: checked(settings | shape) for name, shape in shapes.items()}
    if unknown := set(options.systems) - {*BACKENDS, *PEERS}:
        raise InputError(f"--systems has {', '.join(unknown)}; choose from {', '.join((*BACKENDS, *PEERS))}")
    study, outcomes = Study(NAME, options.out, settings), defaultdict[tuple[str, str], list[Outcome]](list)
    for _, name, system in product(range(options.rounds), shapes, options.systems):
        if serves(system, configs[name]) and not any(outcome.problem for outcome in outcomes[name, system]):
            outcome = _measure(system, {"config": study.config_file} | shapes[name], options)
            outcomes[name, system].append(outcome)
            print(f"{name}, {system}: {outcome.problem or f'{outcome.seconds:.0f} s'}", flush=True)
    ran = [outcome.result for found in outcomes.values() for outcome in found if not outcome.problem]
    if not ran:
        raise Fault("no system ran; the reasons are above")
    rates = matmul_rates(ran[0]["device"], next(iter(configs.values())))
    rows = [summarize(name, system, found, max(rates.values())) for (name, system), found in outcomes.items()]
    add_ratios(rows)
    header = ("shape", "system", "tokens/s", "range", "over best peer", "of matmul rate", "peak MiB", "first step, s")
    measured = ", ".join(f"{library} {rate / 1e9:,.0f}" for library, rate in rates.items())
    text = f"{table(header, map(_cells, rows))}\n\n{ran[0]['device']}. One large matmul, in GFLOP/s: {measured}."
    study.publish(text, rows, plot(rows))


def _parser() -> ToolParser:
    parser = study_parser(NAME, __doc__)
    add, systems = parser.add_argument, ",".join((*BACKENDS, *PEERS))
    add("--shapes", type=lambda text: text.split(","), help=f"{SHAPES}; with --config, the config's own")
    add("--systems", type=lambda text: text.split(","), default=systems, help=systems)
    add("--rounds", type=value_of("--rounds", int, at_least=1), default=2, help="turns that each system takes (2)")
    add("--steps", type=value_of("--steps", int, at_least=1), default=3, help="timed in a turn, after 2 others (3)")
    add("--cap_gb", type=value_of("--cap_gb", float, above=0), help="of host memory; by default 80%% of what is free")
    add("--timeout_s", type=value_of("--timeout_s", float, above=0), default=900, help="for each turn (900)")
    return parser


def shape_settings(name: str) -> Settings:
    """`+documents` packs documents of mean length 1000 under the mask."""
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(\+documents)?(?:\+cp([1-9]\d*))?", name)):
        raise InputError(f"--shapes has {name!r}; write ROWSxLENGTH[+documents][+cpN], as in {SHAPES}")
    rows, length = int(match[1]), int(match[2])
    return {
        "train.micro_batch_size": rows,
        "data.seq_len": length,
        "train.global_batch_tokens": rows * length,
        "data.document_mask": bool(match[3]),
        "parallel.dp": 1,
        "parallel.cp": int(match[4] or 1),
    }


def serves(system: str, config: Config) -> bool:
    if system == "torch_cp":
        return config.parallel.cp > 1 and not config.data.document_mask
    return system in BACKENDS or config.parallel.cp == 1


def _measure(system: str, settings: Settings, options: argparse.Namespace) -> Outcome:
    job = {"system": system, "steps": options.steps} | settings
    return run_job("experiments.measure", flags(job), options.timeout_s, options.cap_gb)


def matmul_rates(device_name: str, config: Config) -> dict[str, float]:
    device = "cpu" if device_name.startswith("CPU") else "cuda"
    dtype = "bfloat16" if Precision.of(config.precision, device).bf16_groups else "float32"
    outcome = run_job("experiments.matmul_rate", flags({"device": device, "dtype": dtype}))
    if outcome.problem:
        raise Fault(f"measuring the matmul rate failed: {outcome.problem}")
    return outcome.result


def summarize(shape: str, system: str, outcomes: list[Outcome], matmul_rate: float) -> Row:
    row = {"shape": shape, "system": system}
    if problem := outcomes[-1].problem:
        return row | {"problem": problem.splitlines()[-1][:100]}
    results = [outcome.result for outcome in outcomes]
    rates, first = [rate for result in results for rate in result["tokens_per_s"]], results[0]
    devices = 1 if first["device"].startswith("CPU") else first["ranks"]  # ranks on a CPU share its cores
    return row | {
        "tokens_per_s": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "of_matmul_rate": statistics.median(rates) * first["flops_per_token"] / devices / matmul_rate,
        "peak_mb": max(result["peak_mb"] for result in results),
        "first_step_s": first["first_step_s"],
        "first_loss": first["losses"][0],
        "kernel": first["kernel"],
    }


def add_ratios(rows: list[Row]) -> None:
    ran = [row for row in rows if "problem" not in row]
    for row in ran:
        peers = [other["tokens_per_s"] for other in ran if other["shape"] == row["shape"] and other["system"] in PEERS]
        if peers:
            row["over_best_peer"] = row["tokens_per_s"] / max(peers)


def _cells(row: Row) -> list[str]:
    if "problem" in row:
        return [row["shape"], row["system"], row["problem"], *[""] * 5]
    return [
        row["shape"],
        row["system"],
        f"{row['tokens_per_s']:,.0f}",
        f"{row['slowest']:,.0f} to {row['fastest']:,.0f}",
        f"{row['over_best_peer']:.2f}" if "over_best_peer" in row else "",
        f"{row['of_matmul_rate']:.0%}",
        f"{row['peak_mb']:,.0f}",
        f"{row['first_step_s']:.0f}",
    ]


def plot(rows: list[Row]) -> Any:
    ran = [row for row in rows if "problem" not in row]
    shapes, systems = (list(dict.fromkeys(row[name] for row in ran)) for name in ("shape", "system"))
    (figure, axes), width = new_figure(), 0.8 / len(systems)
    for index, system in enumerate(systems):
        mine = [row for row in ran if row["system"] == system]
        places = [shapes.index(row["shape"]) - 0.4 + (index + 0.5) * width for row in mine]
        axes.bar(places, [row["tokens_per_s"] for row in mine], width, color=colour_of(index), label=system)
    axes.set_xticks(range(len(shapes)), [shape.replace("+", "\n") for shape in shapes])
    axes.set(ylabel="tokens/s")
    axes.legend(fontsize=8)
    return figure


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Time and memory of a step against the length, the ranks that share a sequence, their exchange and its balance.

A step is one micro-batch of random tokens. A layout that is refused or runs out of memory is a row of the table too.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

from common.config.build import assemble
from common.config.keys import KEYS, Settings
from common.errors import InputError, exit_status
from common.step.backend import BACKENDS
from common.tools.display import new_figure
from common.tools.report.drawing import colour_of
from experiments.helpers.harness import Row
from experiments.helpers.results import distinct, publish, table_of
from experiments.helpers.study import Study, checked, parse_study, study_parser
from experiments.helpers.timing import Timing, those_that_ran

NAME = "scaling"
SMALL = {"data.seq_len": 4096, "train.micro_batch_size": 1}
_BALANCES = {"headtail": ", head-tail", "documents": ", by documents", "none": ", unbalanced", "auto": ""}
_COLUMNS = {
    "backend": "{backend}",
    "length": "{length:,}",
    "layout": "{layout}",
    "s a step": "{step_s:.3f}",
    "tokens/s": "{tokens_per_s:,.0f}",
    "MiB a rank": "{mem_mb:,.0f}",
    "first loss": "{first_loss:.5f}",
}


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.flag("--backends", BACKENDS, "torch,jax", is_list=True)
    parser.flag("--modes", KEYS["parallel.cp_mode"].kind, "ring,allgather,ulysses", "of parallel.cp_mode", is_list=True)
    balances = KEYS["parallel.load_balance"].kind
    parser.flag("--balances", balances, "headtail,none", "of parallel.load_balance", is_list=True)
    parser.flag("--lengths", int, help="a quarter, half and all of data.seq_len", is_list=True, at_least=1)
    parser.flag("--cp", int, help="1 and parallel.cp", is_list=True, at_least=1)
    parser.flag("--steps", int, 3, "timed, after one to warm up", at_least=1)
    parser.flag("--timeout_s", float, 1800, "for each layout", above=0)
    options, settings = parse_study(parser, SMALL)
    shapes = list(grid(options, settings))
    if all(refusals := [_refusal(settings | shape) for shape in shapes]):
        raise InputError(refusals[0])
    study, rows = Study(NAME, options.out, settings), []
    for backend, (shape, refusal) in product(dict.fromkeys(options.backends), zip(shapes, refusals, strict=True)):
        labels = {"backend": backend, "length": shape["data.seq_len"], "layout": layout_name(shape)}
        timing = Timing(labels, {"system": backend, "config": study.config_file} | shape, refusal)
        timing.run({"warmup": 1, "steps": options.steps}, options.timeout_s)
        row = timing.row()
        if not timing.problem:
            row |= {"step_s": shape["train.global_batch_tokens"] / row["tokens_per_s"], "mem_mb": _memory_of_rank(row)}
        rows.append(row)
    publish(study.folder / NAME, table_of(rows, _COLUMNS), rows, plot(those_that_ran(rows)))


def grid(options: argparse.Namespace, settings: Settings) -> Iterator[Settings]:
    """One rank has no exchange, and Ulysses has nothing to balance, so neither is measured twice."""
    config = assemble(settings)
    lengths = options.lengths or [max(1, config.data.seq_len // part) for part in (4, 2, 1)]
    layouts = dict.fromkeys(
        (cp, mode if cp > 1 else "ring", balance if cp > 1 and mode != "ulysses" else "none")
        for cp, mode, balance in product(options.cp or (1, config.parallel.cp), options.modes, options.balances)
    )
    dp = config.parallel.dp or 1
    for length, (cp, mode, balance) in product(sorted(set(lengths)), layouts):
        yield {
            "data.seq_len": length,
            "train.global_batch_tokens": length * config.train.micro_batch_size * dp,
            "parallel.dp": dp,
            "parallel.cp": cp,
            "parallel.cp_mode": mode,
            "parallel.load_balance": balance,
        }


def layout_name(shape: Settings) -> str:
    cp, mode = shape["parallel.cp"], shape["parallel.cp_mode"]
    balance = "" if mode == "ulysses" else _BALANCES[shape["parallel.load_balance"]]
    return "cp 1" if cp == 1 else f"cp {cp} {mode}{balance}"


def _memory_of_rank(row: Row) -> float:
    """On a CPU a process's size includes its libraries, and JAX's holds every rank."""
    if not row["device"].startswith("CPU"):
        return row["peak_mb"]
    return (row["peak_mb"] - row["idle_mb"]) / (row["ranks"] if row["backend"] == "jax" else 1)


def plot(ran: list[Row]) -> Any:
    backends, layouts, lengths = (distinct(ran, name) for name in ("backend", "layout", "length"))
    figure, panels = new_figure(2, len(backends))
    quantities = (("step_s", "seconds a step"), ("mem_mb", "peak MiB a rank"))
    for axes, (backend, (name, title)) in zip(panels.flat, product(backends, quantities), strict=True):
        for index, layout in enumerate(layouts):
            points = [(row["length"], row[name]) for row in ran if (row["backend"], row["layout"]) == (backend, layout)]
            if points:
                style = ".--" if "unbalanced" in layout else ".-"
                axes.plot(*zip(*points, strict=True), style, color=colour_of(index), label=layout)
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set(title=f"{backend}: {title}", xlabel="length in tokens", ylim=(0, None))
        axes.grid(alpha=0.25)
    panels.flat[0].legend(fontsize=8)
    return figure


def _refusal(settings: Settings) -> str | None:
    try:
        checked(settings)
    except InputError as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(exit_status(main))

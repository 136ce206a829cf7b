"""What narrow types cost in loss: bf16 in each group of Linears, in all, and in the reduction of gradients; and FP8.

Every variant runs with each seed. It is compared with the fp32 run of the same seed, which has the same initial weights
and the same data, and that difference is set against the spread between seeds.
"""

import math
import sys
from itertools import product
from typing import Any, get_args

import numpy as np

from common.config.keys import Settings
from common.config.schema import Group
from common.errors import InputError, exit_status
from common.step.backend import BACKENDS
from common.tools.display import new_figure
from common.tools.report.charts import thin
from common.tools.report.drawing import colour_of
from common.tools.report.records import Record
from common.wording import count_of
from experiments.helpers.results import publish, table_of
from experiments.helpers.study import Study, checked_with_data, parse_study, require_validation, study_parser

NAME = "precision"
SMALL = {
    "model.d_model": 64,
    "model.n_layers": 2,
    "model.head_dim": 16,
    "model.ffn_hidden": 160,
    "data.seq_len": 128,
    "train.steps": 120,
    "train.global_batch_tokens": 1024,
    "parallel.dp": 2,
    "parallel.cp": 1,
    "eval.every": 0,
    "eval.batches": 32,
}
_POINTS = 30
GROUPS = get_args(Group)


def _variant(groups: tuple[str, ...] = (), reduce: str = "fp32", fp8: tuple[str, ...] = ()) -> Settings:
    values = {"compute": "bf16" if groups else "fp32", "bf16_layers": groups, "reduce": reduce, "fp8_layers": fp8}
    return {f"precision.{name}": value for name, value in values.items()}


BASELINE = "fp32"
VARIANTS = {
    BASELINE: _variant(),
    **{group: _variant((group,)) for group in GROUPS},
    "all": _variant(GROUPS),
    "reduce": _variant(reduce="bf16"),
    "all+reduce": _variant(GROUPS, reduce="bf16"),
    "fp8": _variant(GROUPS, fp8=("qkv", "wo", "mlp")),
    "fp8+head": _variant(GROUPS, fp8=GROUPS),
}
_LABELS = {BASELINE: "nothing", "all": "all Linears", "reduce": "the reduction", "all+reduce": "both"}
_LABELS |= {"fp8": "all Linears; blocks in FP8", "fp8+head": "all Linears; all in FP8"}
_COLUMNS = {
    "in bf16": "{label}",
    "validation loss": "{loss:.4f} ± {deviation:.4f}",
    "less fp32's": "{difference:+.5f} ± {error:.5f}",
    "error of the first gradient norm": "{norm_error:.1e}",
    "tokens/s": "{tokens_per_s:,.0f}",
}
Runs = dict[str, list[Record]]  # by variant, then by seed


def main() -> None:
    parser = study_parser(NAME, __doc__)
    others = tuple(VARIANTS)[1:]
    parser.flag("--backend", BACKENDS, "torch")
    parser.flag("--seeds", int, 3, "from run.seed on", at_least=2, at_most=100)
    parser.flag("--variants", others, others, is_list=True)
    options, settings = parse_study(parser, SMALL)
    settings = settings | {"checkpoint.every": 0}
    config, names = checked_with_data(settings), list(dict.fromkeys((BASELINE, *options.variants)))
    require_validation(config)
    if config.train.stop_at is not None or config.train.max_minutes:
        raise InputError("every run must reach its last validation; give --train.stop_at=none --train.max_minutes=none")
    if config.parallel.ranks == 1 and any("reduce" in name for name in names):
        raise InputError("one rank reduces nothing; give --parallel.dp=2, or --variants without reduce")
    study, seeds = Study(NAME, options.out, settings), range(config.run.seed, config.run.seed + options.seeds)
    runs, rows = Runs(), []
    for name, seed in product(names, seeds):
        run = study.train(options.backend, f"{name}_seed{seed}", VARIANTS[name] | {"run.seed": seed})
        runs.setdefault(name, []).append(run)
        rows.append({"variant": name, "seed": seed, **against(run, runs[BASELINE][seeds.index(seed)])})
    publish(study.folder / NAME, summary(rows), rows, plot(runs, rows))


def against(run: Record, baseline: Record) -> dict[str, float]:
    """The first step is the only one at which both have the same weights, so its error is rounding alone."""
    return {
        "val_loss": run.last_val_loss,
        "difference": run.last_val_loss - baseline.last_val_loss,
        "first_grad_norm_error": abs(run.metrics["grad_norm"][0] / baseline.metrics["grad_norm"][0] - 1),
        "tokens_per_s": run.metrics.median("tokens_per_s"),
    }


def summary(rows: list[dict[str, Any]]) -> str:
    lines = []
    for name in dict.fromkeys(row["variant"] for row in rows):
        losses, differences = _column(rows, name, "val_loss"), _column(rows, name, "difference")
        line = {"label": _LABELS.get(name, name), "loss": losses.mean(), "deviation": losses.std(ddof=1)}
        line["tokens_per_s"] = np.median(_column(rows, name, "tokens_per_s"))
        if name != BASELINE:
            line |= {"difference": differences.mean(), "error": differences.std(ddof=1) / math.sqrt(len(differences))}
            line["norm_error"] = _column(rows, name, "first_grad_norm_error").mean()
        lines.append(line)
    return (
        f"{table_of(lines, _COLUMNS)}\n\nMeans over {count_of(len(losses), 'seed')}. "
        "The loss has its standard deviation, and the difference, paired by seed, its standard error."
    )


def plot(runs: Runs, rows: list[dict[str, Any]]) -> Any:
    figure, (ends, drift) = new_figure(2)
    names = [name for name in runs if name != BASELINE]
    for index, name in enumerate(names):
        differences = _column(rows, name, "difference")
        ends.plot(differences, [index] * len(differences), "o", color=colour_of(index), alpha=0.7)
        pairs = zip(runs[name], runs[BASELINE], strict=True)
        gaps = [np.abs(run.metrics["loss"] - base.metrics["loss"]) for run, base in pairs]
        steps, gap, *_ = thin(runs[name][0].metrics["step"], np.mean(gaps, axis=0), math.ceil(len(gaps[0]) / _POINTS))
        drift.semilogy(steps, gap, color=colour_of(index))
    ends.axvline(0, color="grey", linewidth=1)
    ends.set_yticks(range(len(names)), [_LABELS.get(name, name) for name in names])
    ends.locator_params(axis="x", nbins=5)
    spread = _column(rows, BASELINE, "val_loss").std(ddof=1)
    ends.set(title="Validation loss less fp32's, by seed", xlabel=f"seeds themselves differ by ± {spread:.3f}")
    ends.set_ylim(len(names) - 0.5, -0.5)
    drift.set(title="Distance from fp32's training loss", xlabel="step")
    drift.grid(alpha=0.25)
    return figure


def _column(rows: list[dict[str, Any]], variant: str, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows if row["variant"] == variant])


if __name__ == "__main__":
    sys.exit(exit_status(main))

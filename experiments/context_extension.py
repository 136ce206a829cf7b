"""Train at a short length, then branch to a longer one with and without YaRN and a re-warm-up.

The branches leave at train.stop_at, and the short run goes on beside them, so all end with the same number of tokens.
Each is then scored by position at the long length.
"""

import argparse
import sys
from typing import Any, NamedTuple

import numpy as np

from common.config.keys import Settings
from common.config.schema import Config
from common.errors import InputError, exit_status
from common.step.backend import BACKENDS
from common.tools.display import new_figure, table
from common.tools.report.charts import draw_positions
from common.tools.report.drawing import colour_of
from common.tools.report.records import Record
from common.wording import count_of
from experiments.helpers.results import publish
from experiments.helpers.study import Study, checked_with_data, parse_study, require_validation, study_parser

NAME = "context_extension"
SMALL = {
    "model.d_model": 96,
    "model.n_layers": 2,
    "model.n_heads": 3,
    "model.n_kv_heads": 3,
    "model.ffn_hidden": 256,
    "data.seq_len": 64,
    "train.steps": 600,
    "train.micro_batch_size": 32,
    "schedule.max_lr": 6e-3,
    "schedule.warmup_steps": 30,
    "parallel.cp": 1,
    "eval.every": 0,
    "eval.batches": 64,
}
_BINS_IN_SHORT = 4


class Arm(NamedTuple):
    label: str
    record: Record  # whose last validation was at the long length
    is_branch: bool


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.flag("--backend", BACKENDS, "torch")
    parser.flag("--factor", int, 4, "long / short", at_least=2, at_most=1024)
    parser.flag("--long_cp", int, help="parallel.cp at the long length (unchanged)", at_least=1)
    parser.flag("--rewarmup_steps", int, help="a tenth of the branch", at_least=1)
    options, settings = parse_study(parser, SMALL)
    config = checked_with_data(settings)
    fork = _fork_step(config)
    longer, yarn, rewarmup = changes(config, options, fork)
    branches = {
        "plain": ("extended", {}),
        "rewarmup": ("extended, re-warm-up", rewarmup),
        "yarn": ("extended, YaRN", yarn),
        "yarn_rewarmup": ("extended, YaRN, re-warm-up", yarn | rewarmup),
    }
    checked_with_data(settings | longer | yarn | rewarmup)
    keeping = {"checkpoint.every": config.checkpoint.every or config.train.steps, "train.stop_at": None}
    study, backend = Study(NAME, options.out, settings | keeping), options.backend
    short = study.folder / "short"
    study.train(backend, short.name, {"train.stop_at": fork})
    start = {"checkpoint.resume_from": short}
    arms = [
        Arm(label, study.train(backend, name, start | longer | extra, from_base=False), is_branch=True)
        for name, (label, extra) in branches.items()
    ]
    study.train(backend, short.name, {})
    unextended = {"short_scored": ("short only", {}), "short_yarn": ("short only, YaRN to score", yarn)}
    arms[:0] = [
        Arm(label, study.evaluate(backend, name, short, longer | extra), is_branch=False)
        for name, (label, extra) in unextended.items()
    ]
    rows = [{"arm": arm.label, **span} for arm in arms for span in arm.record.last_spans()]
    text = summary(arms, config.data.seq_len, options.factor, fork)
    publish(study.folder / NAME, text, rows, plot(arms, config.data.seq_len))


def _fork_step(config: Config) -> int:
    require_validation(config)
    steps, stop_at = config.train.steps, config.train.stop_at
    fork = 3 * steps // 4 if stop_at is None else stop_at
    if not 0 < fork < steps:
        raise InputError(f"the branches would leave at step {fork} of train.steps={steps}; put train.stop_at inside it")
    if config.rope.scaling != "none" or config.schedule.rewarmup_steps or config.train.max_minutes:
        raise InputError("give the short stage's config, with no rope.scaling, rewarmup_steps or max_minutes")
    return fork


def changes(config: Config, options: argparse.Namespace, fork: int) -> tuple[Settings, Settings, Settings]:
    """For the long length, for YaRN, and for the re-warm-up, whose peak is the config's schedule.rewarmup_peak."""
    left = config.train.steps - fork
    if (rewarmup_steps := options.rewarmup_steps or max(1, left // 10)) > left:
        raise InputError(
            f"--rewarmup_steps={rewarmup_steps} is more than the {count_of(left, 'step')} of a branch; lower it"
        )
    longer = {
        "data.seq_len": options.factor * config.data.seq_len,
        "train.micro_batch_size": max(1, config.train.micro_batch_size // options.factor),
        "parallel.dp": config.parallel.dp,
        "parallel.cp": options.long_cp or config.parallel.cp,
        "eval.position_bins": options.factor * _BINS_IN_SHORT,
    }
    yarn = {"rope.scaling": "yarn", "rope.factor": options.factor, "rope.original_context": config.data.seq_len}
    return longer, yarn, {"schedule.rewarmup_steps": rewarmup_steps}


def summary(arms: list[Arm], short: int, factor: int, fork: int) -> str:
    lines = []
    for arm in arms:
        spans, first = arm.record.last_spans(), arm.record.validation["val_loss"][0]
        inside, beyond = (_mean([span for span in spans if (span["last"] < short) == side]) for side in (True, False))
        at_fork = f"{first:.3f}" if arm.is_branch else ""
        lines.append((arm.label, at_fork, f"{inside:.3f}", f"{beyond:.3f}", f"{arm.record.last_val_loss:.3f}"))
    header = ("run", f"at step {fork}", f"positions 0-{short - 1}", f"{short}-{factor * short - 1}", "all")
    note = "Validation loss at the long length: before a branch's first update, then at the end."
    return f"{table(header, lines)}\n\n{note}"


def plot(arms: list[Arm], short: int) -> Any:
    """All arms score the same text, whose bumps hide the gaps between the branches, so those have a panel."""
    figure, (whole, gaps) = new_figure(2)
    plain = next(arm for arm in arms if arm.is_branch).record.last_spans()
    for index, arm in enumerate(arms):
        spans, colour = arm.record.last_spans(), colour_of(index)
        draw_positions(whole, spans, color=colour, linestyle="-" if arm.is_branch else "--", label=arm.label)
        if arm.is_branch:
            less = [span | {"loss": span["loss"] - base["loss"]} for span, base in zip(spans, plain, strict=True)]
            draw_positions(gaps, less, color=colour)
    whole.set_title(f"Trained at {short:,}, scored at {int(plain[-1]['last']) + 1:,}")
    gaps.set(title="Each extension against the plain one", ylabel="difference in loss")
    for axes in (whole, gaps):
        axes.axvline(short, color="grey", linewidth=1, linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*whole.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def _mean(spans: list[dict[str, float]]) -> float:
    return float(np.average([s["loss"] for s in spans], weights=[s["last"] - s["first"] + 1 for s in spans]))


if __name__ == "__main__":
    sys.exit(exit_status(main))

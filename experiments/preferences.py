"""DPO and IPO on both backends beside TRL's `DPOTrainer`: the gap between the losses, and the pairs a second.

All start from the same files and see the same pairs in each step. They run one after another, each on one device.
"""

import argparse
import re
import statistics
import sys
from importlib.util import find_spec

import numpy as np

from common.config.keys import KEYS, Settings
from common.config.sources import read_config
from common.errors import Fault, InputError, exit_status
from common.step.backend import BACKENDS
from common.tools.report.records import Record
from common.wording import count_of
from experiments.helpers.clock import LEARNING_RATE
from experiments.helpers.harness import Row, run_job, run_logged
from experiments.helpers.random_pairs import write_model, write_pairs
from experiments.helpers.results import bar_chart, publish, table_of
from experiments.helpers.study import Study, checked, parse_study, study_parser

NAME = "preferences"
KINDS = ("dpo", "ipo")
TRL, LEAN_TRL = "trl", "trl, lean head"
_SMALL = read_config("benchmark") | {"train.micro_batch_size": 1, "schedule.max_lr": LEARNING_RATE}
_PEERS = {TRL: "trl", LEAN_TRL: "lean"}  # as in the columns
_NAMES = {"loss": "{kind}", "system": "{system}"}
_AGREEMENT = _NAMES | {
    "last loss": "{last_loss:.6f}",
    "largest gap": "{loss_gap:.1e}",
    "last margin": "{last_margin:.6f}",
    "its largest gap": "{margin_gap:.1e}",
}
_SPEED = _NAMES | {
    "first step, s": "{first_step_s:.2f}",
    "later step, s": "{step_s:.2f}",
    "reference, s": "{reference_s:.2f}",
    "pairs/s": "{pairs_per_s:.3f}",
    "over trl": "{over_trl:.2f} ({steps_over_trl:.2f})",
    "over lean": "{over_lean:.2f} ({steps_over_lean:.2f})",
    "peak MiB": "{peak_mb:,.0f}",
}


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.flag("--prompt", int, 4096, "tokens", at_least=8)
    parser.flag("--answer", int, 128, "tokens", at_least=2)
    parser.flag("--pairs", int, 1, "in a step", at_least=1)
    parser.flag("--steps", int, 4, at_least=2)
    parser.flag("--kinds", KINDS, KINDS, is_list=True)
    parser.flag("--backends", BACKENDS, BACKENDS, is_list=True)
    options, settings = parse_study(parser, _SMALL)
    if settings.get("checkpoint.init_from"):
        raise InputError("this experiment makes its own model and tokenizer; give model keys in place of init_from")
    if find_spec("trl") is None:
        raise InputError("trl is not installed; run `make peers`, and then use .venv-peers/bin/python")
    settings |= shape_settings(options, settings)
    config = checked(settings)
    study = Study(NAME, options.out, settings)
    model, pairs = (study.folder.absolute() / name for name in ("model", "pairs"))
    write_model(model, config)
    write_pairs(pairs.with_suffix(".jsonl"), config, options.steps * options.pairs, options.prompt, options.answer)
    prepare = ["prepare", f"{pairs}.jsonl", f"--out={pairs}", f"--tokenizer={model}", "--chat"]
    run_logged("common", prepare, study.folder / "prepare.log")
    files = {"checkpoint.init_from": str(model), "data.train": str(pairs)}
    rows = [row for kind in dict.fromkeys(options.kinds) for row in compare(study, kind, files, options)]
    text = (
        f"{table_of(rows, _AGREEMENT)}\n\n{table_of(rows, _SPEED)}\n\n"
        f"{rows[-1]['device']}; TRL with {rows[-1]['kernel']}. Prompts of "
        f"{options.prompt:,} tokens and answers of {options.answer:,}. "
        f"Gaps are from trl, over {count_of(options.steps, 'step')}.\n"
        "Pairs/s counts a later step and its share of the reference's pass, with whatever that pass compiles. "
        "The ratios in brackets are of the later steps alone."
    )
    publish(study.folder / NAME, text, rows, bar_chart(rows, "kind", "system", "pairs_per_s", "pairs/s"))


def shape_settings(options: argparse.Namespace, settings: Settings) -> Settings:
    """A row holds one pair, so that every step has as many."""
    shares = settings.get("data.share_prompts", KEYS["data.share_prompts"].default)
    length = options.prompt * (1 if shares else 2) + 2 * options.answer
    return {
        "data.seq_len": length,
        "data.val": (),
        "train.global_batch_tokens": options.pairs * length,
        "train.steps": options.steps,
        "schedule.kind": "constant",
        "schedule.warmup_steps": 0,
        "schedule.min_lr": 0.0,
        "parallel.dp": 1,
        "parallel.cp": 1,
        "parallel.tp": 1,
        "checkpoint.every": 0,
    }


def compare(study: Study, kind: str, files: Settings, options: argparse.Namespace) -> list[Row]:
    changes = files | {"preference.kind": kind}
    runs = {backend: study.train(backend, f"{kind}_{backend}", changes) for backend in dict.fromkeys(options.backends)}
    found = {backend: read_run(run) for backend, run in runs.items()}
    first = next(iter(runs.values()))
    found[TRL] = repeat_in_trl(first, options.answer)
    if found[TRL]["device"].startswith("CPU") and kind == options.kinds[0]:  # its speed is the same in both
        found[LEAN_TRL] = repeat_in_trl(first, options.answer, "--lean_head")
    rows = {system: {"kind": kind, "system": system} | summarise(one, options.pairs) for system, one in found.items()}
    for system in runs:
        for name, values in (("loss_gap", "losses"), ("margin_gap", "margins")):
            rows[system][name] = np.abs(np.subtract(found[system][values], found[TRL][values])).max()
        for peer, name in _PEERS.items():
            if peer in rows:
                rows[system][f"over_{name}"] = rows[system]["pairs_per_s"] / rows[peer]["pairs_per_s"]
                rows[system][f"steps_over_{name}"] = rows[peer]["step_s"] / rows[system]["step_s"]
    return list(rows.values())


def read_run(run: Record) -> Row:
    told = next(event["text"] for event in run.events if event["kind"] == "reference")
    return {
        "losses": run.metrics["loss"],
        "margins": run.metrics["reward_margin"],
        "step_s": run.metrics["step_s"],
        "reference_s": float(re.findall(r"([\d.]+) s\b", told)[0]),
        "peak_mb": run.metrics["peak_mem_mb"].max(),
    }


def repeat_in_trl(run: Record, answer: int, *more: str) -> Row:
    result, problem = run_job("experiments.peers.in_trl_dpo", [str(run.folder), *more])
    if problem:
        raise Fault(f"TRL could not repeat {run.folder}: {problem}")
    (found,) = result
    print(f"{run.name} in TRL {' '.join(more)}".strip(), flush=True)
    if run.preference == "IPO":  # TRL's loss takes each answer's mean, but the margin that it logs takes the sum
        found["margins"] = np.divide(found["margins"], answer)
    return found


def summarise(found: Row, pairs: int) -> Row:
    seconds, reference_s = found["step_s"], found["reference_s"]
    step_s = statistics.median(seconds[1:])
    return {
        "last_loss": found["losses"][-1],
        "last_margin": found["margins"][-1],
        "first_step_s": seconds[0],
        "step_s": step_s,
        "reference_s": reference_s,
        "pairs_per_s": pairs / (step_s + reference_s / len(seconds)),
        **{name: found[name] for name in ("peak_mb", "device", "kernel") if name in found},
    }


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Checks a machine with a GPU, in parts of at most 8 minutes each: the main job, kernels, speed, parity and the tools.

One check runs at a time, in its own process and under a time limit. It goes on after one that fails or is unfinished,
and then exits with status 1.
"""

import json
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from common.cluster.launch import ask_python
from common.config.flags import ToolParser
from common.errors import InputError, exit_status
from common.files import read_json, write_outputs
from common.mesh.cards import peak_tflops
from common.step.backend import BACKENDS
from common.tools.display import RESULTS, table
from experiments.helpers.harness import TIMED_OUT, Row, flags, run_job
from experiments.peers import TRAINERS

BUDGET_S = 465  # for each part
_PARITY = {
    "parity_runs": ("gpu_fp32", "gpu_run_bf16"),
    "parity_attention": ("gpu_32k_*",),
    "parity_options": ("gpu_fp8", "gpu_deterministic", "gpu_fp64", "gpu_cudnn"),
    "parity_models": ("gpu_window", "gpu_experts", "gpu_muon_offload", "gpu_pairs", "gpu_teacher"),
    "parity_families": ("gpu_families", "gpu_delta_net", "gpu_deepseek_lora"),
    "parity_flash": ("gpu_*flash*",),
    "parity_nccl": ("nccl_*",),
}
_MESHES = tuple(f"{name}_meshes" for name in BACKENDS)
_VARIANTS = ("steps", "fp8", "documents")  # the parts that time both backends
_CHANGES: dict[str, dict[str, Any]] = {  # to the reference shape
    "steps": {},
    "fp8": {"precision.fp8_layers": ("qkv", "wo", "mlp")},
    "documents": {"data.document_mask": True, "parallel.load_balance": "documents", "mean_document": 4000},
    "rolled": {"speed.unroll": False},
}
# The most needed first.
_ALL = ("job", *_VARIANTS, "peer", *TRAINERS, *_MESHES, "kernels", *_PARITY, "tools", "hang", "profile")
_GROUPS = {"meshes": _MESHES, "trainers": TRAINERS, "parity": tuple(_PARITY), "all": _ALL}
PARTS = ("job", "kernels", "steps", "peer", *TRAINERS)  # by default
_LEAST_S = 20
_WHOLE_RUN_FITS_GB = 120  # over the cards that share a sequence, without recomputation
_SMALL = {"config": "demo", "run.device": "cpu", "parallel.cp": 2, "precision.compute": "bf16", "data.seq_len": 64}
Check = Callable[[float], Iterable[Row]]  # given its time limit


def find_cards() -> list[tuple[str, float]]:
    program = (
        "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count())); "
        "print(json.dumps([(card.name, card.total_memory / 1e9) for card in cards]))"
    )
    if not (cards := json.loads(ask_python(program) or "[]")):
        raise InputError("torch finds no GPU here; see docs/install.md, or try the CPU mode: make gpu-check ARGS=--cpu")
    return cards


def reference_shape(system: str, cards: list[tuple[str, float]]) -> dict[str, Any]:
    """Two micro-batches in place of sixteen, which understates tokens/s by the optimizer's share."""
    cp = 1 if system in ("transformers", *TRAINERS) else 2
    return {
        "config": "llama_1b_32k",
        "run.device": "cuda",
        "parallel.dp": 1,
        "parallel.cp": cp,
        "train.global_batch_tokens": 65536,
        "speed.recompute": "none" if cp * cards[0][1] >= _WHOLE_RUN_FITS_GB else "selective",
    }


def check_scenario(scenario: str, backend: str, cards: int, limit_s: float) -> Iterator[Row]:
    job = flags({"scenario": scenario, "backend": backend, "cards": cards})
    rows, problem = run_job("experiments.helpers.scenarios", job, limit_s)
    yield from rows or ()
    if problem:
        yield {"check": f"{backend} {scenario}", "status": "FAILED", "detail": problem}


def check_steps(system: str, variant: str, cards: list[tuple[str, float]], limit_s: float) -> Iterator[Row]:
    """One round of experiments.benchmark. A peer that cannot run is no fault of ours."""
    shape = reference_shape(system, cards) if cards else _SMALL | {"parallel.cp": 2 if system in BACKENDS else 1}
    shape |= _CHANGES[variant]
    as_lone_rank = system in BACKENDS and len(cards) < 2
    job = flags({"system": system, "warmup": 1, "steps": 3} | shape) + ["--lone_rank"] * as_lone_rank
    outcome = run_job("experiments.measure", job, limit_s)
    label = "" if variant == "steps" else f", {variant}"
    row = {"check": f"{system} steps of {shape['config']}{label}", "settings": shape}
    if outcome.problem:
        yield row | {"status": "FAILED" if system in BACKENDS else "not run", "detail": outcome.problem}
        return
    found = outcome.result
    rate = statistics.median(found["tokens_per_s"]) / found["ranks"]
    tflops, peak = rate * found["flops_per_token"] / 1e12, peak_tflops(found["device"])
    detail = f"{rate:,.0f} tokens/s a device, {tflops:.3g} TFLOP/s" + (f", MFU {tflops / peak:.1%}" if peak else "")
    detail += f", peak {found['peak_mb']:,.0f} MiB, kernel {found['kernel']}, first loss {found['losses'][0]:.4f}"
    if as_lone_rank:
        detail += "; one rank of a ring of 2, without its transfers"
    status = "passed" if all(map(math.isfinite, found["losses"])) else "FAILED"
    yield row | {"status": status, "detail": detail, "measured": found}


def check_parity(part: str, out: Path, on_gpu: bool, limit_s: float) -> Iterator[Row]:
    """A case that has failed makes the row a failure, whatever else ran out of time."""
    own_limit_s = round(limit_s - 15)  # so that it still reports what it has finished
    arguments = flags({"out": out / part, "time_limit": own_limit_s, "timeout": own_limit_s})
    where, report = "--gpu" if on_gpu else "--rehearse", out / part / "parity.json"
    report.unlink(missing_ok=True)
    outcome = run_job("parity_tests", [where, *arguments, "--only", *_PARITY[part]], limit_s)
    found = read_json(report) if report.exists() else {"status": None, "findings": []}
    failures = [finding for finding in found["findings"] if finding["status"] == "FAILED"]
    row = {"check": part, "status": "passed", "detail": f"see {out / part}"}
    if wrong := sorted({finding["case"] for finding in failures if not finding["timed_out"]}):
        row |= {"status": "FAILED", "detail": f"in {', '.join(wrong)}; see {out / part}"}
    elif failures or outcome.problem == TIMED_OUT:
        row |= {"status": "FAILED", "detail": TIMED_OUT}
    elif found["status"] == "not run":
        row |= {"status": "not run", "detail": found["findings"][0]["detail"]}
    elif outcome.problem:
        row |= {"status": "FAILED", "detail": outcome.problem}
    yield row


def checks_of(part: str, cards: list[tuple[str, float]], out: Path) -> dict[str, Check]:
    def steps(*timed: tuple[str, str]) -> dict[str, Check]:
        return {f"{system} {variant}": partial(check_steps, system, variant, cards) for system, variant in timed}

    if part in _PARITY:
        return {part: partial(check_parity, part, out, bool(cards))}
    if part == "peer":  # and JAX without unrolling, which is the other thing to compare the steps with
        return steps(("torch_cp" if len(cards) > 1 else "transformers", "steps"), ("jax", "rolled"))
    if part in TRAINERS:
        return steps((part, "steps"), (part, "documents"))
    if part in _VARIANTS:
        return steps(("torch", part), ("jax", part))
    backend, _, scenario = ("torch_job" if part == "job" else part).rpartition("_")  # the job goes on in JAX
    backends = [backend] if backend else BACKENDS
    return {f"{name} {scenario}": partial(check_scenario, scenario, name, len(cards)) for name in backends}


def all_checks(parts: Sequence[str], cards: list[tuple[str, float]], out: Path, budget_s: float) -> Iterator[Row]:
    """The parts share the time equally. A check leaves a third of its part's to each that follows, if it hangs."""
    part_s = budget_s / len(parts)
    for part in parts:
        checks, deadline = checks_of(part, cards, out), time.monotonic() + part_s
        remedy = f"give it more time: ARGS='--parts={part} --minutes={math.ceil(3 * part_s / 60)}'"
        for count, (name, check) in enumerate(checks.items(), start=1):
            limit_s = deadline - time.monotonic() - (len(checks) - count) * part_s / 3
            if limit_s < _LEAST_S:
                yield {"check": name, "status": "unfinished", "detail": f"no time was left; {remedy}"}
                continue
            for row in check(limit_s):
                if row["detail"] == TIMED_OUT:
                    where = f"see {out / part}, and " if part in _PARITY else ""
                    detail = f"a hang, or slower than {limit_s:.0f} s; {where}{remedy}"
                    row |= {"status": "unfinished", "detail": detail}
                yield row


def main() -> int:
    parser = ToolParser("python -m experiments.gpu_check", __doc__)
    parser.flag("--cpu", bool, help="a small run of the same code that needs no GPU")
    parser.flag("--out", Path, RESULTS / "gpu_check", "folder for the report")
    parser.flag("--parts", (*_ALL, *_GROUPS), PARTS, is_list=True)
    parser.flag("--minutes", float, help="for all of it (under 8 a part)", above=0)
    options = parser.options()
    cards = [] if options.cpu else find_cards()
    machine = f"{len(cards)} x {cards[0][0]}" if cards else "CPU mode: this says nothing about any GPU"
    options.out.mkdir(parents=True, exist_ok=True)
    print(machine)
    rows: list[Row] = []
    parts = list(dict.fromkeys(part for name in options.parts for part in _GROUPS.get(name, (name,))))
    budget_s = 60 * options.minutes if options.minutes else BUDGET_S * len(parts)
    for row in all_checks(parts, cards, options.out, budget_s):
        rows.append(row)
        print(f"{row['status']:<10} {row['check']}: {row['detail']}", flush=True)
        report = table(("check", "status", "detail"), ((r["check"], r["status"], r["detail"]) for r in rows))
        write_outputs({options.out / "report.md": f"# GPU check\n\n{machine}\n\n{report}\n"})
        write_outputs({options.out / "report.json": json.dumps({"machine": machine, "checks": rows}, indent=1)})
    counts = Counter(row["status"] for row in rows)
    print(f"{', '.join(f'{status}: {count}' for status, count in counts.items())}. Report: {options.out / 'report.md'}")
    return 1 if counts["FAILED"] or counts["unfinished"] else 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""One command for a machine with a GPU: kernels, loopback rings, steps of the reference shape beside a peer, parity.

Each check runs in its own process under a time limit. It goes on after one that fails or is unfinished, and then
exits with status 1.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from common.config.tool_flags import value_of
from common.display import RESULTS, table
from common.errors import InputError, exit_status
from common.model.flops import peak_tflops
from common.training.backend import BACKENDS
from experiments.harness import TIMED_OUT, flags, run_job

BUDGET_S = 465
Part = Literal["kernels", "steps", "peer", "parity", "meshes"]
PARTS: tuple[Part, ...] = ("kernels", "steps", "peer", "parity")  # the most needed first; the meshes would not fit
_LEAST_S = 20
_WHOLE_RUN_FITS_GB = 120  # over the cards that share a sequence, without recomputation
_SMALL = {"config": "demo", "run.device": "cpu", "parallel.cp": 2, "precision.compute": "bf16", "data.seq_len": 64}
Row = dict[str, Any]
Check = Callable[[float], Iterable[Row]]  # given its time limit


def find_cards() -> list[tuple[str, float]]:
    program = (
        "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count())); "
        "print(json.dumps([(card.name, card.total_memory / 1e9) for card in cards]))"
    )
    answer = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    if answer.returncode or not (cards := json.loads(answer.stdout.splitlines()[-1])):
        raise InputError(
            "torch finds no GPU here; see docs/install.md, or try the small CPU mode: make gpu-check ARGS=--cpu"
        )
    return cards


def reference_shape(system: str, cards: list[tuple[str, float]]) -> dict[str, Any]:
    """Two micro-batches in place of sixteen, which understates tokens/s by the optimizer's share."""
    cp = 1 if system == "transformers" else 2
    return {
        "config": "llama_1b_32k",
        "run.device": "cuda",
        "parallel.dp": 1,
        "parallel.cp": cp,
        "train.global_batch_tokens": 65536,
        "speed.recompute": "none" if cp * cards[0][1] >= _WHOLE_RUN_FITS_GB else "selective",
    }


def check_in(module: str, backend: str, where: dict[str, Any], limit_s: float) -> Iterator[Row]:
    """`kernels` or `meshes`, which write their own rows."""
    outcome = run_job(f"experiments.{module}", flags({"backend": backend} | where), limit_s)
    yield from outcome.result or ()
    if outcome.problem:
        yield {"check": f"{backend} {module}", "status": "FAILED", "detail": outcome.problem}


def check_steps(system: str, shape: dict[str, Any], as_lone_rank: bool, limit_s: float) -> Iterator[Row]:
    """One turn of experiments.benchmark. A peer that cannot run is no fault of ours."""
    job = flags({"system": system, "warmup": 1, "steps": 2} | shape) + ["--lone_rank"] * as_lone_rank
    outcome = run_job("experiments.measure", job, limit_s)
    row = {"check": f"{system} steps of {shape['config']}", "settings": shape}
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
    finite = all(loss < float("inf") for loss in found["losses"])
    yield row | {"status": "passed" if finite else "FAILED", "detail": detail, "measured": found}


def check_parity(out: Path, limit_s: float) -> Iterator[Row]:
    own_limit_s = round(limit_s - 15)  # so that it still reports what it has finished
    arguments = flags({"out": out / "parity", "time_limit": own_limit_s, "timeout": own_limit_s})
    outcome = run_job("parity_tests", ["--gpu", *arguments], limit_s)
    cut_short = outcome.problem and outcome.seconds >= own_limit_s
    detail = TIMED_OUT if cut_short else outcome.problem or f"see {out / 'parity'}"
    yield {"check": "parity on the GPU", "status": "FAILED" if outcome.problem else "passed", "detail": detail}


def checks_of(part: Part, cards: list[tuple[str, float]], out: Path) -> dict[str, Check]:
    def steps(system: str) -> Check:
        shape = reference_shape(system, cards) if cards else _SMALL
        return partial(check_steps, system, shape, system in BACKENDS and len(cards) < 2)

    if part == "kernels":
        device = {"device": "cuda" if cards else "cpu"}
        return {f"{name} kernels": partial(check_in, part, name, device) for name in BACKENDS}
    if part == "steps":
        return {f"{name} steps": steps(name) for name in BACKENDS}
    if part == "meshes":
        return {f"{name} meshes": partial(check_in, part, name, {"cards": len(cards)}) for name in BACKENDS}
    if not cards:
        return {part: lambda _: [{"check": f"{part} on the GPU", "status": "not run", "detail": "needs a GPU"}]}
    if part == "peer":
        peer = "torch_cp" if len(cards) > 1 else "transformers"
        return {f"{peer} steps": steps(peer)}
    return {"parity on the GPU": partial(check_parity, out)}


def all_checks(parts: Sequence[Part], cards: list[tuple[str, float]], out: Path, budget_s: float) -> Iterator[Row]:
    """A check may take half of the time that is left, so that one hang does not cost all the others their turn."""
    checks = {name: (part, check) for part in parts for name, check in checks_of(part, cards, out).items()}
    deadline = time.monotonic() + budget_s
    longer_minutes = math.ceil(3 * budget_s / 60)
    for count, (name, (part, check)) in enumerate(checks.items(), start=1):
        limit_s = (deadline - time.monotonic()) / (1 if count == len(checks) else 2)
        remedy = f"give it more time: ARGS='--parts={part} --minutes={longer_minutes}'"
        if limit_s < _LEAST_S:
            yield {"check": name, "status": "unfinished", "detail": f"no time was left; {remedy}"}
            continue
        for row in check(limit_s):
            if row["detail"] == TIMED_OUT:
                row |= {"status": "unfinished", "detail": f"a hang, or slower than {limit_s:.0f} s; {remedy}"}
            yield row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a small run of the same code that needs no GPU")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu_check", help="folder for the report")
    parts, names = value_of("--parts", Part, True), ",".join(PARTS)
    parser.add_argument("--parts", type=parts, default=names, help=f"{names}; or meshes, for NCCL even on one card")
    minutes = value_of("--minutes", float, above=0)
    parser.add_argument("--minutes", type=minutes, default=BUDGET_S / 60, help="for all of it (%(default)s)")
    options = parser.parse_args()
    cards = [] if options.cpu else find_cards()
    machine = f"{len(cards)} x {cards[0][0]}" if cards else "CPU mode: this says nothing about any GPU"
    options.out.mkdir(parents=True, exist_ok=True)
    print(machine)
    rows: list[Row] = []
    for row in all_checks(options.parts, cards, options.out, 60 * options.minutes):
        rows.append(row)
        print(f"{row['status']:<8} {row['check']}: {row['detail']}", flush=True)
        report = table(("check", "status", "detail"), ((r["check"], r["status"], r["detail"]) for r in rows))
        (options.out / "report.md").write_text(f"# GPU check\n\n{machine}\n\n{report}\n")
        (options.out / "report.json").write_text(json.dumps({"machine": machine, "checks": rows}, indent=1))
    counts = Counter(row["status"] for row in rows)
    print(f"{', '.join(f'{status}: {count}' for status, count in counts.items())}. Report: {options.out / 'report.md'}")
    return 1 if counts["FAILED"] or counts["unfinished"] else 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

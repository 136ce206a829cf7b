"""One command for a machine with a GPU: kernels, loopback rings, steps of the reference shape, parity, NCCL.

Each part runs in its own process under a time limit. A failure is noted and the check goes on.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from common.config.tool_flags import value_of
from common.display import RESULTS, table
from common.errors import InputError, exit_status
from common.model.flops import peak_tflops
from common.training.backend import BACKENDS
from experiments.harness import flags, run_job

BUDGET_S = 465
_KERNELS_S, _STEPS_S, _PARITY_S, _MESHES_S = 70, 130, 200, 120
_WHOLE_RUN_FITS_GB = 120  # one card doing the work of the reference run's two, without recomputation
_SMALL = {"config": "demo", "run.device": "cpu", "parallel.cp": 1, "precision.compute": "bf16", "data.seq_len": 64}
Row = dict[str, Any]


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


def reference_shape(cards: list[tuple[str, float]]) -> dict[str, Any]:
    """Two micro-batches in place of sixteen, which understates tokens/s by the optimizer's share."""
    cp = min(2, len(cards))
    fits = cp * cards[0][1] >= _WHOLE_RUN_FITS_GB
    return {
        "config": "llama_1b_32k",
        "run.device": "cuda",
        "parallel.dp": 1,
        "parallel.cp": cp,
        "train.global_batch_tokens": 65536,
        "speed.recompute": "none" if fits else "selective",
    }


def check_in(module: str, backend: str, where: dict[str, Any], limit_s: float) -> Iterator[Row]:
    """`kernels` or `meshes`, which write their own rows."""
    outcome = run_job(f"experiments.{module}", flags({"backend": backend} | where), limit_s)
    yield from outcome.result or ()
    if outcome.problem:
        yield {"check": f"{backend} {module}", "status": "FAILED", "detail": outcome.problem}


def check_steps(system: str, shape: dict[str, Any], limit_s: float) -> Iterator[Row]:
    """One turn of experiments.benchmark. A peer that cannot run is no fault of ours."""
    outcome = run_job("experiments.measure", [f"--system={system}", "--warmup=1", "--steps=2", *flags(shape)], limit_s)
    row = {"check": f"{system} steps of {shape['config']}", "settings": shape}
    if outcome.problem:
        yield row | {"status": "FAILED" if system in BACKENDS else "not run", "detail": outcome.problem}
        return
    found = outcome.result
    rate = statistics.median(found["tokens_per_s"]) / found["ranks"]
    tflops, peak = rate * found["flops_per_token"] / 1e12, peak_tflops(found["device"])
    detail = f"{rate:,.0f} tokens/s a device, {tflops:.3g} TFLOP/s" + (f", MFU {tflops / peak:.1%}" if peak else "")
    detail += f", peak {found['peak_mb']:,.0f} MiB, kernel {found['kernel']}, first loss {found['losses'][0]:.4f}"
    finite = all(loss < float("inf") for loss in found["losses"])
    yield row | {"status": "passed" if finite else "FAILED", "detail": detail, "measured": found}


def check_parity(out: Path, limit_s: float) -> Iterator[Row]:
    own_limit = f"--time_limit={max(1, limit_s - 15):.0f}"  # so that it still reports what it has finished
    outcome = run_job("parity_tests", ["--gpu", f"--out={out / 'parity'}", own_limit], limit_s)
    detail = outcome.problem or f"see {out / 'parity'}"
    yield {"check": "parity on the GPU", "status": "FAILED" if outcome.problem else "passed", "detail": detail}


def all_checks(cards: list[tuple[str, float]], out: Path, budget_s: float = BUDGET_S) -> Iterator[Row]:
    """The most needed first, since a slow machine may not reach the last."""
    shape, device = reference_shape(cards) if cards else _SMALL, {"device": "cuda" if cards else "cpu"}
    parts: dict[str, tuple[Callable[[float], Iterator[Row]], float]] = {
        **{f"{name} kernels": (partial(check_in, "kernels", name, device), _KERNELS_S) for name in BACKENDS},
        **{f"{name} steps": (partial(check_steps, name, shape), _STEPS_S) for name in BACKENDS},
    }
    if cards:
        peer, count = "torch_cp" if len(cards) > 1 else "transformers", {"cards": len(cards)}
        parts["parity on the GPU"] = partial(check_parity, out), _PARITY_S
        parts[f"{peer} steps"] = partial(check_steps, peer, shape), _STEPS_S
        parts |= {f"{name} meshes": (partial(check_in, "meshes", name, count), _MESHES_S) for name in BACKENDS}
    deadline = time.monotonic() + budget_s
    for name, (check, limit_s) in parts.items():
        left_s = deadline - time.monotonic()
        if left_s < limit_s / 2:
            yield {"check": name, "status": "not run", "detail": "no time left; give more, as in ARGS=--minutes=20"}
        else:
            yield from check(min(limit_s, left_s))
    if not cards:
        yield {"check": "parity on the GPU", "status": "not run", "detail": "needs a GPU"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a small run of the same code that needs no GPU")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu_check", help="folder for the report")
    minutes = value_of("--minutes", float, above=0)
    parser.add_argument("--minutes", type=minutes, default=BUDGET_S / 60, help="for all of it (%(default)s)")
    options = parser.parse_args()
    cards = [] if options.cpu else find_cards()
    machine = f"{len(cards)} x {cards[0][0]}" if cards else "CPU mode: this says nothing about any GPU"
    options.out.mkdir(parents=True, exist_ok=True)
    print(machine)
    rows: list[Row] = []
    for row in all_checks(cards, options.out, 60 * options.minutes):
        rows.append(row)
        print(f"{row['status']:<8} {row['check']}: {row['detail']}", flush=True)
        report = table(("check", "status", "detail"), ((r["check"], r["status"], r["detail"]) for r in rows))
        (options.out / "report.md").write_text(f"# GPU check\n\n{machine}\n\n{report}\n")
        (options.out / "report.json").write_text(json.dumps({"machine": machine, "checks": rows}, indent=1))
    counts = {status: sum(row["status"] == status for row in rows) for status in ("passed", "FAILED", "not run")}
    print(f"{', '.join(f'{status}: {count}' for status, count in counts.items())}. Report: {options.out / 'report.md'}")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Train the demo preset on both backends, and show that the two curves agree. Other flags go to both trainers."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from common.cluster.launch import start_python
from common.config.flags import ToolParser
from common.errors import exit_status
from common.files import claim_numbered_folder, write_outputs
from common.runs.tables import METRICS
from common.step.backend import BACKENDS
from common.tools.display import new_figure, table
from common.tools.report.drawing import as_png
from common.tools.report.records import Columns
from common.wording import count_of

# Rounding starts near 1e-7 and grows as training goes on. A real fault shows at once, and far larger.
EARLY_STEPS, EARLY_TOLERANCE, TOLERANCE = 10, 1e-5, 1e-2
_SHOWN_EVERY = 25  # steps
_STEP_LINE = re.compile(r"step +(?P<step>\d+) \| (?P<loss>loss \S+) .*\| (?P<left>[^|]+ left)")


def main() -> int:
    _, extra = ToolParser("python -m experiments.demo", __doc__).parse_known()
    folder, seconds = claim_numbered_folder(), {}
    for backend in BACKENDS:
        started = time.monotonic()
        job = ["--config=demo", "--precision.compute=fp32", "--run.device=cpu", f"--run.dir={folder / backend}"]
        if status := train(backend, [*job, *extra], folder / f"{backend}.log"):
            return status
        seconds[backend] = time.monotonic() - started
        print()
    in_torch, in_jax = (Columns.read(folder / backend / METRICS)["loss"] for backend in BACKENDS)
    return compare(in_torch, in_jax, folder, seconds)


def train(backend: str, flags: list[str], log: Path) -> int:
    """Shows the trainer's progress, warnings and errors. `log` gets all of its standard output."""
    print(f"Training with {backend}; its full output is in {log}", flush=True)
    command = ["-m", f"{backend}_impl.train", *flags]
    with log.open("wb", buffering=0) as file, start_python(command, stdout=subprocess.PIPE) as trainer:
        for line in trainer.stdout or ():
            file.write(line)
            if shown := progress(line.decode(errors="replace").rstrip()):
                print(f"  {shown}", flush=True)
    return trainer.returncode


def progress(line: str) -> str | None:
    if (found := _STEP_LINE.match(line)) and int(found["step"]) % _SHOWN_EVERY == 0:
        return "step {step:>3}, {loss}, {left}".format_map(found.groupdict())
    return line if line.startswith(("warning:", "stopped after")) else None


def compare(in_torch: np.ndarray, in_jax: np.ndarray, folder: Path, seconds: dict[str, float]) -> int:
    if len(in_torch) != len(in_jax) or not len(in_torch):
        print(f"The runs have {len(in_torch)} and {count_of(len(in_jax), 'step')}, so there is nothing to compare.")
        return 1
    gap = np.abs(in_torch - in_jax) / in_torch
    shown = np.unique(np.linspace(0, len(gap) - 1, 9).astype(int))
    rows = [(step, f"{in_torch[step]:.6f}", f"{in_jax[step]:.6f}", f"{gap[step]:.1e}") for step in shown]
    print(table(("step", "PyTorch loss", "JAX loss", "relative gap"), rows))
    figure, (curves, gaps) = new_figure(2)
    draw_losses(curves, gaps, in_torch, in_jax, gap)
    write_outputs({folder / "curves.png": as_png(figure)})
    agree = gap[:EARLY_STEPS].max() < EARLY_TOLERANCE and gap.max() < TOLERANCE
    print(f"\nPyTorch took {seconds['torch']:.0f} s and JAX {seconds['jax']:.0f} s. Picture: {folder / 'curves.png'}")
    verdict = "agree" if agree else "DO NOT AGREE"
    print(f"The curves {verdict}: the largest gap in {count_of(len(gap), 'step')} is {gap.max():.1e}.")
    return 0 if agree else 1


def draw_losses(curves: Any, gaps: Any, in_torch: np.ndarray, in_jax: np.ndarray, gap: np.ndarray) -> None:
    curves.plot(in_torch, linewidth=3, color="#f4a582", label="PyTorch")
    curves.plot(in_jax, linewidth=1, color="#053061", label="JAX")
    curves.set(title="One run, computed twice", xlabel="step", ylabel="loss")
    curves.legend()
    gaps.plot(gap, ".", markersize=3, color="#053061")
    gaps.set_yscale("symlog", linthresh=1e-8)
    gaps.set(title="Relative gap between the losses", xlabel="step", ylim=(0, 1))


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""What rank 0 shows: a progress bar on a terminal, plain lines in a log."""

import os
import sys
from typing import Any

from common.errors import printable
from common.step.backend import PHASES

_OF_OBJECTIVES = {
    "reward_margin": "margin {:.3f}",
    "reward_accuracy": "accuracy {:.0%}",
    "distill_loss": "distill {:.4f}",
}


class Console:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._bar: Any = None

    def say(self, text: str) -> None:
        if not self._speaks:
            return
        if self._bar:
            return self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        try:
            print(printable(text) + "\n", end="", flush=True)
        except BrokenPipeError:  # the reader of the log has gone, which is no reason to lose the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def step(self, row: dict[str, Any], steps: int, seconds_left: float) -> None:
        if not self._speaks:
            return
        of_objective = [text.format(row[name]) for name, text in _OF_OBJECTIVES.items() if name in row]
        learning = [f"step {row['step']:>{len(str(steps))}}", f"loss {row['loss']:.4f}", *of_objective]
        learning += [f"lr {row['lr']:.2e}", f"grad norm {row['grad_norm']:.3f}"]
        rate = f"{row['tflops_per_gpu']:.3g} TFLOP/s" + ("" if row["mfu"] is None else f", MFU {row['mfu']:.1%}")
        cost = [f"{row['step_s']:.3f} s", f"{row['tokens_per_s']:,.0f} tokens/s", rate]
        cost.append(f"{row['peak_mem_mb']:,.0f} MiB")
        if (imbalance := row.get("attention_imbalance", 1)) != 1:
            cost.append(f"imbalance {imbalance:.2f}")
        cost.append(f"{duration(seconds_left)} left")
        phases = "ms: " + " ".join(f"{name} {ms:.0f}" for name in PHASES if (ms := row[f"{name}_ms"]) is not None)
        lines = [" | ".join(learning), " | ".join(cost), phases]
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            self._draw(row["step"] + 1, steps, lines)
        else:
            self.say(" | ".join(lines))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, done: int, steps: int, lines: list[str]) -> None:
        from rich.console import Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if not self._bar:
            self._bar = Live(refresh_per_second=4)
            self._bar.start()
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(steps, done, width=50), f"{done}/{steps}")
        self._bar.update(Group(bar, *map(Text, lines)))


def duration(seconds: float) -> str:
    days, rest = divmod(round(seconds), 86400)
    return (f"{days}d " if days else "") + f"{rest // 3600}:{rest // 60 % 60:02d}:{rest % 60:02d}"

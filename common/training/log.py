"""Turns each step's results into a row, and sends it to the console and the run folder."""

import math
import statistics
import threading
from collections import deque
from typing import Any

from common.config.schema import Config
from common.model.flops import flops_per_token, peak_tflops
from common.training.backend import PHASES, Memory, Platform, StepResult
from common.training.console import Console
from common.training.run_folder import RunFolder
from common.training.tables import EVAL, METRICS, Table


class Log:
    """`folder` is None on every rank but 0, where the methods then do nothing."""

    def __init__(
        self, config: Config, platform: Platform, ranks: int, console: Console, folder: RunFolder | None
    ) -> None:
        self._config, self._ranks, self._folder = config, ranks, folder
        self.console = console
        self._peak = config.run.peak_tflops or peak_tflops(platform.device_name)
        self._recent_s: deque[float] = deque(maxlen=20)
        self._status_lock = threading.Lock()  # a save reports from its own thread
        self._tables = {name: Table(folder.path / name) for name in (METRICS, EVAL)} if folder else {}

    def step(
        self, step: int, result: StepResult, lr: float, tokens: int, context: float, seconds: float, memory: Memory
    ) -> None:
        if not self._folder:
            return
        train = self._config.train
        tokens_per_s = train.global_batch_tokens / seconds
        tflops = tokens_per_s * flops_per_token(self._config.model, context) / self._ranks / 1e12
        row: dict[str, Any] = {
            "step": step,
            "loss": result.losses["loss"],
            "lr": lr,
            "grad_norm": result.grad_norm,
            "tokens": tokens,
            "step_s": seconds,
            "tokens_per_s": tokens_per_s,
            "tflops_per_gpu": tflops,
            "mfu": tflops / self._peak if self._peak else None,
            "peak_mem_mb": memory.peak_mb,
            "reserved_mem_mb": memory.reserved_mb,
            **{f"{name}_ms": result.phases_ms.get(name) for name in PHASES},
            **result.losses,
        }
        self._tables[METRICS].append(row)
        self._recent_s.append(seconds)
        self.console.step(row, train.steps, (train.steps - 1 - step) * self.typical_step_s)

    @property
    def typical_step_s(self) -> float:
        return statistics.median_low(self._recent_s or [0.0])

    def validation(self, step: int, loss: float) -> None:
        if self._folder:
            perplexity = math.inf if loss > 700 else math.exp(loss)
            self._tables[EVAL].drop_from(step)
            self._tables[EVAL].append({"step": step, "val_loss": loss, "val_ppl": perplexity})
            self.console.say(f"validation after {step} steps: loss {loss:.4f}, perplexity {perplexity:.2f}")

    def event(self, kind: str, step: int, text: str, warning: bool = False) -> None:
        (self.console.warn if warning else self.console.say)(text)
        if self._folder:
            self._folder.record(kind, step, text)

    def status(self, **changes: Any) -> None:
        if self._folder:
            with self._status_lock:
                self._folder.update_status(**changes)

    def rewind(self, step: int) -> None:
        """Forget what happened after `step` updates."""
        if self._folder:
            self._tables[METRICS].drop_from(step)
            self._tables[EVAL].drop_from(step + 1)

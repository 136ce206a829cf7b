"""Decides when a step means that the run must go back, and names the first layer that went wrong."""

import math
import shlex
import statistics
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np

from common.checkpoints.state import RunState
from common.cluster.peers import AgreedError
from common.config.schema import GuardConfig
from common.step.backend import Backend, StepResult
from common.step.callbacks import Callback, RollBack, Step
from common.training.log import Log
from common.training.start.run import Run

_FEWEST_LOSSES = 5
_STEPS_TO_WAKE = 3  # an adapter that feeds a matrix of zeros gets a gradient only once that one has moved


class Guards(Callback[RunState]):
    def __init__(self, run: Run, backend: Backend, log: Log) -> None:
        self._run, self._backend, self._log = run, backend, log
        self._sound_norms: dict[str, float] = {}  # of the gradients, at the last step without trouble

    def after_step(self, state: RunState, step: Step) -> RollBack | None:
        config, result = self._run.config, step.result
        if not step.batch.target_count:
            return None
        if any(phase["step"] == step.number and "weights" in phase for phase in config.train.phases):
            state.recent_losses = []  # a jump is expected
        trouble = judge(config.guard, state, result)
        if not result.updated:
            where = where_not_finite(self._backend, step, self._run.rows_at_once)
            text = f"step {step.number} was not finite; all ranks skipped its update"
            self._log.warn(text, step.number, kind="skip")
            self._point_at(state, step, where)
        elif trouble:
            where = where_spiked(result.grad_norms, self._sound_norms, config.guard.spike_ratio or 1)
            self._point_at(state, step, where)
        else:
            self._sound_norms = result.grad_norms
        return RollBack(trouble) if trouble else None

    def _point_at(self, state: RunState, step: Step, where: str) -> None:
        command = ["twinring", "batch", str(self._run.path), f"--step={step.number}", f"--rollbacks={state.rollbacks}"]
        text = f"in step {step.number}, {where}. " if where else ""
        self._log.warn(f"{text}To read its text: {shlex.join(command)}", step.number, kind="culprit")


class UsedAdapters(Callback[RunState]):
    """A plugin can multiply by a matrix without `linear`. Its adapter would then never train, and nothing would say."""

    def __init__(self) -> None:
        self._idle_steps: Counter[str] = Counter()

    def after_step(self, state: RunState, step: Step) -> None:
        if step.number >= _STEPS_TO_WAKE:
            return
        norms = step.result.grad_norms
        self._idle_steps.update(name for name in norms if not norms[name] and fnmatchcase(name, "layers.*.lora_*_b"))
        for name, steps in self._idle_steps.most_common(1):
            if steps == _STEPS_TO_WAKE:
                raise AgreedError(
                    f"{name} gets no gradient, so it would never train. In the plugin, multiply by its matrix with "
                    f"self.linear; or give --train.freeze='{name[:-1]}*'"
                )


def judge(guard: GuardConfig, state: RunState, result: StepResult) -> str | None:
    """Notes the result in `state`, and returns the reason for a rollback if there is one."""
    if not result.updated:
        state.skipped_in_a_row += 1
        steps = f"{state.skipped_in_a_row} steps in a row were" if state.skipped_in_a_row > 1 else "a step was"
        too_many = state.skipped_in_a_row >= guard.max_skipped
        return f"{steps} not finite" if too_many else None
    state.skipped_in_a_row = 0
    if guard.spike_ratio is None:
        return None
    loss, recent = result.losses["loss"], state.recent_losses
    median = statistics.median(recent) if len(recent) >= min(_FEWEST_LOSSES, guard.spike_window) else math.inf
    if loss > guard.spike_ratio * median:
        return f"the loss of {loss:.4g} is over {guard.spike_ratio:g} x the recent median of {median:.4g}"
    state.recent_losses = [*recent, loss][-guard.spike_window :]
    return None


def where_not_finite(backend: Backend, step: Step, rows: int) -> str:
    """Every rank calls it. The update was skipped, so the forward pass can run again as it was.

    One bad activation spoils nearly every gradient. They tell something only if the forward pass was sound.
    """
    batch, result = step.batch, step.result
    micro_batches = np.arange(len(batch.tokens)).reshape(-1, rows)
    finite = np.all([backend.finite_outputs(batch.rows(some)) for some in micro_batches], axis=0)
    if not finite.all():
        first = int(finite.argmin())
        return f"the first output that is not finite is that of {f'layers.{first - 1}' if first else 'embed'}"
    if not all(map(math.isfinite, result.losses.values())):
        return "every block's output is finite when it runs again, so look at the head, the loss or the hardware"
    spoilt = [name for name, norm in result.grad_norms.items() if not math.isfinite(norm)]
    return f"going backward, the first gradient that is not finite is that of {spoilt[-1]}" if spoilt else ""


def where_spiked(now: Mapping[str, float], before: Mapping[str, float], ratio: float) -> str:
    """From the gradients' norms at this step and at the last sound one, both in the order of the forward pass."""
    if not now:
        return ""
    growth = {name: norm / before[name] for name, norm in now.items() if before.get(name)}
    if not growth:
        return f"the largest gradient is that of {max(now, key=now.__getitem__)}"
    most = max(growth, key=growth.__getitem__)
    first = next((name for name in growth if growth[name] > ratio), most)
    text = f"the gradient grew most in {most}, {growth[most]:.3g} times"
    return (
        text if first == most else f"the first gradient to jump is that of {first}, {growth[first]:.3g} times; {text}"
    )

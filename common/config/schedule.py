"""The learning rate as a function of the step."""

import math

from common.config.schema import ScheduleConfig


def min_lr(schedule: ScheduleConfig) -> float:
    return schedule.max_lr * schedule.min_lr_ratio if schedule.min_lr is None else schedule.min_lr


def decay_steps(schedule: ScheduleConfig, steps: int) -> int:
    """Length of WSD's last phase; the other kinds have none."""
    if schedule.kind != "wsd":
        return 0
    return round(schedule.decay_fraction * steps) if schedule.decay_steps is None else schedule.decay_steps


def learning_rate(schedule: ScheduleConfig, steps: int, step: int, rewarmup_anchor: int | None = None) -> float:
    peak, floor, warmup, kind = schedule.max_lr, min_lr(schedule), schedule.warmup_steps, schedule.kind
    if rewarmup_anchor is not None and step >= rewarmup_anchor:
        # A re-warm-up is a cosine schedule of its own over the steps that remain.
        peak, warmup, kind = schedule.rewarmup_peak * peak, schedule.rewarmup_steps, "cosine"
        step, steps = step - rewarmup_anchor, steps - rewarmup_anchor
    if step < warmup:
        return peak * (step + 1) / warmup
    left = steps - 1 - step
    if kind == "cosine":
        return floor + (peak - floor) * (1 - math.cos(math.pi * left / (steps - warmup))) / 2
    decay = decay_steps(schedule, steps)
    return floor + (peak - floor) * left / decay if left < decay else peak

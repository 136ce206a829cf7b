"""The ladder, lowest rung first. Each rung rests on those below it, so the lowest that fails is nearest the cause."""

from common.config.schema import Group

RUNGS = (
    "rope",
    "norm",
    "linear",
    "kernel",
    "ring",
    "start",
    "block",
    "loss",
    "gradients",
    "update",
    "training",
    "handover",
)

# A stage is one start of a backend's processes.
STAGES = {"step": RUNGS[:-2], "training": ("training",), "handover": ("handover",)}

BLOCK_GROUPS: tuple[Group, ...] = ("qkv", "wo", "mlp")  # the `linear` rung has a Linear of each
BY_STEP = ("training", "handover")  # the first axis of their tensors counts steps
WHOLE_MODEL = RUNGS[RUNGS.index("block") :]  # the oracle needs `transformers` to know the model
WHOLE_OBJECTIVE = RUNGS[RUNGS.index("gradients") :]  # and here to know every loss term


def between(first: str, last: str) -> tuple[str, ...]:
    return RUNGS[RUNGS.index(first) : RUNGS.index(last) + 1]

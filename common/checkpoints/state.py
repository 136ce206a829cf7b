"""The few numbers that, with the config and the arrays, make up a run at one moment."""

from dataclasses import dataclass, field, replace
from typing import Any

from common.data.loader import Cursor


@dataclass
class RunState:
    step: int = 0  # steps done, and so the number of the next
    tokens: int = 0
    adam_steps: int = 0  # fewer than `step` after skipped updates or a reset optimizer
    cursor: Cursor = field(default_factory=Cursor)
    rewarmup_anchor: int | None = None
    longest_context: int = 0
    best_step: int | None = None
    best_val_loss: float | None = None
    # What the guards remember, so that a resumed run decides as the unbroken one would.
    recent_losses: list[float] = field(default_factory=list)
    skipped_in_a_row: int = 0
    rollbacks: int = 0

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunState":
        return replace(cls(**content), cursor=Cursor(**content["cursor"]))

"""The few numbers that, with the config and the arrays, make up a run at one moment."""

import math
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
    best_on: str | None = None  # a digest of the text that gave that loss
    former_bests: list[int] = field(default_factory=list)  # on other text, so that no later loss can displace them
    # What the guards remember, so that a resumed run decides as the unbroken one would.
    recent_losses: list[float] = field(default_factory=list)
    skipped_in_a_row: int = 0
    rollbacks: int = 0

    def offer_as_best(self, loss: float, text: str) -> None:
        """`text` is a digest of what was scored. Losses on different texts are never compared."""
        if self.best_step is not None and self.best_on not in (None, text):
            self.former_bests.append(self.best_step)
            self.best_step = self.best_val_loss = None
        self.best_on = text
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_step = self.step
            self.best_val_loss = loss

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunState":
        return replace(cls(**content), cursor=Cursor(**content["cursor"]))

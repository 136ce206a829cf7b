"""DPO and IPO as their papers write them. Each answer runs with its prompt, as a sequence of its own, in two models."""

import numpy as np
import torch

from parity_tests.oracle.formulas import Settings
from parity_tests.oracle.model import Model
from parity_tests.records import Pair, Tensors


class Preferences:
    """Load both `model` and `reference` before use."""

    def __init__(self, settings: Settings, in_bf16: bool) -> None:
        self._kind, self._beta = settings["preference.kind"], settings["preference.beta"]
        self._device = settings["run.device"]
        self.model, self.reference = (Model(settings | {"data.document_mask": False}, in_bf16) for _ in range(2))

    @torch.no_grad()
    def loss_by_token(self, pairs: list[Pair]) -> np.ndarray:
        losses = [self._counted(self.model, *sequence)["loss"] for pair in pairs for sequence in pair.sequences()]
        return torch.cat(losses).double().cpu().numpy()

    def gradients(self, pairs: list[Pair]) -> tuple[Tensors, Tensors]:
        """The step's columns, and the gradients of what it lowers."""
        targets = sum(int(counted.sum()) for pair in pairs for _, counted in pair.sequences())
        totals: dict[str, float] = {}
        for pair in pairs:
            (chosen, one_z), (rejected, other_z) = (self._gain(*sequence) for sequence in pair.sequences())
            margin = chosen - rejected
            if self._kind == "ipo":
                loss = (margin - 1 / (2 * self._beta)) ** 2
            else:
                loss = -torch.nn.functional.logsigmoid(self._beta * margin)
            lowered = {"loss": loss / len(pairs), "z_loss": (one_z + other_z) / targets}
            (lowered["loss"] + lowered["z_loss"]).backward()
            rewards = {"margin": self._beta * margin, "chosen": self._beta * chosen, "rejected": self._beta * rejected}
            rewards["accuracy"] = (margin > 0).double()
            for name, value in (lowered | {f"reward_{name}": x / len(pairs) for name, x in rewards.items()}).items():
                totals[name] = totals.get(name, 0) + value.item()
        columns = {name: np.array(value) for name, value in totals.items()} | {"pairs": np.array(len(pairs))}
        return columns, self.model.take_gradients()

    def _gain(self, tokens: np.ndarray, counted: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Of one answer; and the sum of its z-loss."""
        ours = self._counted(self.model, tokens, counted)
        with torch.no_grad():
            theirs = self._counted(self.reference, tokens, counted)
        by_token = theirs["loss"] - ours["loss"]  # a loss is minus a log-probability
        return by_token.mean() if self._kind == "ipo" else by_token.sum(), ours["z_loss"].sum()

    def _counted(self, model: Model, tokens: np.ndarray, counted: np.ndarray) -> dict[str, torch.Tensor]:
        window, counts = (torch.tensor(values, device=self._device)[None] for values in (tokens, counted[1:]))
        return {name: values[counts] for name, values in model.terms(window).items()}

"""Validation during a run, and the scoring of any number of rows, which `twinring evaluate` shares."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from common.backend.inference import Inference
from common.backend.sampling import NotFinite
from common.checkpoints.state import RunState
from common.cluster.peers import AgreedError
from common.config.schema import Config
from common.data.sources import Corpus
from common.data.validation import batches_of, mean_of, source_losses, window_budget, windows_by_source
from common.mesh.ring_plan import CHOSEN
from common.step.backend import Backend, Scores
from common.step.batch import Batch, parts_of
from common.step.callbacks import Callback, Step, is_due
from common.step.preference import Preference
from common.training.batches import read_on_all
from common.training.log import Log
from common.training.questions import RunPrompts
from common.training.reference import Reference
from common.training.start.run import Run
from common.training.stop import StopRequests


class _Signalled(Exception):
    """Every rank raises it, at the same token."""


class Validation(Callback[RunState]):
    def __init__(
        self, run: Run, backend: Backend, log: Log, reference: Reference | None, requests: StopRequests
    ) -> None:
        self._run, self._backend, self._log, self._reference = run, backend, log, reference
        self._requests = requests

    def after_step(self, state: RunState, step: Step) -> None:
        config = self._run.config
        if is_due(state.step, config.eval.every) or state.step == config.train.steps:
            self.validate(state)

    def validate(self, state: RunState) -> None:
        run = self._run
        if run.tasks:
            self._note_progress()
            self._log.tasks(state.step, run.tasks.score(self._backend, run.rows_at_once, self._note_progress))
        if run.start.corpus.val:
            self._score_loss(state)
        if run.prompts:
            self._write_samples(run.prompts, state.step)

    def _write_samples(self, prompts: RunPrompts, step: int) -> None:
        """They may take longer than a scheduler waits for the save, so a signal ends them."""
        run = self._run

        def on_token() -> None:
            self._note_progress()
            if any(run.peers.gather("a signal", self._requests.has_signal)):
                raise _Signalled

        tokens_at_once = run.config.train.micro_batch_size * run.config.data.seq_len
        try:
            on_token()
            samples = prompts.answer(Inference(self._backend, run.layout, run.peers, tokens_at_once), on_token)
        except _Signalled:
            self._log.console.say(f"no samples at step {step}: the run is asked to stop")
        except NotFinite:  # the guards decide what becomes of the run
            self._log.warn(f"no samples at step {step}: the model's logits are not finite")
        else:
            self._log.samples(step, samples)

    def _score_loss(self, state: RunState) -> None:
        run, config, corpus = self._run, self._run.config, self._run.start.corpus
        counts = windows_by_source(corpus, config.data, window_budget(config))
        batches = batches_of(corpus, config.data, counts, run.rows_at_once)
        agreed = iter(lambda: read_on_all(run.peers, "the validation batch", lambda: next(batches, None)), None)
        rewards = _Rewards(config, self._reference) if self._reference else None
        losses = mean_losses(
            self._backend, agreed, run.rows_at_once, self._note_progress, rewards.add if rewards else None
        )
        row = {"step": state.step, "val_loss": losses.mean, "val_ppl": perplexity(losses.mean)}
        row |= (
            rewards.columns(corpus, counts) if rewards else source_losses(corpus, counts, losses.by_row, losses.in_row)
        )
        bins = 0 if rewards else config.eval.position_bins
        self._log.validation(row, position_rows(state.step, losses.by_position, bins, losses.at_position))
        if config.checkpoint.best and state.step > run.start.state.step:
            state.offer_as_best(row["val_loss"], losses.text + (rewards.kind if rewards else ""))

    def _note_progress(self) -> None:
        self._run.progress.enter("validation")


class _Rewards:
    """One validation's preference loss, which takes the place of `val_loss`, and its rewards."""

    def __init__(self, config: Config, reference: Reference) -> None:
        self._objective = Preference(kind=config.preference.kind, beta=config.preference.beta)
        self._reference = reference
        self._sums: list[dict[str, np.ndarray]] = []
        self.kind = f" {config.preference.kind} {config.preference.beta}"  # losses of two kinds are never compared

    def add(self, batch: Batch, losses: np.ndarray) -> None:
        assert batch.answers is not None
        sums = self._objective.sums_by_row(self._reference.attach(batch), losses)
        self._sums.append(sums | {"pairs": batch.answers.max(axis=1) // 2})

    def columns(self, corpus: Corpus, counts: list[int]) -> dict[str, float]:
        by_row = {name: np.concatenate([sums[name] for sums in self._sums]) for name in self._sums[0]}
        pairs = by_row.pop("pairs")
        means = {f"val_{name}": float(sums.sum() / pairs.sum()) for name, sums in by_row.items()}
        return means | source_losses(corpus, counts, by_row["loss"] / pairs, pairs)


def score_rows(backend: Backend, batch: Batch, rows_at_once: int, tick: Callable[[], None] = lambda: None) -> Scores:
    """The last row fills up the last micro-batch, so that its shape never changes; its copies are dropped."""
    total, parts = len(batch.tokens), []
    for first in range(0, total, rows_at_once):
        tick()
        parts.append(backend.score(batch.rows(np.arange(first, first + rows_at_once).clip(max=total - 1))))
    return Scores(*(np.concatenate(column)[:total] for column in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Losses:
    """Means over the counted targets, and how many lie behind each. Those counts are None where all targets count."""

    by_position: np.ndarray
    by_row: np.ndarray
    at_position: np.ndarray | None
    in_row: np.ndarray | None
    text: str = ""  # a digest of the rows, whatever their batches

    @property
    def mean(self) -> float:
        if (mean := mean_of(self.by_position, self.at_position)) is None:
            raise AgreedError("no target counts in the validation windows; raise eval.tokens, or check data.val")
        return mean


def mean_losses(
    backend: Backend,
    batches: Iterable[Batch],
    rows_at_once: int,
    tick: Callable[[], None] = lambda: None,
    also: Callable[[Batch, np.ndarray], None] | None = None,
) -> Losses:
    """Of pairs, only the chosen answers count here. `also` gets each batch, with the loss of every target."""
    total = at_position = np.zeros(())
    sums: list[float] = []
    in_row: list[int] = []
    text = hashlib.sha256()
    for batch in batches:
        for row in zip(
            *(part for part in (batch.tokens, batch.documents, batch.counted) if part is not None), strict=True
        ):
            text.update(np.concatenate(row, dtype=np.int32).data)
        losses = score_rows(backend, batch, rows_at_once, tick).loss
        counted = np.ones(losses.shape, bool) if batch.counted is None else batch.counted
        if also:
            also(batch, losses)
        if batch.answers is not None:
            counted = counted & (parts_of(batch.answers) == CHOSEN)
            losses = np.where(counted, losses, 0)
        total = total + losses.sum(axis=0, dtype=np.float64)
        at_position = at_position + counted.sum(axis=0)
        sums += losses.sum(axis=1, dtype=np.float64).tolist()
        in_row += counted.sum(axis=1).tolist()
    means = (total / at_position.clip(min=1), np.array(sums) / np.maximum(in_row, 1))
    if batch.counted is None:
        return Losses(*means, None, None, text.hexdigest()[:16])
    return Losses(*means, at_position, np.array(in_row), text.hexdigest()[:16])


def position_rows(
    step: int, by_position: np.ndarray, bins: int, weights: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """For loss_by_position.csv: the mean loss of the predictions made at positions `first` to `last`."""
    bins = min(bins, len(by_position))
    edges = [index * len(by_position) // bins for index in range(bins + 1)] if bins else []
    means = {(start, stop): mean_of(by_position, weights, slice(start, stop)) for start, stop in pairwise(edges)}
    return [
        {"step": step, "first": start, "last": stop - 1, "loss": mean}
        for (start, stop), mean in means.items()
        if mean is not None
    ]


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)

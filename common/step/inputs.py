"""One rank's share of a batch, as both backends take it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from common.config.schema import Config
from common.mesh.layout import Layout
from common.mesh.spans import Spans, spans_of
from common.model.dropout import token_keys
from common.model.experts import balance_factors
from common.step.backend import Scores, StepResult
from common.step.batch import Batch, parts_of
from common.step.objective import Objective


class Inputs(NamedTuple):
    """NumPy arrays, until a backend moves them to its device. Each has a first axis of micro-batches.

    B is a micro-batch's rows, and T this rank's tokens of each. What a run has no use for is None.
    """

    tokens: Any  # [B, T]
    targets: Any  # [B, T]
    positions: Any  # [B, T]: for RoPE; None where they are the same in every row
    documents: Any  # [B, seq_len]: of the whole rows, since the ring meets every rank's keys
    weights: Any = None  # [B, T]: each target's in the loss; in scoring, None where all targets count
    counted: Any = None  # []: how many of those are not 0; None where all targets count
    parts: Any = None  # [B, seq_len]: prompt, chosen or rejected, where a pair's answers share their prompt
    spans: Any = None  # for recurrent layers; see common/mesh/spans.py
    # The rest only in training.
    extras: Any = None  # the objective's, by name, each [B, T]
    dropout_keys: Any = None  # [B, T]; see common/model/dropout.py
    is_real: Any = None  # [B, T]: False for padding
    balance_factors: Any = None  # [B]; see common/model/experts.py


@dataclass(frozen=True)
class Splitter:
    """Cuts batches for the ranks, and joins their results."""

    config: Config
    layout: Layout
    objective: Objective
    wide: str  # the type of the weights

    def for_scoring(self, batch: Batch, rank: int) -> Inputs:
        layout, size = self.layout, self.config.train.micro_batch_size
        rows, positions = layout.places(rank, len(batch.tokens), size, batch.documents)
        tokens, targets = layout.share(rank, batch.tokens, size, batch.documents)
        inputs = Inputs(tokens, targets, None, None if batch.documents is None else batch.documents[rows[..., 0]])
        if layout.has_moving_positions:
            inputs = inputs._replace(positions=positions.astype(np.int32))
        if layout.reach:
            inputs = inputs._replace(spans=self._spans(rank, inputs.documents, len(tokens)))
        if layout.shares_prompts and batch.answers is not None:
            parts = parts_of(batch.answers)[rows[..., 0]]
            inputs = inputs._replace(positions=batch.positions()[rows, positions], parts=parts)
        if batch.counted is not None:
            counted = batch.counted[rows, positions]
            inputs = inputs._replace(weights=counted.astype(self.wide), counted=counted.sum((1, 2), np.int32))
        return inputs

    def _spans(self, rank: int, documents: np.ndarray | None, micro_batches: int) -> Spans:
        layout = self.layout
        if documents is None and layout.cp == 1:
            return Spans()
        if documents is None:  # each row is one document
            documents = np.zeros((micro_batches, self.config.train.micro_batch_size, layout.seq_len), np.int32)
        return spans_of(layout, rank, documents)

    def for_training(self, batch: Batch, rank: int) -> Inputs:
        """A batch that does not say where it is from is that of step 0."""
        config, total = self.config, len(batch.tokens)
        rows, positions = self.layout.places(rank, total, config.train.micro_batch_size, batch.documents)
        weights = self.objective.token_weights(batch)[rows, positions].astype(self.wide)
        extras = {
            name: values[rows, positions].astype(self.wide if values.dtype.kind == "f" else np.int32)
            for name, values in self.objective.extras(batch).items()
        }
        inputs = self.for_scoring(batch, rank)._replace(weights=weights, extras=extras or None)
        if config.lora.rank and config.lora.dropout:
            origins = np.array([(0, row) for row in range(total)]) if batch.origins is None else batch.origins
            inputs = inputs._replace(dropout_keys=token_keys(config.run.seed, origins[rows], positions))
        if config.model.n_experts:
            filled = np.full(total, self.layout.seq_len) if batch.filled is None else batch.filled
            factors = balance_factors(config, filled)[rows[..., 0]].astype(self.wide)
            inputs = inputs._replace(is_real=positions < filled[rows], balance_factors=factors)
        return inputs

    def result(self, batch: Batch, result: StepResult) -> StepResult:
        return replace(result, losses=self.objective.columns(result.losses, batch))

    def scores(self, batch: Batch, loss_by_rank: np.ndarray, predicted_by_rank: np.ndarray) -> Scores:
        loss, predicted = (self.layout.join(x, batch.documents) for x in (loss_by_rank, predicted_by_rank))
        return Scores(loss if batch.counted is None else np.where(batch.counted, loss, 0), predicted)

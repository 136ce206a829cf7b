"""What a backend is given to train on or to score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # int32 [rows, seq_len + 1]: the inputs, and the targets one further on
    documents: np.ndarray | None = None  # int32 [rows, seq_len]: each input's document, counted from 0 in its row

    @classmethod
    def of(cls, tokens: np.ndarray, eod_id: int | None) -> "Batch":
        """With an `eod_id`, that token ends a document and belongs to it."""
        if eod_id is None:
            return cls(tokens)
        ends = tokens[:, :-1] == eod_id
        return cls(tokens, np.cumsum(ends, axis=1, dtype=np.int32) - ends)

    @classmethod
    def cut_at(cls, tokens: np.ndarray, starts: Sequence[np.ndarray]) -> "Batch":
        """`starts` has, for each row, the places after its first at which a document begins."""
        begins = np.zeros((len(tokens), tokens.shape[1] - 1), bool)
        for row, places in zip(begins, starts, strict=True):
            row[places] = True
        return cls(tokens, np.cumsum(begins, axis=1, dtype=np.int32))

    def rows(self, index: np.ndarray) -> "Batch":
        return Batch(self.tokens[index], None if self.documents is None else self.documents[index])

    def mean_context(self) -> float:
        """The length of the document that the average token lies in, which sets attention's cost."""
        if self.documents is None:
            return self.tokens.shape[1] - 1
        return sum(float(np.square(np.bincount(row)).sum()) for row in self.documents) / self.documents.size

"""Preference tuning holds no second model. Before it trains, the weights that it began with score the pairs.

The scores go into every checkpoint. Only a run that comes to need other pairs loads those weights once more.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from common.checkpoints.reference import REFERENCE, ReferenceScores, answer_keys
from common.checkpoints.state import RunState
from common.cluster.peers import AgreedError
from common.config.schedule import planned_tokens
from common.data.loader import Loader, read_rows
from common.data.validation import batches_of, window_budget, windows_by_source
from common.files import write_atomically
from common.model.parameters import StateReader
from common.step.backend import Backend
from common.step.batch import Batch
from common.step.callbacks import Stop
from common.training.console import duration
from common.training.log import Log
from common.training.start.reference import has_earlier_reference, known_scores, may_vanish, reference_weights
from common.training.start.run import Run
from common.wording import count_of

_TELL_EVERY_S = 30
_SAVE_EVERY_S = 300


class Reference:
    def __init__(self, run: Run, backend: Backend, log: Log) -> None:
        self._run, self._backend, self._log = run, backend, log
        self._is_loaded = not has_earlier_reference(run.start)  # until the first update
        self._scores_all = run.peers.from_first("the reference's run", lambda: may_vanish(run.start))
        self.scores = known_scores(run.start, run.path, run.peers)

    def attach(self, batch: Batch) -> Batch:
        return self.scores.attach(batch)

    def cover(self, state: RunState, now: StateReader, ask: Callable[[], Stop | None]) -> Stop | None:
        """Scores what the rest of the run needs and lacks, unless it is asked to stop. `now` reads the run's state."""
        peers = self._run.peers
        is_loaded, self._is_loaded = self._is_loaded, False
        rows = peers.agree("the pairs", lambda: sum(1 for _ in self._unknown_rows(state)))
        if not peers.from_first("the pairs to score", lambda: rows):
            return None
        if not is_loaded:
            self._load(reference_weights(self._run.start, self.scores.model, peers), 0)
        stop = self._score(state, rows, ask)
        if not is_loaded:
            self._load(now, state.adam_steps)
        return stop

    def _score(self, state: RunState, total: int, ask: Callable[[], Stop | None]) -> Stop | None:
        run, size = self._run, self._run.rows_at_once
        self._log.console.say(f"the reference scores the pairs of {count_of(total, 'window', ',')}, once")
        started = told = saved = time.monotonic()
        unknown = self._unknown_rows(state)
        found: list[tuple[np.ndarray, np.ndarray]] = []
        stop = None
        while not stop and (rows := run.peers.agree("the pairs", lambda: list(islice(unknown, size)))):
            found.append(self._mean_losses(Batch.joined(rows + rows[-1:] * (size - len(rows)))))
            now, done = time.monotonic(), min(total, len(found) * size)
            if now > told + _TELL_EVERY_S:
                told = now
                self._log.console.say(f"  {done:,} of {total:,}; {duration((now - started) * (total / done - 1))} left")
            if now > saved + _SAVE_EVERY_S:
                saved = now
                self._save(self._with(found))
            stop = ask()
        before, self.scores = self.scores, self._with(found)
        self._save(self.scores)
        answers, seconds = len(self.scores.keys) - len(before.keys), time.monotonic() - started
        self._log.event(
            "reference", state.step, f"the reference scored {count_of(answers, 'answer', ',')} in {seconds:.2f} s"
        )
        return stop

    def _mean_losses(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's key and mean loss."""
        assert batch.answers is not None and batch.counted is not None
        by_row = zip(batch.answers, self._backend.score(batch).loss, batch.counted, strict=True)
        means = np.concatenate(
            [np.bincount(row, losses)[1:] / np.bincount(row, ones)[1:] for row, losses, ones in by_row]
        )
        if not np.isfinite(means).all():
            raise AgreedError("the reference's loss is not finite; start from another checkpoint")
        return np.concatenate(answer_keys(batch)), means

    def _with(self, found: list[tuple[np.ndarray, np.ndarray]]) -> ReferenceScores:
        return self.scores.with_more(*map(np.concatenate, zip(*found, strict=True)))

    def _save(self, scores: ReferenceScores) -> None:
        """So that a start which ends before its first checkpoint has not scored in vain."""
        if self._run.folder:
            with self._log.writing():
                write_atomically(self._run.path / REFERENCE, scores.as_bytes())

    def _unknown_rows(self, state: RunState) -> Iterator[Batch]:
        for batch in self._needed(state):
            self._run.progress.enter("reference")
            for row, keys in enumerate(answer_keys(batch)):
                if not self.scores.knows(keys):
                    yield batch.rows(np.array([row]))

    def _needed(self, state: RunState) -> Iterator[Batch]:
        """All pairs, so that no later start needs the model; but only its own for a run that meets few of them."""
        config, corpus = self._run.config, self._run.start.corpus
        data = config.data
        if counts := windows_by_source(corpus, data, window_budget(config)):
            yield from batches_of(corpus, data, counts, self._run.rows_at_once)
        planned = planned_tokens(config) // data.seq_len
        if self._scores_all or 2 * planned >= sum(source.windows(data.seq_len) for source in corpus.train):
            for source in corpus.train:
                for window in range(source.windows(data.seq_len)):
                    yield read_rows(corpus, data, [(source, window * data.seq_len)])
        else:
            loader = Loader.of(corpus, config, state.step, state.cursor)
            yield from map(loader.batch, range(state.step, config.train.steps))

    def _load(self, read: StateReader, adam_steps: int) -> None:
        self._run.progress.enter("load")
        self._run.peers.agree("the load", lambda: self._backend.load(read, adam_steps))

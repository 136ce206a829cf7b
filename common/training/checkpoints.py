"""Saves the run when that is due, and goes back to an earlier save."""

import contextlib
import copy
from dataclasses import replace
from pathlib import Path

from common.checkpoints.catalog import list_checkpoints, newest_sound, step_of, verifier
from common.checkpoints.manifest import Manifest
from common.checkpoints.retention import point_at_best, set_aside_after
from common.checkpoints.saver import SaveFailed, Saver
from common.checkpoints.state import RunState
from common.checkpoints.stored import Stored
from common.cluster.peers import AgreedError, AgreedFault
from common.cluster.preflight import common_versions
from common.cluster.site import warning_of_short_grace
from common.errors import InputError
from common.model.parameters import StateReader
from common.plugins import loaded_plugins
from common.runs.run_folder import recorded_settings
from common.step.backend import Backend
from common.step.callbacks import Callback, Step, is_due
from common.training.log import Log
from common.training.reference import Reference
from common.training.start.frozen import frozen_digests
from common.training.start.run import Run
from common.training.start.start_copy import drop_start_copy


class Checkpoints(Callback[RunState]):
    def __init__(self, run: Run, backend: Backend, log: Log, reference: Reference | None) -> None:
        self._reference = reference
        self._run, self._backend, self._log = run, backend, log
        self._config = run.config.checkpoint
        self.saver = Saver(
            run.path, self._config, backend, run.peers, run.source_files, self._saved, run.tokenizer_files, run.carried
        )
        self.longest_save_s = 0.0
        self._warned_of_grace = False
        self._first_step = run.start.state.step
        resumes = run.start.origin.kind == "resume"
        self._has_start = not resumes  # whether a rollback can return to where this start began
        self._saved_step = self._first_step if resumes else None

    def after_step(self, state: RunState, step: Step) -> None:
        if is_due(state.step, self._config.every) or state.best_step == state.step:
            self._save(state)
        if is_due(state.step, self._config.weights_every):
            self._start_save(state, has_moments=False)

    def save_last(self, state: RunState) -> None:
        """Once it is complete, no later start needs the checkpoint that this run began with."""
        self._save(state)
        self._finish_save()
        if self._saved_step is not None or state.step >= self._run.config.train.steps:
            self._let_start_go()

    def rescue(self, state: RunState) -> str:
        """Saves a sound state when all else has failed. Returns the outcome in words."""
        if not self._config.every:
            return "With checkpoint.every=0, nothing is saved"
        if state.step == self._first_step and not state.rollbacks:
            return "Nothing was trained in this start"
        try:
            self.save_last(state)
        except SaveFailed as failure:
            return f"Then {failure}"
        return f"Step {state.step} is saved in {self._run.path}, and the same command goes on from it"

    def roll_back(self, state: RunState, trouble: str) -> tuple[RunState, StateReader]:
        """Returns to the last save from before the trouble, and goes on in the data from after it."""
        run, guard = self._run, self._run.config.guard
        self._finish_save()
        if state.rollbacks >= guard.max_rollbacks:
            raise AgreedFault(
                f"at step {state.step - 1} {trouble}, and guard.max_rollbacks={guard.max_rollbacks} is used up; "
                "lower schedule.max_lr or check the data, then resume"
            )
        # A step's loss comes before its update, so even the save made just before the first bad step is suspect.
        first_bad = state.step - max(1, state.skipped_in_a_row)
        run.progress.enter("load")
        paths = self._saves_before(first_bad)
        restored, read = self._open_newest(paths) if paths else self._open_start()
        self._saved_step = restored.step if paths else None
        self._backend.load(read, restored.adam_steps)
        undone = _windows_between(restored, state, run.config.data.seq_len)
        restored.cursor = replace(state.cursor, credit=state.cursor.credit - undone)
        restored.rewarmup_anchor = state.rewarmup_anchor
        restored.rollbacks, restored.skipped_in_a_row = state.rollbacks + 1, 0
        if restored.best_step is not None and not any(step_of(path) == restored.best_step for path in paths):
            restored.best_step = restored.best_val_loss = None  # retention let it go for a best that is now set aside
        if run.folder:
            self._log.status(last_checkpoint=self._saved_step)
            set_aside_after(run.path, restored.step - (self._saved_step is None), "rolled_back")
            point_at_best(run.path, restored.best_step)
        self._log.rewind(restored.step, keep_as=f"rollback_{restored.rollbacks}")
        self._log.warn(
            f"at step {state.step - 1} {trouble}; rolling back to step {restored.step} and moving past the data "
            f"read since (rollback {restored.rollbacks} of {guard.max_rollbacks})",
            kind="rollback",
        )
        return restored, read

    def _saves_before(self, first_bad: int) -> list[Path]:
        """Newest first; none means the run's starting point."""
        run = self._run
        names = run.peers.from_first("the checkpoints", lambda: [str(path) for path in list_checkpoints(run.path)])
        paths = [Path(name) for name in names]
        if earlier := [path for path in paths if step_of(path) < first_bad]:
            return earlier
        # Where retention has let the earlier saves go, the oldest that is left is better than losing the whole run.
        start_is_near = self._has_start and first_bad - self._first_step <= self._config.every
        return [] if start_is_near else paths[-1:]

    def _open_newest(self, paths: list[Path]) -> tuple[RunState, StateReader]:
        """The frozen weights are checked again, since days may have passed."""
        peers = self._run.peers
        checkpoint = newest_sound(paths, verifier(peers))
        stored = replace(Stored.of(checkpoint), base_at=self._config.base)
        peers.agree("the base", lambda: stored.require_same_base(peers.rank, peers.world))
        return checkpoint.manifest.state, peers.agree("the checkpoint", lambda: stored.reader(moments=True))

    def _open_start(self) -> tuple[RunState, StateReader]:
        start, base, peers = self._run.start, self._run.base, self._run.peers

        def reader() -> StateReader:
            if (stored := start.origin.stored) and not stored.path.exists():
                raise InputError(f"the run must roll back to {stored.path}, which is gone; restore it, and start again")
            return start.reader()

        read = peers.agree("the starting point", reader)
        if base and base.names and frozen_digests(start, read, peers) != base.digests:
            raise AgreedError(
                f"the run must roll back, but its base {base.names[0]} has changed; restore it, and start again"
            )
        return copy.deepcopy(start.state), read

    def _save(self, state: RunState) -> None:
        """Does nothing where checkpoints are off, or this step has one already."""
        if self._config.every and state.step != self._saved_step:
            self._start_save(state, has_moments=True)
            is_far = state.step > self._first_step + self._config.every + self._run.config.guard.max_skipped
            if is_far and self._saved_step is not None:  # and that earlier save is complete by now
                self._let_start_go()
            self._saved_step = state.step

    def _finish_save(self) -> None:
        self._run.progress.enter("save")
        self.saver.finish()

    def _let_start_go(self) -> None:
        self._has_start = False
        if self._run.folder:
            with contextlib.suppress(OSError):
                drop_start_copy(self._run.path, and_base=not self._run.base)

    def _start_save(self, state: RunState, has_moments: bool) -> None:
        run, corpus, platform = self._run, self._run.start.corpus, self._backend.platform
        run.progress.enter("save")
        self.saver.start(
            Manifest(
                storage=platform.backend,
                has_moments=has_moments,
                run_id=run.run_id,
                parent=run.start.parent,
                config=recorded_settings(run.config),
                state=copy.deepcopy(state),
                data_fingerprint=corpus.fingerprint,
                tokenizer=corpus.tokenizer,
                eod_id=corpus.eod_id,
                backend=platform.backend,
                kernel=platform.kernel,
                versions=common_versions() | platform.versions,
                files={},
                shard_samples=corpus.shard_samples,
                plugins=loaded_plugins(),
                base=run.base,
                turn_end_id=corpus.turn_end_id,
                planned=run.start.origin.planned_keys,
                teacher=run.teacher.digest if run.teacher else None,
            ),
            self._reference.scores if self._reference else None,
        )

    def _saved(self, path: Path, manifest: Manifest, pause_s: float, total_s: float) -> None:
        self.longest_save_s = max(self.longest_save_s, total_s)
        self._log.event("save", manifest.step, f"saved {path} in {total_s:.2f} s; training paused {pause_s:.2f} s")
        if manifest.has_moments:
            self._log.status(last_checkpoint=manifest.step)
        if not self._warned_of_grace and (warning := warning_of_short_grace(self._log.typical_step_s + total_s)):
            self._log.warn(warning, manifest.step)
            self._warned_of_grace = True


def _windows_between(earlier: RunState, later: RunState, seq_len: int) -> int:
    """By the cursors, since the epochs' last step may be short; by the tokens, if the data has begun again since."""
    by_tokens = (later.tokens - earlier.tokens) // seq_len
    by_cursors = later.cursor.trained(seq_len) - earlier.cursor.trained(seq_len)
    return by_cursors if 0 <= by_cursors <= by_tokens else min(by_tokens, later.cursor.trained(seq_len))

"""Asynchronous, atomic saves. Ranks write into a hidden draft; one rename gives it a checkpoint's name."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from common.causes import Cause, cause_of
from common.checkpoints.catalog import CHECKPOINTS, WEIGHTS_ONLY, checkpoint_name
from common.checkpoints.manifest import (
    CARRIED,
    MOMENTS_PART,
    SOURCE,
    TOKENIZER,
    WEIGHTS,
    Manifest,
    seal_files,
    write_manifest,
)
from common.checkpoints.reference import REFERENCE, ReferenceScores
from common.checkpoints.retention import DRAFT, apply_retention
from common.cluster.peers import AgreedFault, Peers
from common.config.schema import CheckpointConfig
from common.files import link_or_copy, sync
from common.model.parameters import MOMENTS
from common.process import in_background
from common.step.backend import Backend


class SaveFailed(AgreedFault):
    """Raised on every rank."""


class SaveCutOff(SaveFailed, ConnectionError):
    """By the loss of a rank or a link, which is for the watchdog to look into."""


class Saver:
    def __init__(
        self,
        run: Path,
        config: CheckpointConfig,
        backend: Backend,
        peers: Peers,
        source_files: dict[str, bytes],
        on_saved: Callable[[Path, Manifest, float, float], None],
        tokenizer_files: dict[str, bytes],
        carried: Path | None,
    ) -> None:
        """`on_saved` hears the checkpoint, its manifest, and the seconds of the pause and of the whole save."""
        self._run = run
        self._config = config
        self._backend = backend
        self._peers = peers
        self._small_files = {SOURCE: source_files, TOKENIZER: tokenizer_files}
        self._carried = carried
        self._on_saved = on_saved
        self._is_own: dict[Path, bool] = {}  # what retention has learnt of the older checkpoints
        self._background_peers = peers.channel("save")
        self._pending: Future[None] | None = None
        self._draft = self._target = run

    def start(self, manifest: Manifest, reference: ReferenceScores | None = None) -> None:
        """Returns once the state is in host memory. One save is in flight at a time."""
        self.finish()
        started = time.monotonic()
        folder = CHECKPOINTS if manifest.has_moments else WEIGHTS_ONLY
        self._target = self._run / folder / checkpoint_name(manifest.step)
        self._draft = self._target.with_name(DRAFT + self._target.name)
        self._together("a new draft", lambda: None if self._peers.rank else self._open_draft(reference))
        writers: list[Callable[[], None]] = []

        def copy_to_host() -> None:
            writers.append(self._backend.start_save(self._draft / WEIGHTS, ["weights"]))
            if manifest.has_moments:
                writers.append(self._backend.start_save(self._draft / MOMENTS_PART, MOMENTS))

        self._together("the copy to host memory", copy_to_host)
        pause_s = time.monotonic() - started

        def complete() -> None:
            self._commit(manifest, writers)
            self._on_saved(self._target, manifest, pause_s, time.monotonic() - started)

        self._pending = in_background(complete, "save")

    @property
    def failure(self) -> str | None:
        """Of this rank's part. The loop shares it at each step, and passes the result to `check`."""
        return _describe(self._error) if self._error else None

    @property
    def _error(self) -> BaseException | None:
        return self._pending.exception() if self._pending and self._pending.done() else None

    def check(self, failures: list[str | None]) -> None:
        if failed := [rank for rank, failure in enumerate(failures) if failure]:
            if self._peers.rank == 0:
                shutil.rmtree(self._draft, ignore_errors=True)
            is_cut_off = self._error is not None and cause_of(self._error) is Cause.TRANSPORT
            kind = SaveCutOff if any(self._peers.gather("the save's failure", is_cut_off)) else SaveFailed
            raise kind(
                f"saving {self._target} failed on {self._peers.describe(failed)}: {failures[failed[0]]}. Earlier "
                "checkpoints are untouched; free some space or fix the permissions, then run the same command again"
            )

    def finish(self) -> None:
        """Polls, because one rank's failure can leave another's thread waiting for ever."""
        while self._pending:
            reports = self._peers.gather("the save", [self._pending.done(), self.failure])
            self.check([failure for _, failure in reports])
            if all(done for done, _ in reports):
                self._pending = None
            else:
                time.sleep(0.02)

    def _together(self, topic: str, work: Callable[[], None]) -> None:
        try:
            work()
            failure = None
        except (OSError, ValueError, MemoryError) as error:
            failure = _describe(error)
        self.check(self._peers.gather(topic, failure))

    def _open_draft(self, reference: ReferenceScores | None) -> None:
        self._draft.mkdir(parents=True)
        if reference:
            (self._draft / REFERENCE).write_bytes(reference.as_bytes())
        for folder, files in self._small_files.items():
            for name, content in files.items():
                (self._draft / folder).mkdir(exist_ok=True)
                (self._draft / folder / name).write_bytes(content)

    def _commit(self, manifest: Manifest, writers: list[Callable[[], None]]) -> None:
        peers = self._background_peers
        while writers:
            writers.pop(0)()
        if self._carried:
            link_or_copy(self._carried, self._draft / CARRIED)
        peers.gather("written", None)
        parts = peers.gather("sealed", seal_files(self._draft, peers.rank, peers.world))
        if peers.rank == 0:
            manifest = replace(manifest, files={name: entry for part in parts for name, entry in part.items()})
            write_manifest(self._draft, manifest)
            sync(self._draft)
            self._draft.rename(self._target)
            sync(self._target.parent)
            if manifest.has_moments:
                apply_retention(self._run, self._config, manifest, self._is_own)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:600]

"""Everything that a run needs but the backend, checked and agreed between the ranks before the framework starts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from common.checkpoints.catalog import manifest_only, verifier
from common.checkpoints.manifest import Base, Damaged, Manifest, json_digest
from common.checkpoints.tokens import bind_tokenizer
from common.cluster.peers import Peers
from common.cluster.preflight import compare_ranks, load_agreed_plugins, prove_shared_folder
from common.cluster.progress import Progress
from common.config.schema import Config
from common.config.sources import Request
from common.files import claim_numbered_folder
from common.mesh.layout import Layout
from common.ruler.scoring import Tasks
from common.runs.run_folder import RunFolder, recorded_settings
from common.step.backend import Engine
from common.training.questions import RunPrompts, prompts_of, tasks_of
from common.training.start.find import find_origin, named_start
from common.training.start.folder import folder_to_return_to
from common.training.start.frozen import frozen_digests, hold_base
from common.training.start.new_tokens import with_new_tokens
from common.training.start.origin import Origin, Planned
from common.training.start.planned import plan_in_job
from common.training.start.resolve import Start, resolve
from common.training.start.start_copy import keep_carried, keep_start_copy
from common.training.start.teacher import Teacher, open_teacher


@dataclass(frozen=True)
class Run:
    start: Start
    layout: Layout
    peers: Peers
    progress: Progress
    path: Path
    run_id: str
    folder: RunFolder | None  # on rank 0
    base: Base | None
    tasks: Tasks | None
    prompts: RunPrompts | None
    teacher: Teacher | None
    carried: Path | None  # on rank 0: the tensors that every checkpoint holds, and nothing trains
    # Small files for every checkpoint, by name, on rank 0. They are read once, so nothing can swap them later.
    source_files: dict[str, bytes]
    tokenizer_files: dict[str, bytes]
    warnings: tuple[str, ...]

    @property
    def config(self) -> Config:
        return self.start.config

    @property
    def rows_at_once(self) -> int:
        """One micro-batch for each data-parallel rank."""
        return self.layout.dp * self.config.train.micro_batch_size


@contextmanager
def prepare_run(
    request: Request, engine: Engine, peers: Peers, progress: Progress, job_size: int | None, planned: Planned | None
) -> Iterator[Run]:
    """Rank 0 holds the folder's lock meanwhile. A refusal leaves no new folder behind, and changes no old one.

    `planned` is what a plain start has chosen. A launcher's ranks choose here.
    """
    compare_ranks(peers, {"backend": engine.name, **request.settings})
    load_agreed_plugins(peers, request.settings.get("run.plugins", ()), engine.name)
    name = peers.from_first("the run folder", lambda: folder_to_return_to(request, engine.name))
    path = Path(name) if name else None
    warnings: list[str] = []
    with ExitStack() as held:
        folder: RunFolder | None = None

        def lock() -> list[str]:
            """On rank 0. Returns the folder and the run's id."""
            nonlocal folder
            if folder is None:
                folder = RunFolder(path or claim_numbered_folder(), warnings.append)
                held.callback(folder.release)
            folder.require_checkpoints_present()
            return [str(folder.path), folder.status["run_id"]]

        # A folder that exists is locked before it is read. A new one is made only once all has been checked.
        if path and peers.from_first("the run folder", path.is_dir):
            peers.from_first("the lock", lock)
            prove_shared_folder(peers, path)

        origin = _sound_origin(request, path, engine.name, peers, job_size)
        origin = origin.with_planned(planned or (plan_in_job(origin, engine, peers) if job_size else None))
        local_ranks = peers.ranks_on_host if job_size else None
        start = peers.agree("the start", lambda: resolve(origin, engine, job_size, local_ranks))
        start = with_new_tokens(start, peers)
        config, stored = start.config, origin.stored
        warnings += start.warnings
        peers.agree("the folder's config", lambda: folder.require_edits_read(config, request) if folder else None)
        compare_ranks(peers, {"the data's fingerprint": start.corpus.fingerprint, **recorded_settings(config)})

        tasks = peers.agree("the tasks", lambda: tasks_of(config, start.corpus, stored))
        prompts = peers.agree("the prompts", lambda: prompts_of(config, start.corpus, stored))
        compare_ranks(peers, {"the text of eval.prompts": prompts and json_digest(prompts.prompts)})
        read = peers.agree("the starting weights", lambda: start.reader(warnings.append))
        digests = frozen_digests(start, read, peers)
        files = peers.agree("the tokenizer", lambda: ({}, {}) if peers.rank else _small_files(start, warnings.append))
        if stored and origin.kind == "init":
            peers.agree("the weights' values", lambda: stored.require_finite(peers.rank, peers.world))
        teacher = open_teacher(config, start.corpus, stored, origin.resumed, peers, warnings.append)

        name, run_id = peers.from_first("the lock", lock)
        path = Path(name)
        prove_shared_folder(peers, path)
        base = hold_base(start, digests, path, peers)
        start = replace(start, origin=_reading_own_copy(origin, path, peers))
        carried = peers.agree("the carried tensors", lambda: None if peers.rank else _own_carried(start, path))
        layout = Layout.of(config, peers.ranks_per_node)
        if peers.world > 1 and (peers.ranks_per_node or layout.tp) % layout.tp:
            warnings.append(f"parallel.tp={layout.tp} reaches across nodes, which is slow; use one that divides a node")
        yield Run(
            start,
            layout,
            peers,
            progress,
            path,
            run_id,
            folder,
            base,
            tasks,
            prompts,
            teacher,
            carried,
            *files,
            tuple(warnings),
        )


def _sound_origin(request: Request, folder: Path | None, backend: str, peers: Peers, job_size: int | None) -> Origin:
    """The ranks agree on a checkpoint, and share the work of verifying it. Only damage makes them look again."""
    damaged: dict[Path, Damaged] = {}

    def unless_damaged(path: Path, moments: bool) -> Manifest:
        if path in damaged:
            raise damaged[path]
        return manifest_only(path, moments)

    while True:
        origin = peers.agree("the origin", lambda: find_origin(request, folder, backend, job_size, unless_damaged))
        checkpoint = origin.stored.path if origin.stored and origin.stored.manifest else None
        compare_ranks(peers, {"the starting point": checkpoint and checkpoint.name})
        if checkpoint is None:
            return origin
        try:
            verifier(peers)(checkpoint, origin.keeps_moments)
            return origin
        except Damaged as damage:
            damaged[checkpoint] = damage


def _small_files(start: Start, warn: Callable[[str], None]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Those of the source model, and those of the data's tokenizer."""
    stored, corpus = start.origin.stored, start.corpus
    if stored and not stored.manifest:
        stored.require_sound_description()
        for notice in stored.notices:
            warn(notice)
    is_new_data = not (stored and stored.manifest and stored.manifest.data_fingerprint == corpus.fingerprint)
    allow_other = start.config.data.allow_other_tokenizer
    tokenizer = bind_tokenizer(corpus, stored, allow_other, warn if is_new_data else lambda _: None)
    if corpus.by_tokenizer and tokenizer is None:
        warn(f"the shards have lost their copy of tokenizer {corpus.tokenizer}, so checkpoints only name it")
    return stored.source_files() if stored else {}, tokenizer.files() if tokenizer else {}


def _own_carried(start: Start, run: Path) -> Path | None:
    """They are left behind if the run exports as another family, or saves nothing."""
    stored, saves = start.origin.stored, start.config.checkpoint
    is_needed = stored and stored.carries_into(start.config.model) and (saves.every or saves.weights_every)
    return keep_carried(run, stored if is_needed else None)


def _reading_own_copy(origin: Origin, run: Path, peers: Peers) -> Origin:
    stored, asked = origin.stored, named_start(origin.asked)
    if not (stored and asked) or origin.kind == "resume":
        return origin
    copy = Path(peers.from_first("the start's copy", lambda: str(keep_start_copy(run, asked, stored.path))))
    return replace(origin, stored=replace(stored, path=copy), original=origin.source)

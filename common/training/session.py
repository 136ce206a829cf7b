"""One rank's life, from a prepared run to the last save. The callbacks of the loop are listed here."""

import contextlib
import copy
import time
from functools import partial

from common.checkpoints.retention import clear_leftovers, point_at_best, set_aside_after
from common.checkpoints.state import RunState
from common.cluster.peers import AgreedError, AgreedFault
from common.cluster.preflight import compare_ranks
from common.errors import InputError
from common.files import set_aside
from common.mesh.cards import peak_tflops
from common.planning.advice import advice_on_memory
from common.runs.data_order import DATA_ORDER
from common.runs.run_folder import RunFolder
from common.runs.samples import drop_samples
from common.runs.tables import TABLES, last_row
from common.step import loop
from common.step.backend import Backend, Engine, Setup
from common.step.callbacks import Callback, RollBack, Stop
from common.step.choices import objective_of
from common.training.banner import banner_of_run
from common.training.batches import BadData, RunBatches
from common.training.checkpoints import Checkpoints
from common.training.console import Console
from common.training.guards import Guards, UsedAdapters
from common.training.log import Log
from common.training.metrics import Metrics
from common.training.pace import Pace
from common.training.profile_window import ProfileWindow
from common.training.reference import Reference
from common.training.start.fitting import is_timeout_ours
from common.training.start.run import Run
from common.training.stop import StopCheck, StopRequests
from common.training.trackers import Trackers
from common.training.validation import Validation
from common.watchdog.monitor import Watchdog
from common.wording import count_of


def run_session(run: Run, engine: Engine, requests: StopRequests) -> None:
    config, origin, peers = run.config, run.start.origin, run.peers
    console = Console(speaks=peers.rank == 0)
    if reason := peers.from_first("the work that is left", lambda: _nothing_to_train(run)):
        return console.say(f"trained nothing: {reason}")

    def mark_failed(reason: str) -> None:
        console.close()
        if run.folder:
            with contextlib.suppress(OSError):
                run.folder.update_status(state="failed", reason=reason, would_repeat=watchdog.ended_on_purpose)

    trackers = Trackers(console.warn)  # outside the watchdog: a slow upload at the end is no hang
    follows = is_timeout_ours(origin, config)
    watchdog = Watchdog(config.watchdog, run.path, peers, run.progress, engine, mark_failed, follows_steps=follows)
    with trackers, watchdog, advice_on_memory(config, run.layout, engine.name, engine.gpu_bytes):
        backend = _start_backend(run, engine, console)
        log = peers.agree("the run folder", lambda: _open_log(run, backend, console, trackers))
        step, stop = _train(run, backend, log, requests)
        console.close()
        if stop:
            log.status(state="stopped", step=step, reason=stop.reason)
            outlook = (
                "the same command goes on" if config.checkpoint.every else "checkpoint.every=0, so nothing is saved"
            )
            log.event("end", step, f"stopped after {count_of(step, 'step')}, for {stop.reason}; {outlook}")
        else:
            log.status(state="finished", step=step, reason=None)
            log.event("end", step, f"finished {count_of(step, 'step')} in {run.path}")
    backend.close()


def _train(run: Run, backend: Backend, log: Log, requests: StopRequests) -> tuple[int, Stop | None]:
    """Runs the loop, again after each rollback, and saves. Returns the steps done, and why they are not all."""
    config, peers = run.config, run.peers
    state = copy.deepcopy(run.start.state)
    reference = Reference(run, backend, log) if config.data.pairs else None
    batches = RunBatches(run, log, state, reference)
    checkpoints = Checkpoints(run, backend, log, reference)
    stop_check = StopCheck(run, backend, log, checkpoints, requests)
    profile = ProfileWindow(config.profile, run.path, peers.rank, backend, log.console.say)
    validation = Validation(run, backend, log, reference, requests)
    peak = config.run.peak_tflops or peak_tflops(backend.platform.device_name)
    callbacks: list[Callback[RunState]] = [
        batches,
        stop_check,
        Metrics(run, log, peak, lambda: stop_check.memory),
        *([Pace(peers, backend, batches, log.console.warn)] if peers.world > 1 and config.watchdog.timeout_s else []),
        profile,
        *([UsedAdapters()] if config.run.plugins else []),
        Guards(run, backend, log),  # those below never see a step that is rolled back
        validation,
        checkpoints,
    ]

    if reference and (stop := reference.cover(state, run.start.reader(), stop_check.ask)):
        return state.step, stop
    try:
        if run.start.validates_first:
            validation.validate(state)
        stop = stop_check.ask(state)
        while not stop and state.step < config.train.steps:
            outcome = loop.train(config, backend, batches, callbacks, state, state.step, state.rewarmup_anchor)
            if isinstance(outcome, RollBack):
                state, read = checkpoints.roll_back(state, outcome.reason)
                batches.seek(state)
                outcome = stop_check.stop or (reference.cover(state, read, stop_check.ask) if reference else None)
            stop = outcome
    except BadData as error:
        raise AgreedError(f"{error}. {checkpoints.rescue(state)}") from None

    profile.close()
    if failure := peers.from_first("the log", lambda: log.failure):
        raise AgreedFault(f"{failure}. {checkpoints.rescue(state)}")
    checkpoints.save_last(state)
    return state.step, stop if state.step < config.train.steps else None


def _nothing_to_train(run: Run) -> str | None:
    """Asked on rank 0."""
    assert run.folder is not None
    train, status, step = run.config.train, run.folder.status, run.start.state.step
    if run.start.origin.kind != "resume":
        unsaved = status.get("state") == "finished" and status.get("step") == train.steps
        return f"{run.path} holds a finished run without checkpoints; give a new run.dir" if unsaved else None
    if step >= train.steps:
        if status.get("state") != "finished" and step == train.steps:  # killed between its last save and saying so
            run.folder.update_status(state="finished", step=step, reason=None)
        return f"{run.path} has finished its {count_of(step, 'step')}; raise train.steps to go on"
    if train.stop_at is not None and step >= train.stop_at:
        return f"{run.path} is at step {step}, and train.stop_at={train.stop_at}; drop that key to go on"
    return None


def _start_backend(run: Run, engine: Engine, console: Console) -> Backend:
    start = run.start
    earlier_kernel = start.origin.resumed.kernel if start.origin.resumed else None
    setup = Setup(
        run.config, objective_of(run.config), run.layout, run.peers, run.progress, console.warn, earlier_kernel
    )
    backend = engine.start(setup)
    compare_ranks(run.peers, {"run.device": backend.platform.device, **backend.platform.versions})
    console.say(banner_of_run(run, engine.name, backend.platform))
    run.progress.enter("load")
    started = time.monotonic()
    run.peers.agree("the load", lambda: backend.load(start.reader(), start.state.adam_steps))
    if backend.teacher and run.teacher:
        run.peers.agree("the teacher's load", partial(backend.teacher.load, run.teacher.read, 0))
    console.say(f"state loaded in {time.monotonic() - started:.2f} s")
    return backend


def _open_log(run: Run, backend: Backend, console: Console, trackers: Trackers) -> Log:
    """The first changes to the folder, made only now that the run is sure to start."""
    start, step = run.start, run.start.state.step
    facts = {"parent": start.parent, "backend": backend.platform.backend}
    warnings = list(run.warnings)
    if run.folder:
        try:
            warnings += _tidy_folder(run, run.folder)
        except OSError as error:
            raise InputError(run.folder.explain(error)) from None
        trackers.start(run.config, run.path, run.run_id, facts)
    log = Log(console, run.folder, trackers)
    log.rewind(step)
    log.status(state="running", step=step, reason=None, would_repeat=None, **facts)
    for warning in warnings:
        log.warn(warning)
    log.event(start.origin.kind, step, f"training from step {step}")
    return log


def _tidy_folder(run: Run, folder: RunFolder) -> list[str]:
    """Returns warnings of what was set aside."""
    state, resumes = run.start.state, run.start.origin.kind == "resume"
    clear_leftovers(run.path)
    warnings = [f"set aside {path}" for path in set_aside_after(run.path, state.step if resumes else -1, "damaged")]
    point_at_best(run.path, state.best_step)
    if not resumes:
        for table in (run.path / name for name in TABLES):
            if table.exists() and (last_row(table) or "state" not in folder.status):
                warnings.append(f"no checkpoint to go on from; kept {set_aside(table, f'earlier_{table.name}')}")
        drop_samples(run.path, 0, keep_as="earlier")
        (run.path / DATA_ORDER).unlink(missing_ok=True)
    folder.write_config(run.config)
    return warnings

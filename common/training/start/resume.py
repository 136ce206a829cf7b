"""Carries a saved `RunState` over to this start's settings: the data's position and the schedule's anchor."""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import replace

from common.checkpoints.manifest import Manifest
from common.checkpoints.state import RunState
from common.config.checks import check_schedule
from common.config.keys import show
from common.config.schedule import learning_rate, stretches_of
from common.config.schema import Config
from common.data.loader import Cursor, carry_cursor, windows_of_epochs
from common.data.sources import Corpus
from common.data.validation import validation_keys, window_budget
from common.errors import InputError
from common.plugins import changed_plugins
from common.training.start.origin import Origin
from common.wording import count_of

_RATES_COMPARED = 2000


def starting_state(origin: Origin, config: Config, corpus: Corpus, warn: Callable[[str], None]) -> RunState:
    _require_phases_in_reach(origin, config)
    if not (manifest := origin.continued):
        if config.schedule.rewarmup_steps:
            raise InputError(
                "schedule.rewarmup_steps applies to a resume, and this run starts at step 0; "
                "give checkpoint.resume_from, or use schedule.warmup_steps"
            )
        return RunState()
    _require_same_optimizer(origin, manifest, config)
    state = copy.deepcopy(manifest.state)
    state.cursor = _cursor(origin, manifest, config, corpus, warn)
    state.rewarmup_anchor = _anchor(origin, manifest, config)
    _compare_past_rates(manifest, config, warn)
    if origin.kind == "resume":
        _compare_validation(manifest.saved_config(), config, state, warn)
    _compare_plugins(origin, manifest, warn)
    if origin.kind == "branch":
        if state.step >= config.train.steps:
            key = "train.epochs" if config.train.epochs else "train.steps"
            raise InputError(
                f"checkpoint.resume_from is at step {state.step}, so {key}={config.train.epochs or config.train.steps} "
                f"leaves nothing to train; raise {key}"
            )
        state.best_step = state.best_val_loss = state.best_on = None
        state.former_bests = []
        state.rollbacks = 0
    if not origin.keeps_moments:
        warn("checkpoint.reset_optimizer: the optimizer starts from zero moments; expect the loss to jump")
        state.adam_steps = 0
    if state.cursor != manifest.state.cursor or attends_differently(manifest.saved_config(), config):
        state.recent_losses = []  # a jump is expected
    return state


def _require_phases_in_reach(origin: Origin, config: Config) -> None:
    """A stored run that began with such a phase goes on."""
    train = config.train
    late = [phase for phase in train.phases if phase["step"] >= train.steps]
    if origin.kind == "resume":
        late = [phase for phase in late if phase not in origin.inherited.get("train.phases", ())]
    if late:
        raise InputError(
            f"train.phases has step {late[0]['step']}, which a run of {count_of(train.steps, 'step')} never reaches; "
            "move that phase, or drop it"
        )


def _compare_plugins(origin: Origin, manifest: Manifest, warn: Callable[[str], None]) -> None:
    """One run computes one thing from its first step to its last. A branch is another run."""
    before = {plugin.name for plugin in manifest.plugins}
    for name in changed_plugins(manifest.plugins):
        change = f"the plugin {name} {'has changed' if name in before else 'is new'} since step {manifest.step}"
        if origin.kind == "branch":
            warn(change)
            continue
        raise InputError(
            f"{change}; {'restore it' if name in before else 'drop it'}, or train with it in a branch: "
            f"--checkpoint.resume_from={origin.source} and a new run.dir"
        )


def attends_differently(before: Config, now: Config) -> bool:
    return (before.rope, before.model.windows) != (now.rope, now.model.windows)


def with_steps_of_epochs(origin: Origin, config: Config, corpus: Corpus) -> Config:
    """Epochs count from where the data began, and leave out what a rollback undid."""
    epochs = config.train.epochs
    if epochs is None:
        return config
    step, cursor = 0, Cursor()
    if manifest := origin.continued:
        step, cursor = manifest.step, _cursor(origin, manifest, config, corpus, lambda _: None)
    an_epoch = windows_of_epochs(corpus, config.data, 1)
    config = origin.leeway.apply(config, an_epoch)
    left = windows_of_epochs(corpus, config.data, epochs) - cursor.trained(config.data.seq_len)
    for stretch in stretches_of(config, step, sys.maxsize):
        rows = stretch.batch_tokens // config.data.seq_len
        steps = max(1, stretch.first + math.ceil(left / rows))
        if steps <= stretch.stop:
            break
        left -= (stretch.stop - stretch.first) * rows
    config = origin.leeway.apply(replace(config, train=replace(config.train, steps=steps)), an_epoch)
    try:
        check_schedule(config.schedule, steps)
    except InputError as error:
        raise InputError(f"train.epochs={epochs:g} comes to {count_of(steps, 'step')}, and {error}") from None
    return config


def _cursor(origin: Origin, manifest: Manifest, config: Config, corpus: Corpus, warn: Callable[[str], None]) -> Cursor:
    before, cursor = manifest.saved_config(), manifest.state.cursor
    replaced = corpus.replaced_shard(manifest.shard_samples)
    same_data = corpus.fingerprint_under(before.data.weights) == manifest.data_fingerprint and not replaced
    # A requeued job repeats the command that has already restarted this data.
    restarted = (
        origin.kind == "resume" and before.data.restart and (same_data or before.data.train == config.data.train)
    )
    if config.data.restart and not restarted:
        warn(f"data.restart: step {manifest.step} reads the data from its beginning")
        return Cursor()
    if not same_data:
        remedy = (
            "branch with checkpoint.resume_from and --data.restart" if config.data.restart else "add --data.restart"
        )
        sign = f"its fingerprint is {corpus.fingerprint}, not {manifest.data_fingerprint}"
        raise InputError(
            f"data.train={', '.join(config.data.train)} is not the data that step {manifest.step} was reading: "
            f"{f'{replaced} has another fingerprint' if replaced else sign}. Restore the data, or {remedy} to "
            "start the new data at its beginning with these weights and moments"
        )
    cursor, notice = carry_cursor(corpus, cursor, before.data, before.run.seed, config.data, config.run.seed)
    if notice:
        warn(notice)
    if before.data.weights != config.data.weights:
        in_force = stretches_of(config, manifest.step, manifest.step + 1)[0].weights
        overruled = "" if in_force == config.data.weights else f", but train.phases keeps {show(in_force)} in force"
        warn(f"data.weights changed{overruled}; every source goes on from where it was")
    return cursor


def _require_same_optimizer(origin: Origin, manifest: Manifest, config: Config) -> None:
    before = manifest.saved_config().optim.kind
    if before != config.optim.kind and origin.keeps_moments:
        raise InputError(
            f"optim.kind={config.optim.kind} cannot use the state of {before}; drop that key, or branch with "
            "checkpoint.resume_from, checkpoint.reset_optimizer and a new run.dir"
        )


def _anchor(origin: Origin, manifest: Manifest, config: Config) -> int | None:
    length, steps, anchor = config.schedule.rewarmup_steps, config.train.steps, manifest.state.rewarmup_anchor
    if not length:
        return None
    if anchor is None or (origin.kind == "branch" and origin.asked.get("schedule.rewarmup_steps")):
        anchor = manifest.step
    if anchor + length > steps:
        shorter = f", or --schedule.rewarmup_steps={(steps - anchor) // 2}" if steps - anchor > 1 else ""
        raise InputError(
            f"schedule.rewarmup_steps={length} from step {anchor} runs past train.steps={steps}; "
            f"try --train.steps={anchor + 2 * length}{shorter}"
        )
    return anchor


def _compare_validation(before: Config, now: Config, state: RunState, warn: Callable[[str], None]) -> None:
    then, tokens = (window_budget(config) * config.data.seq_len for config in (before, now))
    if then != tokens and (now.data.val or now.data.val_fraction):
        warn(
            f"validation now takes {tokens:,} tokens; --eval.tokens={then} keeps its losses comparable with the earlier"
        )
    is_same = then == tokens and validation_keys(before.data) == validation_keys(now.data)
    if state.best_on is None and not is_same:  # a best of format 2 has no digest
        state.best_on = "other text"


def _compare_past_rates(manifest: Manifest, config: Config, warn: Callable[[str], None]) -> None:
    """On an even sample of the past steps, so that a resume takes the same time at any step."""
    past, anchor = min(manifest.step, config.train.steps), manifest.state.rewarmup_anchor
    configs = (manifest.saved_config(), config)
    for step in sorted({index * (past - 1) // _RATES_COMPARED for index in range(_RATES_COMPARED + 1)} if past else ()):
        then, now = (
            learning_rate(c.schedule, c.train.steps, step, anchor if c.schedule.rewarmup_steps else None)
            for c in configs
        )
        if abs(then - now) > 1e-9 * then:
            warn(
                f"the schedule has changed for past steps: step {step} ran at lr {then:.4g} and would now get {now:.4g}"
            )
            return

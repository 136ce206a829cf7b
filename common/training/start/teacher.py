"""The teacher of a distillation: its shape for the config, and its weights once they are seen to fit the student."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.checkpoints.catalog import manifest_only
from common.checkpoints.manifest import Manifest
from common.checkpoints.stored import Stored, open_weights, shared_digest
from common.checkpoints.tokens import tokenizer_name
from common.checkpoints.trained import Trained, require_newest
from common.cluster.peers import AgreedError, Peers
from common.config.build import assemble
from common.config.keys import Settings, settings_of, show
from common.config.models import FREE_OF_THE_WEIGHTS, shared_ids, teacher_of
from common.config.schema import Config, RopeConfig, Table
from common.data.sources import Corpus
from common.data.tokenizer import Tokenizer, load_tokenizer
from common.errors import InputError
from common.files import user_path
from common.model.parameters import Kind, Parameter, StateReader
from common.model.table import parameters
from common.plugins import loaded_plugins

TEACHER = "distill.teacher"
OF_THE_TEACHER = ("distill.model", "distill.rope", "distill.plugins")


@dataclass(frozen=True)
class Teacher:
    read: StateReader
    digest: str  # of its weights


def described_teacher(settings: Settings, may_be_absent: bool) -> Settings:
    """`OF_THE_TEACHER`, under what the settings say of them. A plan can do with `distill.model` alone."""
    name = settings[TEACHER]
    if may_be_absent and settings.get("distill.model") and not user_path(name).exists():
        return {}
    stored = _open(name, with_arrays=not may_be_absent)  # only its arrays tell whether a tied head is its own
    stored.require_plugins(settings.get("run.plugins", ()), weights_only=True)
    own = {key: value for key, value in settings_of(assemble(stored.settings)).items() if value is not None}
    takes_plugins = settings.get("distill.plugins") or not all(plugin.only_loss for plugin in stored.plugins)
    described: Settings = {"distill.plugins": takes_plugins}
    in_force: Settings = {}  # the same, as keys of `model` and `rope`
    for section in ("model", "rope"):
        table = {key.partition(".")[2]: value for key, value in own.items() if key.startswith(f"{section}.")}
        table |= settings.get(f"distill.{section}") or {}
        described[f"distill.{section}"] = Table(table)
        in_force |= {f"{section}.{key}": value for key, value in table.items()}
    for key, value in described["distill.model"].items():
        if f"model.{key}" not in FREE_OF_THE_WEIGHTS and value != own.get(f"model.{key}"):
            raise InputError(
                f"distill.model has {key}={show(value)}, but the weights of {TEACHER}={name} have "
                f"{show(own.get(f'model.{key}'))}; give --distill.model=auto --distill.rope=auto"
            )
    stored.require_same_rope_tables(in_force)
    return described


def open_teacher(
    config: Config,
    corpus: Corpus,
    student: Stored | None,
    resumed: Manifest | None,
    peers: Peers,
    warn: Callable[[str], None],
) -> Teacher | None:
    """Every rank calls it, and they share the work of checking the files."""
    name, its_config = config.distill.teacher, teacher_of(config)
    if not (name and its_config):
        return None
    stored = peers.agree("the teacher", lambda: _open(name, with_arrays=True))
    peers.agree("the teacher's tokenizer", lambda: _require_same_ids(config, corpus, student, stored, warn))
    _warn_beyond_its_context(config, stored, warn)
    _require_its_own_plugins(name, stored)
    own = Trained(stored, takes_plugins=config.distill.plugins).weights(peers)
    read = _with_rows_of_student(own, stored.model.vocab_size)
    digest = shared_digest(read, parameters(its_config.model), peers)
    if resumed and resumed.teacher not in (None, digest):
        raise AgreedError(
            f"{TEACHER}={name} is not the model that step {resumed.step} learnt from; restore it, or change "
            "the teacher in a branch: checkpoint.resume_from and a new run.dir"
        )
    return Teacher(read, digest)


def _open(name: str, with_arrays: bool) -> Stored:
    stored = open_weights(name, TEACHER, manifest_only, with_arrays)
    require_newest(stored.passed_over, f"--{TEACHER}={stored.path}")
    return stored


def _require_its_own_plugins(name: str, teacher: Stored) -> None:
    """All plugins apply to a teacher, or none."""
    own, loaded = ({one.name for one in some if not one.only_loss} for some in (teacher.plugins, loaded_plugins()))
    if own and loaded - own:
        raise AgreedError(
            f"{TEACHER}={name} needs the plugin {min(own)}, and {min(loaded - own)} would change it too; "
            "drop that one, or give a teacher that was trained with both or with neither"
        )


def _with_rows_of_student(read: StateReader, vocab_size: int) -> StateReader:
    """The teacher's embedding and head are cut to the student's vocabulary, or filled up with zeros."""

    def resized(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        if parameter.name not in ("embed", "head"):
            return read(kind, parameter, start, stop)
        size = vocab_size * parameter.shape[1]
        values = read(kind, parameter, start, min(stop, size)) if start < size else np.zeros(0, np.float32)
        return np.pad(values, (0, stop - start - len(values)))

    return resized


def _require_same_ids(
    config: Config, corpus: Corpus, student: Stored | None, teacher: Stored, warn: Callable[[str], None]
) -> None:
    """Added tokens that the data does not use may differ, as they do between a base model and its chat model."""
    given, ids = f"{TEACHER}={config.distill.teacher}", shared_ids(config)
    for shards in corpus.by_tokenizer:
        for path, origin, _ in shards.shards:
            if (origin.rows_needed or 0) > ids:
                raise InputError(
                    f"{path} needs more than the {ids:,} ids of {given}; give one with the data's tokenizer"
                )
    ours, theirs = corpus.own_tokenizer() or _tokenizer_of(student), _tokenizer_of(teacher)
    if not (ours and theirs):
        unknown = "the student's" if theirs else "the teacher's"
        return warn(f"{unknown} tokenizer is not known; make sure that the ids of {given} mean the student's tokens")
    our_tokens, their_tokens = ours.vocabulary(), theirs.vocabulary()
    ordinary = (number for number in range(ids) if ours.is_ordinary(number) or theirs.is_ordinary(number))
    shared = (number for number in ordinary if number in our_tokens and number in their_tokens)
    clashes = (
        f"id {number} stands for {our_tokens[number][:80]!r}, which it reads as {their_tokens[number][:80]!r}"
        for number in shared
        if our_tokens[number] != their_tokens[number]
    )
    if clash := next(clashes, None) or corpus.clash_with(theirs):
        raise InputError(f"{given} has another tokenizer: {clash}. Give a teacher that shares the student's tokenizer")


def _tokenizer_of(stored: Stored | None) -> Tokenizer | None:
    name = stored and tokenizer_name(stored)
    return load_tokenizer(name, "the model's tokenizer") if name else None


def _warn_beyond_its_context(config: Config, teacher: Stored, warn: Callable[[str], None]) -> None:
    context, taught = Trained(teacher).context, min(config.data.seq_len, config.distill.context or sys.maxsize)
    is_stretched = assemble(teacher.settings).rope != RopeConfig(**(config.distill.rope or Table()))
    if context and context < taught and not is_stretched:
        warn(
            f"the teacher was trained on {context:,} tokens, and would teach up to {taught:,}; "
            f"unless the documents are that short, give --distill.context={context}"
        )

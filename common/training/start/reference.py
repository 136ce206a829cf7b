"""Which model is the reference of preference tuning, what is known of it, and how to read it again."""

from dataclasses import replace
from pathlib import Path

from common.checkpoints.catalog import manifest_only
from common.checkpoints.manifest import json_digest
from common.checkpoints.reference import REFERENCE, ReferenceModel, ReferenceScores
from common.checkpoints.stored import model_settings, open_weights, shared_digest
from common.cluster.peers import AgreedError, Peers
from common.config.keys import KEYS, settings_of
from common.config.schema import Config
from common.errors import InputError
from common.hub import is_hub_name
from common.model.parameters import StateReader
from common.model.table import parameters
from common.plugins import loaded_plugins
from common.runs.run_folder import read_status
from common.training.start.resolve import Start

_NOT_ARITHMETIC = ("model.family", "model.init_std", "model.init_depth_scaling")


def has_earlier_reference(start: Start) -> bool:
    """Whether this goes on with a run on pairs. Otherwise the weights that it starts from are the reference."""
    return bool(start.origin.continued and REFERENCE in start.origin.continued.files)


def may_vanish(start: Start) -> bool:
    """Whether a new reference is the checkpoint of a run that goes on, whose retention will remove it."""
    origin = start.origin
    if has_earlier_reference(start):
        return False
    is_live = origin.original and read_status(origin.original.parent.parent).get("state") != "finished"
    return origin.kind == "resume" or bool(is_live)


def known_scores(start: Start, run: Path, peers: Peers) -> ReferenceScores:
    """The checkpoint's, and what an earlier start in this folder has scored since with the same model."""
    origin, config = start.origin, start.config
    if origin.stored and has_earlier_reference(start):
        path = origin.stored.path / REFERENCE
        scores = peers.agree("the reference's scores", lambda: _required(path))
    else:
        digest = _digest(start.reader(), config, peers)
        scores = ReferenceScores(ReferenceModel(start.source_name, not origin.continued, config.run.seed, digest))
    more = ReferenceScores.read(run / REFERENCE)
    is_seen_alike = len(set(peers.gather("the folder's scores", more and more.checksum()))) == 1
    if more and is_seen_alike and more.model.digest == scores.model.digest:
        return scores.with_more(more.keys, more.losses)
    return scores


def _required(path: Path) -> ReferenceScores:
    if not (scores := ReferenceScores.read(path)):
        raise InputError(f"{path} is cut or altered; restore it")
    return scores


def reference_weights(start: Start, model: ReferenceModel, peers: Peers) -> StateReader:
    """Every rank calls it."""
    need = "this run needs its reference model, as it began, to score pairs that it has not met"
    remedy = "or go on with the earlier data, seed and steps"
    try:
        read = peers.agree("the reference", lambda: _reader(start, model))
    except InputError as error:
        raise AgreedError(f"{need}: {error}. Give its new place as checkpoint.base, {remedy}") from None
    if _digest(read, start.config, peers) != model.digest:
        raise AgreedError(
            f"{need}, but {model.source}, lora.init_from, the plugins or the keys of `model` and `rope` have changed; "
            f"restore them, {remedy}"
        )
    return read


def _reader(start: Start, model: ReferenceModel) -> StateReader:
    config, now = start.config, start.origin.stored
    stored = None
    if name := model.source:
        if not (Path(name).exists() or is_hub_name(name)):
            name = config.checkpoint.base or (now and now.base_name()) or name
        stored = open_weights(name, "the reference", manifest_only)
        stored = stored if name == config.checkpoint.base else replace(stored, base_at=config.checkpoint.base)
    origin = replace(start.origin, stored=stored, kind="init" if model.is_initial else "branch")
    origin = replace(origin, asked=origin.asked | {"checkpoint.reset_optimizer": True})
    return replace(start, origin=origin, config=replace(config, run=replace(config.run, seed=model.seed))).reader()


def _digest(read: StateReader, config: Config, peers: Peers) -> str:
    """A key at its default is left out, so that the digest outlives a release that adds one."""
    of_model = model_settings(settings_of(config))
    keys = {name: x for name, x in of_model.items() if x != KEYS[name].default and name not in _NOT_ARITHMETIC}
    plugins = [plugin.sha256 for plugin in loaded_plugins()]
    return json_digest([shared_digest(read, parameters(config.model), peers), keys, plugins])

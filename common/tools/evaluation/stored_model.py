"""A stored model that is only scored: the keys that apply to it, its config, and its backend."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from common.checkpoints.trained import CHANGED_PLUGINS_HELP, SOURCE_HELP, TOKENIZER_HELP, Trained
from common.config.build import assemble
from common.config.flags import ToolParser
from common.config.keys import Settings
from common.config.schema import Config, DataConfig
from common.config.sources import overlay
from common.errors import InputError
from common.step.backend import Backend, Engine, Setup
from common.training.start.defaults import following_the_data

PRECISION_KEYS = ("precision.compute", "precision.bf16_layers", "precision.fp8_layers")
TEXT_KEYS = (
    "data.val",
    "data.bin_dtype",
    "data.seq_len",
    "data.document_mask",
    "data.eod_id",
    "data.boundaries",
    "data.packing",
    "data.too_long",
)
KEYS_THAT_APPLY = (
    "run.device",
    "run.seed",
    "run.plugins",
    "rope.",
    *TEXT_KEYS,
    "checkpoint.base",
    "data.allow_other_tokenizer",
    "data.share_prompts",
    "train.micro_batch_size",
    "parallel.dp",
    "parallel.cp",
    "parallel.tp",
    "parallel.pp",
    "parallel.ep",
    "parallel.all_to_all_size",
    "parallel.load_balance",
    "parallel.shard",
    *PRECISION_KEYS,
    "speed.attention",
    "speed.deterministic",
    "speed.compile",
    "speed.mlp_chunk_tokens",
    "speed.loss_chunk_tokens",
    "eval.batches",
    "eval.tokens",
    "eval.position_bins",
    "watchdog.timeout_s",
)
_FROM_THE_RUN = ("data.", "eval.", "train.global_batch_tokens", *PRECISION_KEYS)
_BUDGETS = ("eval.batches", "eval.tokens")


def add_model_flags(parser: ToolParser) -> None:
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    parser.flag("--tokenizer", help=TOKENIZER_HELP)
    parser.flag("--allow_changed_plugins", bool, help=CHANGED_PLUGINS_HELP)


def open_model(
    options: argparse.Namespace, asked: Settings, lengths: Sequence[int] | None = None
) -> tuple[Trained, Config]:
    trained = Trained.open(options.source, asked.get("checkpoint.base"), options.allow_changed_plugins)
    return trained, assemble(overlay(_inherited(trained, asked, lengths), trained.settings(asked)))


def without_steps(config: Config) -> Config:
    """No step is taken, so no mesh is refused for the size of one."""
    return replace(config, train=replace(config.train, global_batch_tokens=0))


def longest_text(trained: Trained, config: Config, asked: Settings) -> int:
    """For texts that come in any length: all that the model reads, unless the user gives `data.seq_len`."""
    return max(config.data.seq_len, 0 if "data.seq_len" in asked else trained.reach(config.rope) or 0)


def start_frozen(engine: Engine, setup: Setup) -> Backend:
    """With a step of one micro-batch. Every weight is frozen, so it keeps no master copy, gradient or moment."""
    config = setup.config
    step_tokens = setup.layout.dp * config.train.micro_batch_size * config.data.seq_len
    model, train = replace(config.model, freeze=("*",)), replace(config.train, global_batch_tokens=step_tokens)
    return engine.start(replace(setup, config=replace(config, model=model, train=train)))


def _inherited(trained: Trained, asked: Settings, lengths: Sequence[int] | None) -> Settings:
    manifest = trained.stored.manifest
    settings = {"data.seq_len": min(DataConfig.seq_len, trained.context or DataConfig.seq_len)}
    if manifest:
        settings |= {name: value for name, value in manifest.config.items() if name.startswith(_FROM_THE_RUN)}
        settings.pop("data.allow_other_tokenizer", None)
    if asked.keys() & set(_BUDGETS):  # either replaces both of the run's
        settings = {name: value for name, value in settings.items() if name not in _BUDGETS}
    if "data.val" in asked:
        settings["data.val_fraction"] = 0
        settings |= following_the_data(asked["data.val"], overlay(settings, trained.stored.settings, asked))
    elif "data.val_fraction" in asked:
        if not manifest:
            raise InputError("data.val_fraction cuts from a run's training data, and this is no run; give --data.val")
        del settings["data.val"]
    settings["data.seq_len"] = max([settings["data.seq_len"], *(lengths or ())])
    return settings

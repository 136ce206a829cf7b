"""What the command line of `evaluate` asks for, settled and checked before any rank starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.checkpoints.tokens import bind_tokenizer
from common.checkpoints.trained import SOURCE_HELP, TOKENIZER_HELP, Trained
from common.config.build import assemble
from common.config.keys import Settings
from common.config.schema import Config, DataConfig
from common.config.sources import overlay
from common.config.tool_flags import ToolParser
from common.data.corpus import Corpus, holds_conversations, open_validation
from common.data.validation import window_budget
from common.errors import InputError
from common.evaluation.passkey import Prompts, draw_keys

KEYS_THAT_APPLY = (
    "run.device",
    "run.seed",
    "run.plugins",
    "rope.",
    "data.val",
    "data.bin_dtype",
    "data.seq_len",
    "data.document_mask",
    "data.eod_id",
    "data.boundaries",
    "data.packing",
    "data.too_long",
    "checkpoint.base",
    "data.allow_other_tokenizer",
    "train.micro_batch_size",
    "parallel.dp",
    "parallel.cp",
    "parallel.tp",
    "parallel.ep",
    "parallel.all_to_all_size",
    "parallel.load_balance",
    "parallel.shard",
    "precision.compute",
    "precision.bf16_layers",
    "precision.fp8_layers",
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
_FROM_THE_RUN = (
    "data.",
    "eval.",
    "train.global_batch_tokens",
    "precision.compute",
    "precision.bf16_layers",
    "precision.fp8_layers",
)
_ABOUT = """Score a stored model: loss, perplexity and loss by position on data.val, and passkey retrieval.
A checkpoint brings its own data, length, RoPE and precision; flags override them."""


@dataclass(frozen=True)
class Passkey:
    prompts: Prompts
    lengths: list[int]
    depths: list[float]
    keys: list[int]


@dataclass(frozen=True)
class Evaluation:
    trained: Trained
    config: Config
    corpus: Corpus | None
    windows: int
    passkey: Passkey | None
    out: Path | None


def parse_evaluation(program: str, arguments: Sequence[str]) -> Evaluation:
    options, asked = _parser(program).parse(arguments)
    trained = Trained.open(options.source, asked.get("checkpoint.base"))
    config = assemble(overlay(_inherited(trained, asked, options.lengths), trained.settings(asked)))
    corpus = _open_data(trained, config) if config.data.val or config.data.val_fraction else None
    wants_passkey = options.passkey or any(x is not None for x in (options.lengths, options.depths, options.trials))
    passkey = _passkey(trained, config, options) if wants_passkey else None
    if not (corpus or passkey):
        raise InputError(f"there is nothing to score {options.source} on; give --data.val=SHARDS, or --passkey")
    windows = options.windows or window_budget(config)
    # No step is taken, so no mesh is refused for the size of one.
    config = replace(config, train=replace(config.train, global_batch_tokens=0))
    return Evaluation(trained, config, corpus, windows, passkey, options.out)


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, _ABOUT, KEYS_THAT_APPLY)
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    parser.flag("--out", Path, help="a new folder; by default the next number under results/evaluate")
    parser.flag("--windows", int, help="of data.val; by default, as in training", at_least=1)
    parser.flag("--passkey", bool, help="also test retrieval; each of the next three implies it")
    parser.flag("--lengths", int, help="such as 1024,4096", is_list=True, at_least=1, at_most=2**26)
    parser.flag("--depths", float, help="0,0.25,0.5,0.75,1", is_list=True, at_least=0, at_most=1)
    parser.flag("--trials", int, help="keys for each length and depth", at_least=1, at_most=10_000)
    parser.flag("--tokenizer", help=TOKENIZER_HELP)
    return parser


def _inherited(trained: Trained, asked: Settings, lengths: Sequence[int] | None) -> Settings:
    manifest = trained.stored.manifest
    settings = {"data.seq_len": min(DataConfig.seq_len, trained.context or DataConfig.seq_len)}
    if manifest:
        settings |= {name: value for name, value in manifest.config.items() if name.startswith(_FROM_THE_RUN)}
        settings.pop("data.allow_other_tokenizer", None)
    if "data.val" in asked:
        settings["data.val_fraction"] = 0
        if holds_conversations(asked["data.val"]):
            settings["data.document_mask"] = True
    elif "data.val_fraction" in asked:
        if not manifest:
            raise InputError("data.val_fraction cuts from a run's training data, and this is no run; give --data.val")
        del settings["data.val"]
    settings["data.seq_len"] = max([settings["data.seq_len"], *(lengths or ())])
    return settings


def _open_data(trained: Trained, config: Config) -> Corpus:
    corpus, warnings = open_validation(config.data, config.model.vocab_size), list[str]()
    bind_tokenizer(corpus, trained.stored, config.data.allow_other_tokenizer, warnings.append)
    return replace(corpus, warnings=(*corpus.warnings, *(f"warning: {text}" for text in warnings)))


def _passkey(trained: Trained, config: Config, options: argparse.Namespace) -> Passkey:
    prompts, seq_len = Prompts(trained.tokenizer(options.tokenizer)), config.data.seq_len
    keys = draw_keys(config.run.seed, options.trials or 4)
    shortest = max(map(prompts.shortest, keys))
    lengths = sorted(
        set(options.lengths or [n for part in (8, 4, 2) if (n := seq_len // part) >= shortest] + [seq_len])
    )
    if lengths[0] < shortest:
        raise InputError(
            f"a passkey prompt takes {shortest} tokens with this tokenizer, so a length of {lengths[0]} is too short; "
            f"try --lengths={1 << shortest.bit_length()}"
        )
    if lengths[-1] > seq_len:
        raise InputError(f"--lengths has {lengths[-1]}, which is past data.seq_len={seq_len}; drop that key")
    return Passkey(prompts, lengths, sorted(set(options.depths or (0.0, 0.25, 0.5, 0.75, 1.0))), keys)

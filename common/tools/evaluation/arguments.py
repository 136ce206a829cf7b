"""What the command line of `evaluate` asks for, settled and checked before any rank starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.checkpoints.tokens import bind_tokenizer, end_tokens
from common.checkpoints.trained import CHANGED_PLUGINS_HELP, SOURCE_HELP, TOKENIZER_HELP, Trained
from common.config.build import assemble
from common.config.flags import ToolParser
from common.config.keys import Settings
from common.config.schema import Config, DataConfig
from common.config.sources import overlay
from common.data.corpus import open_validation
from common.data.sources import Corpus
from common.data.validation import window_budget
from common.errors import InputError
from common.plugins import plugin_name
from common.ruler.prompts import Prompts, chosen_tasks, read_haystack, trials_of
from common.ruler.tasks import TASKS
from common.tools.evaluation.passkey import Passkeys, draw_keys, shortest_prompt
from common.tools.evaluation.tasks import Tasks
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
_USUAL_TRIALS = 50
_BUDGETS = ("eval.batches", "eval.tokens")
_ABOUT = """Score a stored model: loss and loss by position on data.val, long-context tasks, and passkey retrieval.
A checkpoint brings its own data, length, RoPE and precision; flags override them."""


@dataclass(frozen=True)
class Evaluation:
    trained: Trained
    config: Config
    corpus: Corpus | None
    windows: int
    passkeys: Passkeys | None
    tasks: Tasks | None
    out: Path | None


def parse_evaluation(program: str, arguments: Sequence[str]) -> Evaluation:
    options, asked = _parser(program).parse(arguments)
    trained = Trained.open(options.source, asked.get("checkpoint.base"), options.allow_changed_plugins)
    config = assemble(overlay(_inherited(trained, asked, options.lengths), trained.settings(asked)))
    is_sized = options.lengths is not None or options.trials is not None
    wants_passkeys = options.passkey or options.depths is not None or (is_sized and not options.tasks)
    has_data = config.data.val or config.data.val_fraction
    if options.tasks and not {"data.val", "data.val_fraction"} & asked.keys():
        has_data = False
    if has_data or wants_passkeys:
        _require_loss_plugins(trained, config.run.plugins)
    corpus = _open_data(trained, config) if has_data else None
    passkeys = _passkeys(trained, config, options) if wants_passkeys else None
    tasks = _tasks(trained, config, options) if options.tasks else None
    if not (corpus or passkeys or tasks):
        raise InputError(f"there is nothing to score {options.source} on; give --data.val=SHARDS, --tasks or --passkey")
    if not tasks and (options.chat or options.haystack):
        raise InputError("--chat and --haystack apply to --tasks; add --tasks=all")
    if not (corpus or passkeys):  # the tasks pad each length as the mesh needs
        length = config.data.seq_len + -config.data.seq_len % (2 * config.parallel.cp * config.parallel.tp)
        config = replace(config, data=replace(config.data, seq_len=length, document_mask=False, pairs=False))
    windows = options.windows or window_budget(config)
    # No step is taken, so no mesh is refused for the size of one.
    config = replace(config, train=replace(config.train, global_batch_tokens=0))
    return Evaluation(trained, config, corpus, windows, passkeys, tasks, options.out)


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, _ABOUT, KEYS_THAT_APPLY)
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    parser.flag("--out", Path, help="a new folder, or one to add to; by default under results/evaluate")
    parser.flag("--windows", int, help="of data.val; by default, as in training", at_least=1)
    parser.flag("--tasks", help=f"all, or some of {','.join(TASKS)}. The same command goes on where it stopped")
    parser.flag("--haystack", help="a text file to hide needles in, which five of the tasks need", metavar="FILE")
    parser.flag("--chat", bool, help="put the tasks through the chat template")
    parser.flag("--passkey", bool, help="test retrieval; without --tasks, each of the next three implies it")
    parser.flag("--lengths", int, help="such as 1024,4096", is_list=True, at_least=1, at_most=2**26)
    parser.flag("--depths", float, help="0,0.25,0.5,0.75,1", is_list=True, at_least=0, at_most=1)
    trials = f"for each task and length ({_USUAL_TRIALS}); passkeys for each length and depth (4)"
    parser.flag("--trials", int, help=trials, at_least=1, at_most=10_000)
    parser.flag("--tokenizer", help=TOKENIZER_HELP)
    parser.flag("--allow_changed_plugins", bool, help=CHANGED_PLUGINS_HELP)
    return parser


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


def _require_loss_plugins(trained: Trained, given: Sequence[str]) -> None:
    """A run validates with its plugin's `loss`, so without that plugin the scores would be of another kind."""
    for plugin in trained.stored.plugins:
        if plugin.replaces_loss is not False and plugin.name not in map(plugin_name, given):
            raise InputError(
                f"{trained.stored.path} was trained with the plugin {plugin.name}, which "
                f"{'replaces' if plugin.replaces_loss else 'may replace'} `loss`; give your copy with "
                f"--run.plugins={plugin.name}.py, or evaluate an export for the plain cross-entropy"
            )


def _open_data(trained: Trained, config: Config) -> Corpus:
    corpus, warnings = open_validation(config.data, config.model.vocab_size), list[str]()
    bind_tokenizer(corpus, trained.stored, config.data.allow_other_tokenizer, warnings.append)
    return replace(corpus, warnings=(*corpus.warnings, *(f"warning: {text}" for text in warnings)))


def _passkeys(trained: Trained, config: Config, options: argparse.Namespace) -> Passkeys:
    tokenizer, seq_len = trained.tokenizer(options.tokenizer), config.data.seq_len
    keys = draw_keys(config.run.seed, options.trials or 4)
    shortest = max(shortest_prompt(tokenizer, key) for key in keys)
    shorter = [seq_len // part for part in (8, 4, 2) if seq_len // part >= shortest]
    lengths = sorted(set(options.lengths or [*shorter, seq_len]))
    if lengths[0] < shortest:
        raise InputError(
            f"a passkey prompt takes {shortest} tokens with this tokenizer, so a length of {lengths[0]} is too short; "
            f"try --lengths={1 << shortest.bit_length()}"
        )
    if lengths[-1] > seq_len:
        raise InputError(f"--lengths has {lengths[-1]}, which is past data.seq_len={seq_len}; drop that key")
    depths = sorted(set(options.depths or (0.0, 0.25, 0.5, 0.75, 1.0)))
    return Passkeys(tokenizer, lengths, depths, keys)


def _tasks(trained: Trained, config: Config, options: argparse.Namespace) -> Tasks:
    names = chosen_tasks([options.tasks], options.haystack is not None, "--tasks", "--haystack")
    tokenizer = trained.tokenizer(options.tokenizer)
    prompts = Prompts(tokenizer, config.run.seed, read_haystack(options.haystack), options.chat)
    lengths = sorted(set(options.lengths or [config.data.seq_len]))
    prompts.check(names, lengths[0], config.model.vocab_size)
    ends = end_tokens(trained.stored, tokenizer, prompts.template.turn_end_id if options.chat else None)
    return Tasks(prompts, trials_of(names, lengths, options.trials or _USUAL_TRIALS), ends)

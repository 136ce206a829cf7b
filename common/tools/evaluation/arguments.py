"""What the command line of `evaluate` asks for, settled and checked before any rank starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.checkpoints.tokens import bind_tokenizer, end_tokens
from common.checkpoints.trained import Trained
from common.config.flags import ToolParser
from common.config.schema import Config
from common.data.chat_template import ChatTemplate
from common.data.corpus import open_validation
from common.data.sources import Corpus
from common.data.validation import window_budget
from common.errors import InputError
from common.plugins import plugin_name
from common.ruler.prompts import Prompts, chosen_tasks, read_haystack, trials_of
from common.ruler.scoring import Tasks
from common.ruler.tasks import TASKS
from common.tools.evaluation.harness import HarnessTasks, split_names
from common.tools.evaluation.passkey import Passkeys, draw_keys, shortest_prompt
from common.tools.evaluation.stored_model import (
    KEYS_THAT_APPLY,
    add_model_flags,
    longest_text,
    open_model,
    without_steps,
)
from common.tools.harness.requests import Subject
from common.tools.standalone import at_any_length

_USUAL_TRIALS = 50
_ABOUT = """Score a stored model: loss and loss by position on data.val, long-context tasks, passkey
retrieval, and the tasks of lm-evaluation-harness. A checkpoint brings its own data, length,
RoPE and precision; flags override them."""


@dataclass(frozen=True)
class Evaluation:
    trained: Trained
    config: Config
    corpus: Corpus | None
    windows: int
    passkeys: Passkeys | None
    tasks: Tasks | None
    harness: HarnessTasks | None
    out: Path | None


def parse_evaluation(program: str, arguments: Sequence[str]) -> Evaluation:
    options, asked = _parser(program).parse(arguments)
    trained, config = open_model(options, asked, options.lengths)
    own_names, harness_names = split_names(options.tasks or "")
    is_sized = options.lengths is not None or options.trials is not None
    wants_passkeys = options.passkey or options.depths is not None or (is_sized and not options.tasks)
    has_data = config.data.val or config.data.val_fraction
    if options.tasks and not {"data.val", "data.val_fraction"} & asked.keys():
        has_data = False
    if has_data or wants_passkeys:
        _require_loss_plugins(trained, config.run.plugins)
    corpus = _open_data(trained, config) if has_data else None
    passkeys = _passkeys(trained, config, options) if wants_passkeys else None
    tasks = _tasks(trained, config, options, own_names) if own_names else None
    harness = _harness(trained, config, options, harness_names, longest_text(trained, config, asked))
    if not (corpus or passkeys or tasks or harness):
        raise InputError(f"there is nothing to score {options.source} on; give --data.val=SHARDS, --tasks or --passkey")
    if not tasks and (options.haystack or (options.chat and not harness)):
        raise InputError("--chat and --haystack apply to --tasks; add --tasks=all")
    if options.trials and not (tasks or passkeys):
        raise InputError("--trials does not apply to the tasks of lm-evaluation-harness; give --limit")
    if not (corpus or passkeys):
        config = at_any_length(config)
    windows = options.windows or window_budget(config)
    return Evaluation(trained, without_steps(config), corpus, windows, passkeys, tasks, harness, options.out)


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, _ABOUT, KEYS_THAT_APPLY)
    add_model_flags(parser)
    parser.flag("--out", Path, help="a new folder, or one to add to; by default under results/evaluate")
    parser.flag("--windows", int, help="of data.val; by default, as in training", at_least=1)
    parser.flag("--tasks", help=f"all, or some of {','.join(TASKS)}; or tasks of lm-evaluation-harness")
    parser.flag("--haystack", help="a text file to hide needles in, which five of the tasks need", metavar="FILE")
    parser.flag("--chat", bool, help="put the tasks through the chat template")
    parser.flag("--passkey", bool, help="test retrieval; without --tasks, each of the next three implies it")
    parser.flag("--lengths", int, help="such as 1024,4096", is_list=True, at_least=1, at_most=2**26)
    parser.flag("--depths", float, help="0,0.25,0.5,0.75,1", is_list=True, at_least=0, at_most=1)
    trials = f"for each task and length ({_USUAL_TRIALS}); passkeys for each length and depth (4)"
    parser.flag("--trials", int, help=trials, at_least=1, at_most=10_000)
    parser.flag(
        "--num_fewshot", int, help="examples before a question of the harness; by default the task's", at_least=0
    )
    parser.flag("--limit", int, help="documents of each of the harness's tasks; by default all", at_least=1)
    parser.flag("--include_path", Path, help="a folder with tasks of your own for the harness", metavar="FOLDER")
    return parser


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


def _tasks(trained: Trained, config: Config, options: argparse.Namespace, given: list[str]) -> Tasks:
    names = chosen_tasks(given, options.haystack is not None, "--tasks", "--haystack")
    tokenizer = trained.tokenizer(options.tokenizer)
    prompts = Prompts(tokenizer, config.run.seed, read_haystack(options.haystack), options.chat)
    lengths = sorted(set(options.lengths or [config.data.seq_len]))
    prompts.check(names, lengths[0], config.model.vocab_size)
    ends = end_tokens(trained.stored, tokenizer, prompts.template.turn_end_id if options.chat else None)
    return Tasks(prompts, trials_of(names, lengths, options.trials or _USUAL_TRIALS), ends)


def _harness(
    trained: Trained, config: Config, options: argparse.Namespace, names: list[str], max_length: int
) -> HarnessTasks | None:
    flags = options.num_fewshot, options.limit, options.include_path
    if not names:
        if any(flag is not None for flag in flags):
            raise InputError(
                "--num_fewshot, --limit and --include_path are for lm-evaluation-harness; name its --tasks"
            )
        return None
    subject = Subject.of(trained, config, trained.tokenizer(options.tokenizer), max_length)
    if options.chat:
        ChatTemplate.of_model(subject.tokenizer)  # refused now, if there is none
    return HarnessTasks(names, subject, options.chat, *flags, options.lengths)

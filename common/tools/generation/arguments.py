"""What the command line of `generate` asks for, settled and checked before any rank starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil

from common.backend.sampling import Sampler
from common.checkpoints.tokens import end_tokens, suppressed_tokens
from common.checkpoints.trained import CHANGED_PLUGINS_HELP, SOURCE_HELP, TOKENIZER_HELP, Trained
from common.config.build import assemble
from common.config.flags import ToolParser
from common.config.schema import Config, ModelConfig
from common.data.prompts import Prompter
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.files import read_text, user_path
from common.model.layers import layer_kinds, layers_by_window
from common.model.parts.delta_net import DeltaHeads
from common.tools.standalone import at_any_length
from common.wording import count_of

_KEYS_THAT_APPLY = (
    "run.device",
    "run.plugins",
    "checkpoint.base",
    "rope.",
    "parallel.cp",
    "parallel.tp",
    "parallel.pp",
    "parallel.ep",
    "precision.compute",
    "precision.bf16_layers",
    "speed.compile_cache",
)
# One sequence. Every weight is frozen, so the backend keeps no master copy, gradient or moment.
_TO_DECODE = {"parallel.dp": 1, "train.freeze": ("*",), "speed.compile": False}
_MAX_PROMPT_MB = 64
_USUAL_CONTEXT = 4096
_USUAL_NEW_TOKENS = 128


@dataclass(frozen=True)
class Generation:
    trained: Trained
    config: Config
    tokenizer: Tokenizer
    prompter: Prompter
    prompts: list[list[int]]  # none for a conversation on standard input
    new_tokens: int  # at most
    capacity: int  # of a prompt and its new tokens
    sampler: Sampler
    ends: list[int]


def parse_generation(program: str, arguments: Sequence[str], processes: int, process_per_rank: bool) -> Generation:
    options, asked = _parser(program).parse(arguments)
    trained = Trained.open(options.source, asked.get("checkpoint.base"), options.allow_changed_plugins)
    config = at_any_length(assemble(trained.settings(asked) | _TO_DECODE))
    step_tokens = config.data.seq_len * config.train.micro_batch_size  # no step is taken, so any mesh must do
    config = replace(config, train=replace(config.train, global_batch_tokens=step_tokens))
    has_processes = processes > 1 or (process_per_rank and config.parallel.ranks > 1)
    if has_processes and options.prompt_file and options.prompt_file.exists() and not options.prompt_file.is_file():
        raise InputError(f"every rank reads --prompt_file, and {options.prompt_file} is no plain file; save it as one")

    tokenizer = trained.tokenizer(options.tokenizer)
    prompter = Prompter(tokenizer, config.model.vocab_size, options.chat, options.system)
    prompts = _prompts(options, prompter)
    longest = max(map(len, prompts), default=0)
    new_tokens = options.max_new_tokens or _USUAL_NEW_TOKENS
    capacity = longest + new_tokens
    if not options.max_new_tokens and (reach := trained.reach(config.rope)):
        _require_within(longest, reach)
        capacity = min(capacity, reach)
    if not prompts:
        capacity = options.context or min(_USUAL_CONTEXT, trained.context or _USUAL_CONTEXT)
    _require_room(config.model, capacity, processes)

    shape = options.temperature, options.top_k, options.top_p
    banned = suppressed_tokens(trained.stored, tokenizer)
    sampler = Sampler(np.random.default_rng(options.seed), tokenizer.vocab_size, *shape, banned=banned)
    ends = [] if options.ignore_eos else end_tokens(trained.stored, tokenizer, prompter.turn_end_id)
    return Generation(trained, config, tokenizer, prompter, prompts, new_tokens, capacity, sampler, ends)


def _prompts(options: argparse.Namespace, prompter: Prompter) -> list[list[int]]:
    if options.prompts:
        return prompter.of_file(options.prompts)
    text = read_text(options.prompt_file, _MAX_PROMPT_MB) if options.prompt_file else options.prompt
    is_dialogue = (options.chat or options.system) and not text
    return [] if is_dialogue else [prompter.of(text)]


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, "Continue a prompt with a stored model.", _KEYS_THAT_APPLY)
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", help="the text to continue; none starts a new document")
    prompt.add_argument("--prompt_file", type=user_path, help="a text file that holds the prompt")
    prompt.add_argument("--prompts", metavar="FILE", help="several texts or conversations, as for eval.prompts")
    parser.flag("--chat", bool, help="answer the prompt through the chat template; with none, hold a conversation")
    parser.flag("--system", help="a system message; implies --chat")
    parser.flag("--context", int, help=f"the most tokens of a conversation ({_USUAL_CONTEXT})", at_least=2)
    most = f"the most tokens to add ({_USUAL_NEW_TOKENS}, or what the model's length leaves)"
    parser.flag("--max_new_tokens", int, help=most, at_least=1)
    parser.flag("--temperature", float, 1.0, "divides the logits; 0 is greedy", at_least=0)
    parser.flag("--top_k", int, 0, "sample among this many likeliest tokens; 0: all", at_least=0)
    parser.flag("--top_p", float, 1.0, "sample among the fewest that hold this probability", above=0, at_most=1)
    parser.flag("--seed", int, 0, "the same seed gives the same text", at_least=0)
    parser.flag("--ignore_eos", bool, help="go on past the end of a document")
    parser.flag("--tokenizer", help=TOKENIZER_HELP)
    parser.flag("--allow_changed_plugins", bool, help=CHANGED_PLUGINS_HELP)
    return parser


def _require_within(prompt: int, reach: int) -> None:
    """Past its reach a model writes noise, so only a user who names a number goes there."""
    if prompt >= reach:
        raise InputError(
            f"the prompt has {count_of(prompt, 'token', ',')}, and the model reads {reach:,}; shorten it, "
            "stretch RoPE with --rope.scaling and --rope.factor, or give --max_new_tokens to go past that length anyway"
        )


def _require_room(model: ModelConfig, capacity: int, processes: int) -> None:
    kept = sum(layers * (window or capacity) for window, layers in layers_by_window(model, capacity).items())
    least = 2 * kept * model.n_kv_heads * model.head_dim * 2  # in bf16
    heads = DeltaHeads.of(model)
    least += sum(kind.recurrent for kind in layer_kinds(model)) * heads.values * heads.key_dim * 4  # states, in fp32
    if least / processes > psutil.virtual_memory().total:
        raise InputError(
            f"keys, values and states for {capacity:,} tokens take {least / 2**30:,.0f} GiB or more; "
            "lower --max_new_tokens, or shorten the prompt"
        )

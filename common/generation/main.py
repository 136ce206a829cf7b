"""`generate`, for both backends. The new text goes to stdout, and all else to stderr."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np
import psutil

from common.backend.interface import Engine, Setup
from common.checkpoints.tokens import as_ids, special_tokens
from common.checkpoints.trained import SOURCE_HELP, TOKENIZER_HELP, Trained
from common.cluster.entry import exit_after
from common.config.build import assemble
from common.config.schema import ModelConfig
from common.config.tool_flags import ToolParser
from common.data.tokenizer import Tokenizer
from common.errors import FAULT, InputError, printable
from common.files import read_text, user_path
from common.generation.decoding import Decoder, decode, prompt_chunk, stream_text
from common.generation.sampling import Sampler
from common.model.parameters import StateReader
from common.process import output_error, program_name
from common.standalone import on_every_rank

StartDecoder = Callable[[Setup, StateReader, int], Decoder]  # the last is the most tokens that it will hold
_KEYS_THAT_APPLY = (
    "run.device",
    "run.plugins",
    "rope.",
    "precision.compute",
    "precision.bf16_layers",
    "speed.compile_cache",
)
_MAX_PROMPT_MB = 64


def main(engine: Engine, start_decoder: StartDecoder) -> NoReturn:
    exit_after(lambda: generate(engine, start_decoder, sys.argv[1:]))


def generate(engine: Engine, start_decoder: StartDecoder, arguments: list[str]) -> int:
    options, asked = _parser(program_name(f"{engine.name}_impl.generate")).parse(arguments)
    trained = Trained.open(options.source)
    config = assemble(trained.settings(asked) | {"parallel.dp": 1})
    tokenizer = trained.tokenizer(options.tokenizer)
    _, generation = special_tokens(trained.stored, tokenizer, _warn)
    ends = as_ids(generation.get("eos_token_id"))
    prompt = _prompt(options, tokenizer, ends)
    if max(prompt) >= config.model.vocab_size:
        raise InputError(
            f"the model has no row for the prompt's token {tokenizer.decode([max(prompt)])!r}; take it out"
        )
    capacity = len(prompt) + options.max_new_tokens
    _require_room(config.model, capacity)
    if trained.context and capacity > trained.context:
        _warn(f"the text may reach {capacity:,} tokens, and the model was trained on up to {trained.context:,}")
    sample = Sampler(
        np.random.default_rng(options.seed),
        tokenizer.vocab_size,
        options.temperature,
        options.top_k,
        options.top_p,
        banned=as_ids(generation.get("suppress_tokens")),
    )

    def work(setup: Setup) -> None:
        decoder = start_decoder(replace(setup, warn=_warn), trained.weights(setup.peers), capacity)
        chunk = prompt_chunk(config.model.n_heads, capacity)
        tokens = decode(decoder, prompt, chunk, sample, options.max_new_tokens, () if options.ignore_eos else ends)
        times = [time.perf_counter()]
        _print_as_it_comes(stream_text(tokenizer, prompt, _timed(tokens, times)))
        count = len(times) - 1
        # The first two steps read the prompt and compile.
        rate = f", at {(count - 2) / (times[-1] - times[2]):.1f} tokens/s" if count > 2 else ""
        reason = "--max_new_tokens" if count == options.max_new_tokens else "the end token"
        print(f"[{count} tokens after a prompt of {len(prompt)}{rate}; stopped by {reason}]", file=sys.stderr)

    return on_every_rank(engine, config, work)


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, "Continue a prompt with a stored model, on one device.", _KEYS_THAT_APPLY)
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", help="the text to continue; none starts a new document")
    prompt.add_argument("--prompt_file", type=user_path, help="a text file that holds the prompt")
    parser.flag("--max_new_tokens", int, 128, "the most tokens to add", at_least=1)
    parser.flag("--temperature", float, 1.0, "divides the logits; 0 is greedy", at_least=0)
    parser.flag("--top_k", int, 0, "sample among this many likeliest tokens; 0: all", at_least=0)
    parser.flag("--top_p", float, 1.0, "sample among the fewest that hold this probability", above=0, at_most=1)
    parser.flag("--seed", int, 0, "the same seed gives the same text", at_least=0)
    parser.flag("--ignore_eos", bool, help="go on past the end of a document")
    parser.flag("--tokenizer", help=TOKENIZER_HELP)
    return parser


def _prompt(options: argparse.Namespace, tokenizer: Tokenizer, ends: list[int]) -> list[int]:
    text = read_text(options.prompt_file, _MAX_PROMPT_MB) if options.prompt_file else options.prompt
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("--prompt is not UTF-8 text; save it as UTF-8, and give --prompt_file") from None
    ids, begin = tokenizer.encode(text), as_ids(tokenizer.bos_id)
    if not (ids := (ids if ids[:1] == begin else begin + ids) or ends[:1]):
        raise InputError("the tokenizer has no token that starts a document; give --prompt")
    return ids


def _require_room(model: ModelConfig, capacity: int) -> None:
    least = 2 * model.n_layers * capacity * model.n_kv_heads * model.head_dim * 2  # in bf16
    if least > psutil.virtual_memory().total:
        raise InputError(
            f"keys and values for {capacity:,} tokens take {least / 2**30:,.0f} GiB or more; "
            "lower --max_new_tokens, or shorten the prompt"
        )


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _print_as_it_comes(pieces: Iterable[str]) -> None:
    """A terminal gets control codes as escapes; a pipe gets the text as it is."""
    for piece in pieces:
        sys.stdout.buffer.write((printable(piece) if sys.stdout.isatty() else piece).encode())
        if error := output_error():
            sys.exit(0 if isinstance(error, BrokenPipeError) else FAULT)  # a pipe's reader has had enough
    print(flush=True)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)

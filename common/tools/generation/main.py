"""`generate`, for both backends. The new text goes to stdout, and all else to stderr."""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import tee

import numpy as np
import psutil

from common.checkpoints.tokens import as_ids, end_tokens, special_tokens
from common.checkpoints.trained import CHANGED_PLUGINS_HELP, SOURCE_HELP, TOKENIZER_HELP, Trained
from common.cluster.entry import told_by_first_rank
from common.cluster.job import find_job
from common.cluster.peers import AgreedError, Peers
from common.config.build import assemble
from common.config.flags import ToolParser
from common.config.schema import Config, ModelConfig, RopeConfig
from common.data.tokenizer import Tokenizer
from common.errors import FAULT, InputError, printable
from common.files import read_text, user_path
from common.model.layers import layer_kinds, layers_by_window
from common.model.parts.delta_net import DeltaHeads
from common.process import output_error
from common.step.backend import Engine, Setup
from common.tools.generation.chat import Chat
from common.tools.generation.decoding import decode, stream_text
from common.backend.sampling import Sampler
from common.tools.standalone import on_every_rank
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


def run(engine: Engine, program: str, arguments: list[str]) -> int:
    job = find_job(os.environ)
    with told_by_first_rank(job):
        config, work, is_dialogue = _prepare(engine, program, arguments, job.world if job else 1)
    return on_every_rank(engine, config, work, reads_input=is_dialogue)


def _prepare(
    engine: Engine, program: str, arguments: list[str], processes: int
) -> tuple[Config, Callable[[Setup], None], bool]:
    """The config, each rank's work, and whether that is a conversation."""
    options, asked = _parser(program).parse(arguments)
    trained = Trained.open(options.source, asked.get("checkpoint.base"), options.allow_changed_plugins)
    config = _for_any_mesh(assemble(trained.settings(asked) | _TO_DECODE))
    has_processes = processes > 1 or (engine.process_per_rank and config.parallel.ranks > 1)
    if has_processes and options.prompt_file and options.prompt_file.exists() and not options.prompt_file.is_file():
        raise InputError(f"every rank reads --prompt_file, and {options.prompt_file} is no plain file; save it as one")
    tokenizer = trained.tokenizer(options.tokenizer)
    _, generation = special_tokens(trained.stored, tokenizer)
    chat = Chat(tokenizer, options.source, options.system) if options.chat or options.system else None
    ends = end_tokens(trained.stored, tokenizer, chat.turn_end_id if chat else None)
    text = _prompt_text(options)
    is_dialogue = chat is not None and not text
    prompt = [] if is_dialogue else chat.ask(text) if chat else _plain_prompt(text, tokenizer, ends)
    new_tokens = options.max_new_tokens or _usual_new_tokens(len(prompt), _reach(trained, config.rope))
    capacity = len(prompt) + new_tokens
    if is_dialogue:
        capacity = options.context or min(_USUAL_CONTEXT, trained.context or _USUAL_CONTEXT)
    _require_rows(prompt, tokenizer, config.model)
    _require_room(config.model, capacity, processes)
    sample = Sampler(
        np.random.default_rng(options.seed),
        tokenizer.vocab_size,
        options.temperature,
        options.top_k,
        options.top_p,
        banned=as_ids(generation.get("suppress_tokens")),
    )

    def work(setup: Setup) -> None:
        peers = setup.peers

        def warn(text: str) -> None:
            _tell(peers, f"warning: {text}")

        if trained.context and capacity > trained.context:
            warn(f"the text may reach {capacity:,} tokens, and the model was trained on up to {trained.context:,}")
        read = trained.weights(peers)
        backend = engine.start(replace(setup, warn=warn))
        peers.agree("the load", lambda: backend.load(read, 0))

        def agreed_sample(logits: np.ndarray) -> int:
            """Hosts that round differently must not part."""
            return peers.gather("a token", sample(logits))[0]

        def answer(prompt: list[int]) -> list[int]:
            most = min(new_tokens, capacity - len(prompt))
            tokens = decode(backend, prompt, agreed_sample, most, () if options.ignore_eos else ends)
            return _show(peers, tokenizer, prompt, tokens, most)

        if chat and is_dialogue:
            _converse(peers, chat, tokenizer, config.model, capacity, answer)
        else:
            answer(prompt)
        peers.gather("the end", None)
        backend.close()

    return config, work, is_dialogue


def _for_any_mesh(config: Config) -> Config:
    """A prompt is padded as the mesh needs and no step is taken, so neither's size may refuse a mesh."""
    length = config.data.seq_len + -config.data.seq_len % (2 * config.parallel.cp * config.parallel.tp)
    train = replace(config.train, global_batch_tokens=length * config.train.micro_batch_size)
    return replace(config, data=replace(config.data, seq_len=length), train=train)


def _reach(trained: Trained, rope: RopeConfig) -> float:
    """The length that the model was trained on, or that RoPE is stretched to."""
    if not trained.context:
        return math.inf
    own = assemble(trained.stored.settings).rope
    if rope.scaling == "none":
        return trained.context
    return max(trained.context, rope.factor * (rope.original_context or trained.context / own.factor))


def _usual_new_tokens(prompt: int, reach: float) -> int:
    """Past its reach a model writes noise, so only a user who names a number goes there."""
    if prompt >= reach:
        raise InputError(
            f"the prompt has {count_of(prompt, 'token', ',')}, and the model reads {reach:,.0f}; shorten it, "
            "stretch RoPE with --rope.scaling and --rope.factor, or give --max_new_tokens to go past that length anyway"
        )
    return math.ceil(min(_USUAL_NEW_TOKENS, reach - prompt))


def _show(peers: Peers, tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], most: int) -> list[int]:
    """Prints the new tokens as they come, and returns them."""
    shown, kept = tee(tokens)
    times = [time.perf_counter()]
    _print_as_it_comes(peers, stream_text(tokenizer, prompt, _timed(shown, times)))
    count = len(times) - 1
    # The first two steps read the prompt and compile.
    rate = f", at {(count - 2) / (times[-1] - times[2]):.1f} tokens/s" if count > 2 else ""
    reason = "--max_new_tokens" if count == most else "the end token"
    _tell(peers, f"[{count_of(count, 'token')} after a prompt of {len(prompt)}{rate}; stopped by {reason}]")
    return list(kept)


def _converse(
    peers: Peers,
    chat: Chat,
    tokenizer: Tokenizer,
    model: ModelConfig,
    capacity: int,
    answer: Callable[[list[int]], list[int]],
) -> None:
    """A line of standard input is a turn. Each reads the whole conversation, since a template may rewrite its past."""
    _tell(peers, "One line is one turn; Ctrl-D ends the conversation.")
    peers.patience_s = None  # the user may take any time
    while True:
        _tell(peers, "> ", end="")
        if not (line := peers.from_first("a turn", lambda: sys.stdin.buffer.readline().decode(errors="replace"))):
            return
        if not line.strip():
            continue
        prompt = chat.ask(line.strip())
        peers.agree("the turn's tokens", partial(_require_rows, prompt, tokenizer, model))
        if len(prompt) >= capacity:
            raise AgreedError(f"the conversation has outgrown --context={capacity}; start again, or raise that")
        chat.hear(tokenizer.decode(answer(prompt)))


def _parser(program: str) -> ToolParser:
    parser = ToolParser(program, "Continue a prompt with a stored model.", _KEYS_THAT_APPLY)
    parser.flag("source", help=SOURCE_HELP, metavar="SOURCE")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", help="the text to continue; none starts a new document")
    prompt.add_argument("--prompt_file", type=user_path, help="a text file that holds the prompt")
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


def _prompt_text(options: argparse.Namespace) -> str:
    text = read_text(options.prompt_file, _MAX_PROMPT_MB) if options.prompt_file else options.prompt
    try:
        (text + (options.system or "")).encode()
    except UnicodeEncodeError:
        raise InputError("--prompt is not UTF-8 text; save it as UTF-8, and give --prompt_file") from None
    return text


def _plain_prompt(text: str, tokenizer: Tokenizer, ends: list[int]) -> list[int]:
    ids, begin = tokenizer.encode(text), as_ids(tokenizer.bos_id)
    if not (ids := (ids if ids[:1] == begin else begin + ids) or ends[:1]):
        raise InputError("the tokenizer has no token that starts a document; give --prompt")
    return ids


def _require_rows(prompt: list[int], tokenizer: Tokenizer, model: ModelConfig) -> None:
    if (largest := max(prompt, default=0)) >= model.vocab_size:
        raise InputError(f"the model has no row for the prompt's token {tokenizer.decode([largest])!r}; take it out")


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


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _print_as_it_comes(peers: Peers, pieces: Iterable[str]) -> None:
    """A terminal gets control codes as escapes; a pipe gets the text as it is."""

    def write(piece: str) -> int | None:
        """Returns the exit status, if the output has ended."""
        sys.stdout.buffer.write((printable(piece) if sys.stdout.isatty() else piece).encode())
        if error := output_error():
            return 0 if isinstance(error, BrokenPipeError) else FAULT  # a pipe's reader has had enough
        return None

    for piece in pieces:
        if (status := peers.from_first("the output", partial(write, piece))) is not None:
            sys.exit(status)
    if peers.rank == 0:
        print(flush=True)


def _tell(peers: Peers, text: str, end: str = "\n") -> None:
    if peers.rank == 0:
        print(text, end=end, file=sys.stderr, flush=True)

"""`generate`, for both backends. The new text goes to stdout, and all else to stderr."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import tee

import numpy as np

from common.caller import has_caller, tell_caller
from common.cluster.entry import told_by_first_rank
from common.cluster.job import find_job
from common.cluster.peers import AgreedError, Peers
from common.data.chat.sandbox import Message
from common.data.prompts import text_after
from common.data.tokenizer import Tokenizer
from common.errors import FAULT, printable
from common.process import output_error
from common.step.backend import Engine, Setup
from common.tools.generation.arguments import Generation, parse_generation
from common.tools.generation.decoding import decode, stream_text
from common.tools.standalone import on_every_rank
from common.wording import count_of


def run(engine: Engine, program: str, arguments: list[str]) -> int:
    job = find_job(os.environ)
    with told_by_first_rank(job):
        asked = parse_generation(program, arguments, job.world if job else 1, engine.process_per_rank)
    return on_every_rank(engine, asked.config, partial(_on_rank, engine, asked), reads_input=not asked.prompts)


def _on_rank(engine: Engine, asked: Generation, setup: Setup) -> None:
    peers, context = setup.peers, asked.trained.context

    def warn(text: str) -> None:
        _tell(peers, f"warning: {text}")

    if context and asked.capacity > context:
        warn(f"the text may reach {asked.capacity:,} tokens, and the model was trained on up to {context:,}")
    read = asked.trained.weights(peers)
    backend = engine.start(replace(setup, warn=warn))
    peers.agree("the load", lambda: backend.load(read, 0))

    def agreed_sample(logits: np.ndarray) -> int:
        """Hosts that round differently must not part."""
        return peers.gather("a token", asked.sampler(logits))[0]

    def answer(prompt: list[int]) -> list[int]:
        most = min(asked.new_tokens, asked.capacity - len(prompt))
        tokens = decode(backend, prompt, agreed_sample, most, asked.ends)
        return list(tokens) if has_caller() else _show(peers, asked.tokenizer, prompt, tokens, most)

    if asked.prompts:
        tell_caller("texts", [text_after(asked.tokenizer, prompt, answer(prompt)) for prompt in asked.prompts])
    else:
        _converse(peers, asked, answer)
    peers.gather("the end", None)
    backend.close()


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


def _converse(peers: Peers, asked: Generation, answer: Callable[[list[int]], list[int]]) -> None:
    """A line of standard input is a turn. Each reads the whole conversation, since a template may rewrite its past."""
    _tell(peers, "One line is one turn; Ctrl-D ends the conversation.")
    peers.patience_s = None  # the user may take any time
    messages: list[Message] = []
    while True:
        _tell(peers, "> ", end="")
        if not (line := peers.from_first("a turn", lambda: sys.stdin.buffer.readline().decode(errors="replace"))):
            return
        if not line.strip():
            continue
        messages.append({"role": "user", "content": line.strip()})
        prompt = peers.agree("the turn's tokens", lambda: asked.prompter.of(messages))
        if len(prompt) >= asked.capacity:
            raise AgreedError(f"the conversation has outgrown --context={asked.capacity}; start again, or raise that")
        messages.append({"role": "assistant", "content": asked.tokenizer.decode(answer(prompt))})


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

"""Encoding chunks on many cores, with the results in order and only a few in memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache

from common.data.prepare.chat_encoding import ChatEncoder
from common.data.prepare.chunks import Chunk
from common.data.prepare.encoding import Encoded, Encoder, Recipe
from common.errors import Fault, InputError

_AHEAD = 4  # chunks in flight for each worker


def encode_in_order(chunks: Iterator[Chunk], recipe: Recipe, workers: int) -> Generator[Encoded, None, None]:
    if workers == 1:
        yield from map(_new_encoder(recipe), chunks)
        return
    # Processes, because parsing JSON holds the interpreter's lock. Spawned, because a fork would copy held locks.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    pending: deque[Future[Encoded]] = deque()
    try:
        for future in _submitted(pool, chunks, recipe):
            pending.append(future)
            if len(pending) >= _AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise Fault("a worker was killed, most likely for memory; repeat the command with fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _submitted(pool: ProcessPoolExecutor, chunks: Iterator[Chunk], recipe: Recipe) -> Iterator[Future[Encoded]]:
    """A file that cannot be read waits its turn: what came before it is still good, or has an earlier error."""
    try:
        for chunk in chunks:
            with _interrupts_deferred():  # a new worker inherits this until it can ignore them
                future = pool.submit(_encode, recipe, chunk)
            yield future
    except InputError as error:
        unreadable = Future[Encoded]()
        unreadable.set_exception(error)
        yield unreadable


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent speaks for all
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _new_encoder(recipe: Recipe) -> Encoder:
    return ChatEncoder(recipe) if recipe.reading.chat else Encoder(recipe)


_encoder_of = cache(_new_encoder)


def _encode(recipe: Recipe, chunk: Chunk) -> Encoded:
    return _encoder_of(recipe)(chunk)

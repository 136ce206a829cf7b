"""Show the text of any step of a run, past or future, with its documents and its counted tokens marked."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.config.flags import ToolParser
from common.data.corpus import reopen_corpus
from common.data.loader import Loader
from common.data.pairs import labelled_texts
from common.data.sources import Corpus
from common.data.tokenizer import LEGEND, Tokenizer, load_tokenizer, marked_text
from common.errors import InputError, printable
from common.files import write_outputs
from common.runs.data_order import DataOrder, read_orders
from common.runs.run_folder import read_status
from common.step.batch import parts_of
from common.wording import count_of


def run(arguments: list[str]) -> None:
    parser = ToolParser("twinring batch", __doc__)
    parser.flag("run", Path, help="a run folder", metavar="RUN")
    parser.flag("--step", int, help="counted from 0, as in metrics.csv", required=True, at_least=0, at_most=10**12)
    parser.flag("--rows", int, help="only these rows, such as 0,3", is_list=True, at_least=0)
    parser.flag("--rollbacks", int, help="the step as it was after this many rollbacks; by default, now", at_least=0)
    parser.flag("--out", Path, help="write the arrays to this .npz file, in place of the text", metavar="FILE")
    parser.flag("--tokenizer", help="for shards made elsewhere: bytes, a Hub name, a folder or a tokenizer.json")
    options = parser.options(arguments)
    corpus, loader = _open(options.run, _order_at(options.run, options.step, options.rollbacks), options.step)
    batch = loader.batch(options.step)
    records = loader.records(options.step) if corpus.has_pairs else []
    rows = list(options.rows or range(len(batch.tokens)))
    if max(rows) >= len(batch.tokens):
        raise InputError(f"--rows has {max(rows)}, but the step has rows 0 to {len(batch.tokens) - 1}")
    inputs = batch.tokens[:, :-1]
    counted = np.ones(inputs.shape, bool) if batch.counted is None else batch.counted
    documents = np.zeros_like(inputs) if batch.documents is None else batch.documents
    size = f"{len(inputs)} x {count_of(inputs.shape[1], 'token', ',')}"
    size += f", {count_of(batch.pair_count, 'pair', ',')}" if records else ""
    print(f"step {options.step}: {size}, {count_of(batch.target_count, 'counted target', ',')}")
    if options.out:
        arrays = {"inputs": inputs, "targets": batch.tokens[:, 1:], "counted": counted, "documents": documents}
        chosen: dict[str, Any] = {name: values[rows] for name, values in arrays.items()}
        if batch.answers is not None:
            chosen["answers"] = batch.answers[rows]
            chosen["records"] = np.array([record for row in rows for record in records[row]], np.int64)
        np.savez(archive := io.BytesIO(), **chosen)
        write_outputs({options.out: archive.getvalue()})
        return print(printable(f"wrote {options.out}"))
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else corpus.own_tokenizer()
    print(LEGEND + ("" if tokenizer else "; the shards name no tokenizer, so give --tokenizer for text"))
    for row in rows:
        pairs = None if batch.answers is None else (batch.answers[row], records[row])
        for heading, text in _documents(tokenizer, batch.tokens[row], documents[row], counted[row], pairs):
            print(printable(f"\n=== row {row}, {heading}\n{text}"))


def _order_at(run: Path, step: int, rollbacks: int | None) -> DataOrder:
    orders = read_orders(run)
    if rollbacks is not None:
        orders = [order for order in orders if order.rollbacks <= rollbacks]
    if begun := [order for order in orders if order.step <= step]:
        if begun[-1].rollbacks > begun[0].rollbacks:
            print(
                f"after rollback {begun[-1].rollbacks}; --rollbacks={begun[-1].rollbacks - 1} shows the step before it"
            )
        return begun[-1]
    if parent := read_status(run).get("parent"):
        raise InputError(f"{run} is a branch of {parent}, and has no record of step {step}; give that run's folder")
    if not orders or orders[0].rollbacks or orders[0].cursor.windows != orders[0].step * _rows(orders[0]):
        raise InputError(f"{run} has no record of step {step}, and its data has changed or rolled back since")
    return orders[0]


def _rows(order: DataOrder) -> int:
    return order.config.train.global_batch_tokens // order.config.data.seq_len


def _open(run: Path, order: DataOrder, step: int) -> tuple[Corpus, Loader]:
    config = order.config
    corpus = reopen_corpus(config.data, config.model.vocab_size, order.fingerprint or "")
    if order.fingerprint not in (None, corpus.fingerprint):
        raise InputError(f"{', '.join(config.data.train)} is no longer the data of step {step} of {run}; restore it")
    return corpus, Loader.of(corpus, config, order.step, order.cursor)


def _documents(
    tokenizer: Tokenizer | None,
    tokens: np.ndarray,
    documents: np.ndarray,
    counted: np.ndarray,
    pairs: tuple[np.ndarray, list[int]] | None,
) -> Iterator[tuple[str, str]]:
    """A token is marked if it counts as the target of the one before it. The row's last is only a target.

    `pairs` are the row's `Batch.answers`, and its pairs' places among the prepared ones.
    """
    is_target = np.r_[False, counted]
    for number, places in enumerate(np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(documents)) + 1)):
        span = f"positions {places[0]:,} to {places[-1]:,}"
        if not tokens[places].any() and not is_target[places].any():
            yield f"padding, {span}", ""
        elif pairs:
            answers, records = pairs
            numbers = np.r_[answers, answers[-1]][places]
            texts = labelled_texts(tokenizer, tokens[places], is_target[places], parts_of(numbers))
            heading = f"document {number}, pair {records[(numbers.max() - 1) // 2]:,}, {span}"
            yield heading, "\n".join(f"--- {name}\n{text}" for name, text in texts.items())
        else:
            yield f"document {number}, {span}", marked_text(tokenizer, tokens[places], is_target[places])

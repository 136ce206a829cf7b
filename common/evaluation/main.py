"""`evaluate`, for both backends."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from common.cluster.entry import exit_after, told_by_first_rank
from common.cluster.job import find_job
from common.config.keys import settings_of, show
from common.config.schema import Config
from common.config.write import as_toml
from common.data.batch import Batch
from common.data.corpus import Corpus, whole_windows
from common.data.loader import validation_batches
from common.display import results_folder
from common.errors import Fault
from common.evaluation.passkey import retrieve, shares_rows
from common.evaluation.request import KEYS_THAT_APPLY, Evaluation, parse_evaluation
from common.evaluation.results import save_loss, save_passkey
from common.files import write_json
from common.training.backend import Backend, Engine, Platform, Setup
from common.training.console import Console
from common.training.run_folder import CONFIG, STATUS
from common.training.standalone import on_every_rank
from common.training.validation import loss_by_position, score_rows

_DESCRIBED = ("model.", *KEYS_THAT_APPLY)


def main(engine: Engine) -> NoReturn:
    exit_after(lambda: evaluate(engine, sys.argv[1:]))


def evaluate(engine: Engine, arguments: list[str]) -> int:
    with told_by_first_rank(find_job(os.environ)):
        asked = parse_evaluation(f"python -m {engine.name}_impl.evaluate", arguments)
    return on_every_rank(engine, asked.config, partial(_on_rank, engine, asked))


def _on_rank(engine: Engine, asked: Evaluation, setup: Setup) -> None:
    config, peers, stored, passkey = setup.config, setup.peers, asked.trained.stored, asked.passkey
    say, rows = Console(speaks=peers.rank == 0).say, setup.layout.dp * config.train.micro_batch_size
    step = stored.manifest.step if stored.manifest else 0
    read = asked.trained.weights(peers)
    out = Path(peers.from_first("the results folder", lambda: str(results_folder(asked.out, "evaluate"))))
    backend = engine.start(replace(setup, config=_for_backend(asked, config, rows)))
    peers.agree("the load", lambda: backend.load(read, 0))
    say(_heading(asked, setup, backend.platform))

    def show_on_first(save: Callable[[], str]) -> None:
        if peers.rank == 0:
            say("\n" + save())

    if asked.corpus:
        by_position, windows = _score_text(backend, setup, asked.corpus, asked.windows, rows)
        show_on_first(
            lambda: save_loss(out, step, by_position, windows, config.eval.position_bins, asked.trained.context)
        )
    if passkey:
        say(f"\nasking for {len(passkey.lengths) * len(passkey.depths) * len(passkey.keys):,} passkeys")
        score = partial(score_rows, backend, rows_at_once=rows)
        cells = list(
            retrieve(passkey.prompts, passkey.lengths, passkey.depths, passkey.keys, (rows, config.data.seq_len), score)
        )
        show_on_first(lambda: save_passkey(out, cells))
    if peers.rank == 0:
        _describe(
            out,
            config,
            {"state": "evaluated", "step": step, "backend": engine.name, "parent": str(stored.path.absolute())},
        )
    say(f"\ntables and plots: {out}")
    peers.gather("the end", None)
    backend.close()


def _for_backend(asked: Evaluation, config: Config, rows: int) -> Config:
    """A step of one micro-batch, and a kernel that serves documents if passkey prompts will share rows."""
    packs = asked.passkey is not None and shares_rows(asked.passkey.lengths, config.data.seq_len)
    return replace(
        config,
        train=replace(config.train, global_batch_tokens=rows * config.data.seq_len),
        data=replace(config.data, document_mask=config.data.document_mask or packs),
    )


def _score_text(backend: Backend, setup: Setup, corpus: Corpus, most: int, rows: int) -> tuple[np.ndarray, int]:
    """The loss by position over the first windows, and how many they were."""
    data = setup.config.data
    count = min(most, sum(whole_windows(source.stream, data.seq_len) for source in corpus.val or ()))
    windows = validation_batches(corpus, data, data.seq_len, count)

    def next_batch() -> Batch | None:
        tokens = [window.tokens for window in islice(windows, rows)]
        return Batch.of(np.concatenate(tokens), corpus.eod_id if data.document_mask else None) if tokens else None

    by_position = loss_by_position(backend, iter(lambda: setup.peers.agree("the batch", next_batch), None), rows)
    if not np.isfinite(by_position).all():
        raise Fault("the loss is not finite; the weights have diverged, so try an earlier checkpoint")
    return by_position, count


def _heading(asked: Evaluation, setup: Setup, platform: Platform) -> str:
    config, rope, context = setup.config, setup.config.rope, asked.trained.context
    stretch = "" if rope.scaling == "none" else f", {rope.scaling} x {rope.factor:g}"
    lines = [
        f"model   {asked.trained.stored.path}" + (f", trained up to a length of {context:,}" if context else ""),
        f"length  {config.data.seq_len:,}; RoPE base {rope.theta:g}{stretch}",
        f"device  {platform.backend} on {platform.device_name}, dp {setup.layout.dp} x cp {setup.layout.cp}",
    ]
    if asked.corpus:
        lines.append(f"data    {show(config.data.val) if config.data.val else 'held out from data.train'}")
    return "\n".join(lines)


def _describe(out: Path, config: Config, status: dict[str, object]) -> None:
    relevant = {name: value for name, value in settings_of(config).items() if name.startswith(_DESCRIBED)}
    (out / CONFIG).write_text(as_toml(relevant), encoding="utf-8")
    write_json(out / STATUS, status)

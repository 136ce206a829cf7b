"""`evaluate`, for both backends."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from common.caller import tell_caller
from common.cluster.entry import told_by_first_rank
from common.cluster.job import find_job
from common.config.keys import settings_of, show
from common.config.schema import Config
from common.config.sources import as_toml
from common.files import write_outputs
from common.runs.run_folder import CONFIG, STATUS
from common.runs.tables import EVAL
from common.step.backend import Engine, Platform, Setup
from common.tools.evaluation.arguments import Evaluation, parse_evaluation
from common.tools.evaluation.folder import open_folder
from common.tools.evaluation.harness import Harness, run_harness
from common.tools.evaluation.identity import record_of
from common.tools.evaluation.loss import save_loss, score_text
from common.tools.evaluation.passkey import retrieve, save_passkey
from common.tools.evaluation.stored_model import KEYS_THAT_APPLY, start_frozen
from common.tools.evaluation.tasks import run_tasks, save_tasks
from common.tools.harness.requests import Answerer
from common.tools.standalone import on_every_rank
from common.training.console import Console
from common.training.validation import score_rows
from common.wording import count_of

_DESCRIBED = ("model.", *KEYS_THAT_APPLY)


def run(engine: Engine, program: str, arguments: list[str]) -> int:
    with told_by_first_rank(find_job(os.environ)):
        asked = parse_evaluation(program, arguments)
    return on_every_rank(engine, asked.config, partial(_on_rank, engine, asked))


def _on_rank(engine: Engine, asked: Evaluation, setup: Setup) -> None:
    config, peers, stored = setup.config, setup.peers, asked.trained.stored
    say = Console(speaks=peers.rank == 0).say
    rows = setup.layout.dp * config.train.micro_batch_size
    step = stored.manifest.step if stored.manifest else 0
    harness = peers.agree("the harness", lambda: Harness(asked.harness) if asked.harness and not peers.rank else None)
    read = asked.trained.weights(peers)
    backend = start_frozen(engine, replace(setup, config=_for_passkeys(asked, config)))
    folder = open_folder(asked.out, record_of(asked, setup, backend.platform), stored, setup.warn)

    def save_and_show(save: Callable[..., str], *results: object) -> None:
        say("\n" + peers.from_first("the results", lambda: save(out, *results)))

    with ExitStack() as held:
        out = Path(peers.from_first("the results folder", lambda: str(held.enter_context(folder))))
        peers.agree("the load", lambda: backend.load(read, 0))
        say(_heading(asked, setup, backend.platform))
        if asked.corpus:
            losses, by_source = score_text(backend, setup, asked.corpus, asked.windows, rows)
            save_and_show(save_loss, step, losses, by_source, config.eval.position_bins, asked.trained.context)
        if passkeys := asked.passkeys:
            trials = len(passkeys.lengths) * len(passkeys.depths) * len(passkeys.keys)
            say(f"\nasking for {count_of(trials, 'passkey', ',')}")
            score = partial(score_rows, backend, rows_at_once=rows)
            save_and_show(save_passkey, list(retrieve(passkeys, rows, config.data.seq_len, score)))
        if asked.tasks:
            save_and_show(save_tasks, run_tasks(backend, peers, asked.tasks, rows, out, say), asked.trained.context)
        if asked.harness:
            run_harness(harness, Answerer(backend, setup, asked.harness.subject), peers, out, say)
        status = {"state": "evaluated", "step": step, "backend": engine.name, "parent": str(stored.path.absolute())}
        peers.from_first("the description", lambda: _describe(out, config, status, has_loss=asked.corpus is not None))
        tell_caller("out", str(out.absolute()))
        say(f"\ntables and plots: {out}")
        peers.gather("the end", None)
        backend.close()


def _for_passkeys(asked: Evaluation, config: Config) -> Config:
    """If their prompts will share rows, the kernel must serve documents."""
    packs = asked.passkeys is not None and 2 * min(asked.passkeys.lengths) <= config.data.seq_len
    return replace(config, data=replace(config.data, document_mask=config.data.document_mask or packs))


def _heading(asked: Evaluation, setup: Setup, platform: Platform) -> str:
    config, rope, context = setup.config, setup.config.rope, asked.trained.context
    stretch = "" if rope.scaling == "none" else f", {rope.scaling} x {rope.factor:g}"
    lengths = {trial.length for trial in asked.tasks.trials} if asked.tasks else set()
    if asked.corpus or asked.passkeys:
        lengths.add(config.data.seq_len)
    if asked.harness:
        lengths.add(asked.harness.subject.max_length)
    lines = [
        f"model   {asked.trained.stored.path}" + (f", trained up to a length of {context:,}" if context else ""),
        f"length  {' / '.join(f'{length:,}' for length in sorted(lengths))}; RoPE base {rope.theta:g}{stretch}",
        f"device  {platform.backend} on {platform.device_name}, {str(setup.layout).replace('=', ' ')}",
    ]
    if asked.corpus:
        lines.append(f"data    {show(config.data.val) if config.data.val else 'held out from data.train'}")
        lines += ["        pairs: the loss is the chosen answers' cross-entropy"] if config.data.pairs else []
        lines += asked.corpus.warnings
    return "\n".join(lines)


def _describe(out: Path, config: Config, status: dict[str, object], has_loss: bool) -> None:
    """The settings that an earlier loss was scored under stay with it."""
    files = {out / STATUS: json.dumps(status, indent=1) + "\n"}
    if has_loss or not ((out / EVAL).exists() and (out / CONFIG).exists()):
        relevant = {name: value for name, value in settings_of(config).items() if name.startswith(_DESCRIBED)}
        files[out / CONFIG] = as_toml(relevant)
    write_outputs(files)

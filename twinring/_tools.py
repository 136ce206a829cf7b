"""The commands that need no backend: `prepare`, `export`, `plan` and `report`."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from common.backend.choice import backend_named
from common.config.schema import Config
from common.errors import InputError
from common.files import user_path, writing
from common.mesh.cards import CARDS
from common.planning.description import describe_nearest
from common.planning.plan import make_plan
from common.planning.timing import DEFAULT_MFU
from common.plugins import load_plugins
from common.tools.cli.export import TYPES, export_newest
from common.tools.cli.report import AXES, USUAL_OUT, write_report
from twinring._config import on_ranks
from twinring._process import Place, as_flags, as_word, run_command


def prepare(
    inputs: Place | Sequence[Place],
    out: Place,
    tokenizer: Place,
    *,
    chat: bool = False,
    chat_template: Place | None = None,
    text_field: str | None = None,
    bos: str | int | None = None,
    eod: str | int | None = None,
    literal_specials: bool = False,
    val_fraction: float | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    format: Literal["auto", "json", "text"] | None = None,
    encoding: str | None = None,
    split: Literal["file", "paragraph", "line"] | None = None,
    separator: str | None = None,
    max_record_mb: int | None = None,
    quiet: bool = False,
) -> Path:
    """Tokenizes files into shards, and returns their prefix. The keywords are the flags of `twinring prepare`."""
    reading = as_flags(text_field=text_field, format=format, encoding=encoding, max_record_mb=max_record_mb)
    documents = as_flags(split=split, separator=separator, bos=bos, eod=eod, literal_specials=literal_specials)
    chats = as_flags(chat=chat, chat_template=chat_template)
    job = as_flags(val_fraction=val_fraction, skip_bad=skip_bad, overwrite=overwrite, workers=workers)
    arguments = [
        *map(as_word, _listed(inputs)),
        *as_flags(out=out, tokenizer=tokenizer),
        *reading,
        *documents,
        *chats,
        *job,
    ]
    with writing("the preparation's temporary files"):
        return Path(run_command("twinring", ["prepare", *arguments], "out", quiet))


def export(
    source: Place,
    out: Place,
    *,
    with_optimizer: bool = False,
    dtype: Literal["fp32", "bf16", "fp64"] = "fp32",
    tokenizer: Place | None = None,
    max_file_mb: float = 5000,
    ignore_plugins: bool = False,
    adapter: bool = False,
    base: Place | None = None,
) -> Path:
    """Writes a run's newest checkpoint, or one checkpoint, as a Hugging Face folder, and returns that."""
    if dtype not in TYPES:
        raise InputError(f"dtype={dtype!r} is unknown; use {', '.join(TYPES)}")
    target = user_path(os.fspath(out))
    name, base_at = (None if place is None else os.fspath(place) for place in (tokenizer, base))
    run = user_path(os.fspath(source))
    export_newest(
        run,
        target,
        with_optimizer=with_optimizer,
        dtype=dtype,
        tokenizer=name,
        max_file_mb=max_file_mb,
        ignore_plugins=ignore_plugins,
        adapter=adapter,
        base=base_at,
    )
    return target


@dataclass(frozen=True)
class Option:
    """One layout. Its figures are estimates."""

    overrides: dict[str, Any]  # for `load_config`
    memory_gb: float  # on each card
    tokens_per_s: float  # of the whole job


def plan(
    config: Config,
    gpu: str = "h100",
    gpus: int | None = None,
    backend: str = "torch",
    *,
    mfu: float = DEFAULT_MFU,
    host_gb: float | None = None,
) -> list[Option]:
    """The layouts that fit on that many cards, the fastest first. `host_gb` is the memory of a node's host."""
    if gpu.lower() not in CARDS:
        raise InputError(f"gpu={gpu!r} is unknown; use {', '.join(CARDS)}")
    if not 0 < mfu <= 1 or (gpus is not None and gpus < 1):
        raise InputError(f"gpus={gpus} must be at least 1, and mfu={mfu} above 0 and at most 1")
    if host_gb is not None and not host_gb > 0:
        raise InputError(f"host_gb={host_gb} must be above 0")
    card, count = CARDS[gpu.lower()], gpus or config.parallel.ranks
    card = replace(card, host_gb=host_gb or card.host_gb)
    try:
        load_plugins(config.run.plugins)
        found = make_plan(on_ranks(config, count), backend_named(backend), card, count, mfu)
    finally:
        load_plugins(())
    if not found.ranked:
        reasons = describe_nearest(found.nearest, config, card) if found.nearest else []
        larger = f"; one does on {found.on_more_cards.layout.world} cards" if found.on_more_cards else ""
        warnings.warn(" ".join([f"no layout fits{larger}.", *reasons]), stacklevel=2)
    return [Option(one.changes(config), one.memory.total / 1e9, one.tokens_per_s) for one in found.ranked]


def report(runs: Place | Sequence[Place], out: Place = USUAL_OUT, *, x: Literal["step", "tokens"] = "step") -> Path:
    """Charts runs, folders of runs or evaluations into the folder `out`, and returns its HTML page."""
    if x not in AXES:
        raise InputError(f"x={x!r} is unknown; use {' or '.join(AXES)}")
    if not (folders := [user_path(os.fspath(run)) for run in _listed(runs)]):
        raise InputError("there is no run to report on; give a run folder")
    return write_report(folders, user_path(os.fspath(out)), x)[0]


def _listed(places: Place | Sequence[Place]) -> list[Place]:
    return [places] if isinstance(places, str | os.PathLike) else list(places)

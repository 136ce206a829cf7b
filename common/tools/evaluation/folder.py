"""The folder of an evaluation. It gathers one model's results, and records all that decided each kind of them."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from common.checkpoints.stored import Stored, digests_of
from common.config.build import assemble
from common.config.keys import settings_of
from common.config.sources import read_config
from common.errors import InputError
from common.files import read_json, write_json, writing
from common.plugins import loaded_plugins, plugin_name
from common.runs.lock import LOCK, RunLock
from common.runs.run_folder import CONFIG, read_status
from common.runs.tables import EVAL, TASKS, read_results
from common.tools.display import results_folder

Record = dict[str, dict[str, Any]]  # for `model` and each kind of result: what decides it, by name
Rows = list[dict[str, Any]]

PASSKEY, SAMPLES, HARNESS = "passkey.csv", "samples.jsonl", "harness.csv"
RECORD = "evaluation.json"
_OLD_RECORD = "tasks.json"  # of the releases in which only tasks could be added to
_FILES = {"loss": (EVAL,), "passkey": (PASSKEY,), "tasks": (SAMPLES, TASKS), "harness": (HARNESS,)}
_RESULTS = {"model": "results", "loss": "a loss", "passkey": "passkeys", "tasks": "answers", "harness": "scores"}


@contextmanager
def open_folder(out: Path | None, asked: Record, stored: Stored, warn: Callable[[str], None]) -> Iterator[Path]:
    """Locks a new one, or one whose results were made in the same way."""
    with ExitStack() as held:
        with writing(f"in --out={out}" if out else "the results"):
            if out is None or not _is_an_evaluation(out):
                out = results_folder(out, "evaluate")
            held.callback(RunLock(out, warn, "--out").release)
            earlier = _earlier_record(out, asked, stored)
            _require_same(out, earlier, json.loads(json.dumps(asked)))
            write_json(out / RECORD, earlier | {kind: earlier.get(kind, {}) | asked[kind] for kind in asked})
        yield out


def with_earlier_cells(table: Path, rows: Sequence[dict[str, Any]], keys: Sequence[str]) -> Rows:
    """The table's rows and the new ones. Of two for one cell, the one with more trials stays."""
    try:
        earlier = [{name: _typed(name, cell) for name, cell in row.items()} for row in read_results(table)]
        cells = {tuple(row[key] for key in keys): row for row in earlier}
        for row in rows:
            cell = tuple(row[key] for key in keys)
            if row["trials"] >= cells.get(cell, row)["trials"]:
                cells[cell] = row
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{table} is not as evaluate wrote it; restore it, or move it away") from None
    return list(cells.values())


def _typed(column: str, cell: str) -> str | float:
    return cell if column == "task" else int(cell) if column in ("length", "trials") else float(cell)


def _is_an_evaluation(out: Path) -> bool:
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    return names == {LOCK} or bool(names & {RECORD, _OLD_RECORD})


def _earlier_record(out: Path, asked: Record, stored: Stored) -> Record:
    """Of the kinds that have results. A command that failed before its first result binds nobody."""
    kinds = [kind for kind, names in _FILES.items() if any(_has_content(out / name) for name in names)]
    if not kinds:
        return {}
    record = read_json(out / RECORD) if (out / RECORD).is_file() else _from_old_record(out, asked, stored)
    if missing := [kind for kind in ("model", *kinds) if not isinstance(record.get(kind), dict)]:
        raise InputError(f"--out={out} holds {_RESULTS[missing[0]]} that its {RECORD} does not know; give a new folder")
    return {kind: record[kind] for kind in ("model", *kinds)}


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _require_same(out: Path, earlier: Record, asked: Record) -> None:
    for kind in asked:
        for name, value in asked[kind].items():
            if earlier.get(kind, {}).get(name, value) != value:
                other = ", or add --data.val=none to leave the loss as it is" if kind == "loss" else ""
                raise InputError(f"--out={out} holds {_RESULTS[kind]} under another {name}; give a new folder{other}")


def _from_old_record(out: Path, asked: Record, stored: Stored) -> Record:
    """That record knew a Hugging Face model by three weights, so the folder's place and age must vouch for the rest."""
    old = read_json(out / _OLD_RECORD)
    config = assemble(read_config(str(out / CONFIG)) if (out / CONFIG).is_file() else {})
    sample = [entry for entry in stored.table if entry.name in ("final_norm", "layers.0.qkv", "layers.0.wo")]
    if not stored.manifest and old.get("model") == "".join(digests_of(stored.plain_reader(), sample).values()):
        written = max(path.stat().st_mtime for path in stored.path.glob("*.safetensors"))
        is_same_folder = Path(str(read_status(out).get("parent"))).resolve() == stored.path.resolve()
        if not is_same_folder or written > (out / _OLD_RECORD).stat().st_mtime:
            raise InputError(
                f"--out={out} is from an earlier version, and may hold the answers of another model; give a new folder"
            )
        old["model"] = asked["model"]["model"]
    model = {name: value for name, value in old.items() if name in asked["model"]}
    plugins = {plugin.name for plugin in loaded_plugins()}
    if (out / CONFIG).is_file() and plugins != set(map(plugin_name, config.run.plugins)):
        model["run.plugins"] = None
    tasks = {name: value for name, value in old.items() if name not in model}
    if tasks.get("--haystack") == hashlib.sha256(b"").hexdigest():  # none was given, so no answer rests on one
        del tasks["--haystack"]
    tokens = sum(int(row["tokens"]) for row in read_results(out / EVAL))
    loss = {name: value for name, value in settings_of(config).items() if name in asked.get("loss", {})}
    loss["--windows"] = tokens // config.data.seq_len
    passkey = {name: old.get(name) for name in ("tokenizer", "run.seed")}
    return json.loads(json.dumps({"model": model, "tasks": tasks, "loss": loss, "passkey": passkey}))

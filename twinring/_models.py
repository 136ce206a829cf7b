"""The commands that run a stored model: `evaluate` and `generate`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.backend.choice import backend_named
from common.errors import InputError
from common.files import write_outputs, writing
from common.runs.tables import EVAL, POSITIONS, TASKS, read_results
from common.tools.evaluation.folder import HARNESS, PASSKEY
from twinring._process import Place, as_flags, as_word, run_command

Rows = list[dict[str, float]]
Prompt = str | Sequence[Mapping[str, Any]]  # a text, or the messages of a conversation
_NAMES = ("task", "metric", "filter")  # the columns that hold no number


@dataclass(frozen=True)
class Evaluation:
    out: Path  # holds the tables and plots
    loss: float | None  # None without validation data
    by_position: Rows  # first, last, loss
    passkey: Rows  # length, depth, accuracy, answer_loss
    tasks: list[dict[str, Any]] = field(default_factory=list)  # task, length, score, low, high, trials
    harness: list[dict[str, Any]] = field(default_factory=list)  # task, metric, filter, value, stderr, shots, documents


def evaluate(
    source: Place,
    overrides: Mapping[str, Any] | None = None,
    backend: str | None = None,
    *,
    out: Place | None = None,
    windows: int | None = None,
    passkey: bool = False,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
    trials: int | None = None,
    tokenizer: Place | None = None,
    quiet: bool = False,
    tasks: Sequence[str] | str | None = None,
    haystack: Place | None = None,
    chat: bool = False,
    allow_changed_plugins: bool = False,
    num_fewshot: int | None = None,
    limit: int | None = None,
    include_path: Place | None = None,
) -> Evaluation:
    """Scores a run, a checkpoint or a Hugging Face model. The keywords are the flags of `twinring evaluate`."""
    flags = as_flags(overrides, out=out, tokenizer=tokenizer, allow_changed_plugins=allow_changed_plugins)
    flags += as_flags(windows=windows, passkey=passkey, lengths=lengths, depths=depths, trials=trials)
    flags += as_flags(tasks=tasks, haystack=haystack, chat=chat)
    flags += as_flags(num_fewshot=num_fewshot, limit=limit, include_path=include_path)
    with writing("the evaluation's temporary files or output"):
        folder = Path(run_command(f"{backend_named(backend)}_impl.evaluate", [as_word(source), *flags], "out", quiet))
    losses, *tables = (_rows(folder / name) for name in (EVAL, POSITIONS, PASSKEY, TASKS, HARNESS))
    return Evaluation(folder, losses[0]["val_loss"] if losses else None, *tables)


def generate(
    source: Place,
    prompt: Prompt | Sequence[Prompt] = "",
    overrides: Mapping[str, Any] | None = None,
    backend: str | None = None,
    *,
    chat: bool = False,
    system: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_eos: bool = False,
    tokenizer: Place | None = None,
    allow_changed_plugins: bool = False,
    quiet: bool = False,
) -> Any:
    """The model's new text after a text or a conversation; after a list of those, a list of texts.

    The keywords are the flags of `twinring generate`.
    """
    is_one = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], Mapping))
    if not (prompts := [prompt] if is_one else list(prompt)):
        return []
    flags = as_flags(overrides, tokenizer=tokenizer, allow_changed_plugins=allow_changed_plugins)
    flags += as_flags(chat=chat, system=system, max_new_tokens=max_new_tokens, ignore_eos=ignore_eos)
    flags += as_flags(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    try:
        records = "".join(json.dumps(one if isinstance(one, str) else {"messages": one}) + "\n" for one in prompts)
    except TypeError as error:
        raise InputError(f"a prompt must be a text, or a list of dicts with a role and a content: {error}") from None
    with writing("the prompts' temporary file"), tempfile.TemporaryDirectory(prefix="twinring_") as folder:
        file = Path(folder, "prompts.jsonl")
        write_outputs({file: records})
        arguments = [as_word(source), f"--prompts={file}", *flags]
        texts = run_command(f"{backend_named(backend)}_impl.generate", arguments, "texts", quiet)
    return texts[0] if is_one else texts


def _rows(table: Path) -> list[dict[str, Any]]:
    """An empty cell is left out."""
    return [{name: _typed(name, cell) for name, cell in row.items() if cell} for row in read_results(table)]


def _typed(column: str, cell: str) -> Any:
    if column in _NAMES:
        return cell
    try:
        return int(cell) if cell.isdecimal() else float(cell)
    except ValueError:  # a metric of the harness may be any text
        return cell

"""`evaluate --tasks` for those of lm-evaluation-harness. It runs on rank 0, and all ranks answer its requests."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.cluster.peers import Peers
from common.errors import Fault, InputError
from common.files import unused_name, user_path, write_outputs, writing
from common.ruler.tasks import TASKS
from common.runs.tables import read_results
from common.tools.display import as_csv, inert, table
from common.tools.evaluation.folder import HARNESS, Rows
from common.tools.harness.requests import Answerer, Request, Subject

PREFIX = "lm_eval:"  # for a task of the harness that has the name of one of ours
_OWN_TASKS = f"use all, or some of {', '.join(TASKS)}"
_COLUMNS = ("task", "metric", "filter", "value", "stderr", "shots", "documents")


@dataclass(frozen=True)
class HarnessTasks:
    names: list[str]
    subject: Subject
    chat: bool
    num_fewshot: int | None
    limit: int | None
    include_path: Path | None
    lengths: Sequence[int] | None  # for the tasks that make their own prompts, as RULER's do


def split_names(given: str) -> tuple[list[str], list[str]]:
    """Our own tasks, and the harness's."""
    names = list(dict.fromkeys(filter(None, map(str.strip, given.split(",")))))
    theirs = [name for name in names if name != "all" and name not in TASKS]
    if theirs and not find_spec("lm_eval"):
        raise InputError(
            f"--tasks has {theirs[0]!r:.50}; {_OWN_TASKS}. For those of lm-evaluation-harness, "
            "in Twinring's checkout run: pip install '.[lm-eval]'"
        )
    return [name for name in names if name not in theirs], [name.removeprefix(PREFIX) for name in theirs]


class Harness:
    """Made on rank 0 before the model loads, so that a wrong name costs little."""

    def __init__(self, asked: HarnessTasks) -> None:
        from lm_eval.tasks import TaskManager

        if asked.include_path and not asked.include_path.is_dir():
            raise InputError(f"--include_path={asked.include_path} is no folder; give the one with your tasks' YAML")
        # RULER's tasks would run any code that comes with a tokenizer, so they get a plain copy.
        self._tokenizer = tempfile.TemporaryDirectory(prefix="twinring_tokenizer_")
        asked.subject.tokenizer.save(Path(self._tokenizer.name))
        metadata = {"tokenizer": self._tokenizer.name} | (
            {"max_seq_lengths": [*asked.lengths]} if asked.lengths else {}
        )
        with _as_bad_input("find its tasks"):
            self._manager = TaskManager(include_path=asked.include_path, metadata=metadata)
        self._asked = asked
        self.names = list(dict.fromkeys(found for name in asked.names for found in self._matches(name)))

    def _matches(self, name: str) -> list[str]:
        if name.endswith((".yaml", ".yml")) and user_path(name).is_file():
            return [str(user_path(name))]
        if found := self._manager.match_tasks([name]):
            return found
        raise InputError(
            f"--tasks has {name!r:.50}; {_OWN_TASKS}, a task that `lm_eval ls tasks` lists, or the YAML file of one"
        )

    def score(self, name: str, ask: Callable[[Request], list[Any]], warn: Callable[[str], None]) -> dict[str, Any]:
        from lm_eval import evaluator

        from common.tools.harness.model import HarnessModel

        asked = self._asked
        evaluator.get_git_commit_hash = lambda: None  # outside a repository, it would have git print "fatal"
        with _as_bad_input(f"score {name}"):
            return evaluator.simple_evaluate(
                HarnessModel(asked.subject, ask, warn),
                tasks=[name],
                task_manager=self._manager,
                num_fewshot=asked.num_fewshot,
                limit=asked.limit,
                apply_chat_template=asked.chat,
                torch_random_seed=None,
            )


class _OnTheMesh(BaseException):
    """Carries an error of the model's through the harness, whose own errors are the task's."""


@contextmanager
def _as_bad_input(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, Fault):
        raise
    except ImportError as error:
        raise InputError(f"lm-evaluation-harness cannot {what}: {str(error)[:500]}; install that package") from None
    except Exception as error:  # it raises all kinds, for a data set that is out of reach as for a mistake in a task
        raise InputError(
            f"lm-evaluation-harness cannot {what}: {type(error).__name__}: {str(error)[:500]}. "
            "Check the task's file, and that its data is on this machine or within reach"
        ) from None


def run_harness(harness: Harness | None, answer: Answerer, peers: Peers, out: Path, say: Callable[[str], None]) -> None:
    """Every rank calls it. Each name's results are on disk before the next begins."""
    patience_s, peers.patience_s = peers.patience_s, None  # rank 0 may download and prepare a task for any time

    def ask(request: Request) -> list[Any]:
        try:
            return answer(peers.gather("a request", request)[0])
        except Exception as error:
            raise _OnTheMesh from error

    def lead(harness: Harness) -> None:
        try:
            for name in harness.names:
                say(f"\nscoring {name} with lm-evaluation-harness")
                say(_save(out, name, harness.score(name, ask, lambda text: say(f"warning: {text}"))))
        except _OnTheMesh as carrier:  # the other ranks have met it too, or cannot be told
            raise carrier.__cause__ or carrier from None
        except InputError:
            peers.gather("a request", None)
            raise
        peers.gather("a request", None)

    def follow() -> None:
        while request := peers.gather("a request", None)[0]:
            answer(request)

    peers.agree("the harness's tasks", lambda: lead(harness) if harness else follow())
    peers.patience_s = patience_s


def _save(out: Path, name: str, results: dict[str, Any]) -> str:
    """Adds to the folder's rows, and returns what to show."""
    from lm_eval.utils import handle_non_serializable

    rows = list(_rows(results))
    by_value = {tuple(map(row.get, _COLUMNS[:3])): row for row in [*read_results(out / HARNESS), *rows]}
    stem = re.sub(r"[^\w.-]", "_", Path(name).name).removesuffix(".yaml")
    details = unused_name(out / "harness" / stem, f"{stem}.json")
    with writing(details.parent):
        details.parent.mkdir(exist_ok=True)
    write_outputs(
        {details: json.dumps(results, default=handle_non_serializable), out / HARNESS: as_csv([*by_value.values()])}
    )
    shown = [[f"{cell:.4f}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows]
    is_part = any(sizes["effective"] < sizes["original"] for sizes in results["n-samples"].values())
    return table(_COLUMNS, shown) + ("\nWith --limit, these are not the scores that papers report." if is_part else "")


def _rows(results: dict[str, Any]) -> Rows:
    """The harness names a value `METRIC,FILTER`."""
    rows = []
    for task, values in results["results"].items():
        shots = results["n-shot"].get(task, "")
        documents = results["n-samples"].get(task, {}).get("effective", values.get("sample_len", ""))
        for name, value in values.items():
            metric, _, chosen = name.partition(",")
            was_not_asked = metric.isdecimal() and value == -1  # RULER's mark for such a length
            if chosen and not metric.endswith("_stderr") and not was_not_asked:
                stderr = values.get(f"{metric}_stderr,{chosen}")
                cells = task, metric, chosen, value, stderr if isinstance(stderr, float) else "", shots, documents
                as_written = [inert(cell) if isinstance(cell, str) else cell for cell in cells]
                rows.append(dict(zip(_COLUMNS, as_written, strict=True)))
    return rows

"""Answers from a backend, and their scores."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from common.backend.decoding import greedy
from common.ruler.prompts import Prompts, Trial
from common.ruler.tasks import TASKS
from common.step.backend import Backend

BAR = 0.856  # RULER's: what Llama 2 7B scores at 4K tokens
_Z = 1.96


class Sample(NamedTuple):
    """A line of samples.jsonl."""

    task: str
    length: int
    trial: int
    score: float
    answers: list[str]
    output: str
    output_ids: list[int]
    prompt_ids: list[int]


@dataclass(frozen=True)
class Tasks:
    """What is asked, and the tokens that end an answer."""

    prompts: Prompts
    trials: list[Trial]
    ends: list[int]

    def score(self, backend: Backend, rows: int, on_progress: Callable[[], None]) -> list[dict[str, Any]]:
        """Every rank calls it."""
        scores = {}
        for sample in attempt(backend, self.prompts, self.trials, rows, self.ends):
            scores[Trial(*sample[:3])] = sample.score
            on_progress()
        return cells(scores)


def attempt(
    backend: Backend, prompts: Prompts, trials: Sequence[Trial], rows: int, ends: Collection[int]
) -> Iterator[Sample]:
    """Every rank calls it. The backend takes `rows` prompts at a time, so a last few are filled up with copies."""
    for (task, length), alike in groupby(trials, lambda trial: trial[:2]):
        cell = list(alike)
        for first in range(0, len(cell), rows):
            some = cell[first : first + rows]
            built = [prompts.build(trial) for trial in some]
            ids = [built[row % len(built)].ids for row in range(rows)]
            outputs = greedy(backend, ids, length, TASKS[task].new_tokens, ends)
            for trial, prompt, output in zip(some, built, outputs, strict=False):
                text = prompts.tokenizer.decode(output)
                yield Sample(*trial, share_found(prompt.answers, text), prompt.answers, text, output, prompt.ids)


def share_found(answers: Sequence[str], output: str) -> float:
    return sum(answer.lower() in output.lower() for answer in answers) / len(answers)


def cells(scores: Mapping[Trial, float]) -> list[dict[str, Any]]:
    """The rows of tasks.csv."""
    by_cell: dict[tuple[str, int], list[float]] = {}
    for trial, score in scores.items():
        by_cell.setdefault(trial[:2], []).append(score)
    rows = []
    for (task, length), values in by_cell.items():
        mean = sum(values) / len(values)
        low, high = interval(mean, len(values))
        rows.append({"task": task, "length": length, "score": mean, "low": low, "high": high, "trials": len(values)})
    return rows


def interval(share: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval. It takes each trial as all or nothing, so with partial scores it errs on the wide side."""
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def tasks_at_every_length(rows: Sequence[Mapping[str, Any]]) -> set[str]:
    """Means over different tasks cannot be compared, so only these go into one."""
    lengths = {row["length"] for row in rows}
    return {task for task, count in Counter(row["task"] for row in rows).items() if count == len(lengths)}


def mean_by_length(rows: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    tasks = tasks_at_every_length(rows)
    by_length: dict[int, list[float]] = {}
    for row in sorted(rows, key=lambda row: row["length"]):
        if row["task"] in tasks:
            by_length.setdefault(row["length"], []).append(row["score"])
    return {length: sum(scores) / len(scores) for length, scores in by_length.items()}


def effective_length(means: Mapping[int, float]) -> int | None:
    """The longest at which the mean is over the bar, as it is at all shorter ones."""
    passed = None
    for length in sorted(means):
        if means[length] <= BAR:
            break
        passed = length
    return passed

"""From a task to the ids of a prompt that fills a length, for any tokenizer."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from common.data.chat.sandbox import Unrenderable
from common.data.chat_template import ChatTemplate
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.files import read_text, user_path
from common.ruler.tasks import TASKS

MAX_HAYSTACK_MB = 64
_FULL_ENOUGH = 0.995
_TEMPLATES_DAY = datetime(2025, 1, 1)  # some write today's date, and a prompt must depend on the seed alone


class Trial(NamedTuple):
    task: str
    length: int  # of the prompt and the new tokens together
    number: int


def trials_of(tasks: Sequence[str], lengths: Sequence[int], count: int) -> list[Trial]:
    """`count` for each task and length, one length after another."""
    return [Trial(task, length, number) for length, task, number in product(lengths, tasks, range(count))]


class Prompt(NamedTuple):
    ids: list[int]
    answers: list[str]


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    seed: int
    haystack: str = ""
    chat: bool = False

    def build(self, trial: Trial) -> Prompt:
        """The largest size that fits, or nearly. Tokens grow about evenly with the size, so a few guesses find it."""
        room = trial.length - TASKS[trial.task].new_tokens
        fits, best = 0, self._of_size(trial, 0)
        if len(best.ids) > room:
            raise InputError(
                f"{trial.task} takes {len(best.ids) + trial.length - room} tokens or more with this tokenizer, so a "
                f"length of {trial.length} is too short; give a longer one, or leave that task out"
            )
        shortest = len(best.ids)
        too_large = room * 64  # no tokenizer gets that many characters into a token
        size = 8
        while too_large - fits > 1 and len(best.ids) < _FULL_ENOUGH * room:
            prompt = self._of_size(trial, size)
            if len(prompt.ids) <= room:
                fits, best = size, prompt
            else:
                too_large = size
            aim = (1 + _FULL_ENOUGH) / 2 * room
            guess = min(32 * size, round(size * (aim - shortest) / max(1, len(prompt.ids) - shortest)))
            size = guess if fits < guess < too_large else min(2 * fits + 1, (fits + too_large) // 2)
        return best

    def check(self, tasks: Sequence[str], shortest: int, vocab_size: int) -> None:
        """Refuses now what would fail later."""
        for task in tasks:
            if (largest := max(self.build(Trial(task, shortest, 0)).ids)) >= vocab_size:
                raise InputError(
                    f"the model has no row for the token {self.tokenizer.decode([largest])!r} in {task}; "
                    "use the tokenizer that it was trained with"
                )

    def specimen(self) -> list[int]:
        """A short prompt, which shows how the tokenizer and the chat template treat every prompt."""
        return self._of_size(Trial("vt", 0, 0), 0).ids

    def _of_size(self, trial: Trial, size: int) -> Prompt:
        random = np.random.default_rng((self.seed, zlib.crc32(trial.task.encode()), trial.length, trial.number))
        question = TASKS[trial.task].ask(random, size, self.haystack)
        if not self.chat:
            begin = [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]
            return Prompt(begin + self.tokenizer.encode(f"{question.text} {question.answer_start}"), question.answers)
        try:
            turn = self.template.render([{"role": "user", "content": question.text}], prompts=True)
        except Unrenderable as error:
            raise InputError(f"the chat template cannot render a task: {error}; evaluate without it") from None
        return Prompt(self.tokenizer.encode(turn + question.answer_start), question.answers)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.of_model(self.tokenizer, _TEMPLATES_DAY)


def chosen_tasks(names: Sequence[str], has_haystack: bool, key: str, haystack_key: str) -> list[str]:
    """`all` is every task that can run."""
    names = [name.strip() for entry in names for name in entry.split(",")]
    if names == ["all"]:
        return [name for name, task in TASKS.items() if has_haystack or not task.needs_text]
    for name in names:
        if name not in TASKS:
            raise InputError(f"{key} has {name!r:.50}; use all, or some of {', '.join(TASKS)}")
        if TASKS[name].needs_text and not has_haystack:
            raise InputError(f"{name} hides its needles in a text of yours; give a text file as {haystack_key}")
    return list(dict.fromkeys(names))


def read_haystack(name: str | None) -> str:
    if name is None:
        return ""
    text = read_text(user_path(name), MAX_HAYSTACK_MB).strip()
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character, as binary files do; give a plain text file, such as a book")
    if not text:
        raise InputError(f"{name} holds no text to hide needles in; give a plain text file, such as a book")
    return text + "\n"

"""The tasks as text. Each makes a question of any `size`, which grows with that number and has no unit of its own."""

import re
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.ruler.words import distinct_words

Random = np.random.Generator
_NOISE = "The tide comes in. The boats go out. The gulls wait on the wall. Then it all starts again."
_SENTENCE_END = re.compile(r"[.!?\n]\s|[\u3002\uff01\uff1f]")
_NEAR = 400  # characters within which a sentence must end, for a needle to wait for it


class Question(NamedTuple):
    text: str
    answer_start: str  # the model goes on from here, so that it answers at once, and a base model too
    answers: list[str]


@dataclass(frozen=True)
class Task:
    ask: Callable[[Random, int, str], Question]  # from a generator, the size, and the user's text
    new_tokens: int
    needs_text: bool = False


@dataclass(frozen=True)
class _Needles:
    """Find the values that belong to some keys. Unasked keys are there to mislead."""

    haystack: str  # noise, text or needles
    keys: int = 1
    asked: int = 1
    values_a_key: int = 1
    long_keys: bool = False
    long_values: bool = False

    def __call__(self, random: Random, size: int, text: str) -> Question:
        misleading = size if self.haystack == "needles" else 0
        count = self.keys + misleading
        keys = _uuids(random, count) if self.long_keys else distinct_words(random, count, fewest_parts=2)
        owners = np.repeat(keys, self.values_a_key).tolist()
        values = _uuids(random, len(owners)) if self.long_values else _numbers(random, len(owners))
        noun = "code" if self.long_values else "number"
        lines = [f"A secret {noun} of {key} is {value}." for key, value in zip(owners, values, strict=True)]
        needles = random.permutation(lines[: self.keys * self.values_a_key]).tolist()
        if self.haystack == "text":
            body = _hidden_in_text(random, needles, text, size)
        else:
            body = _hidden_in_lines(random, needles, lines[len(needles) :] if misleading else [_NOISE] * size)
        answers = values[: self.asked * self.values_a_key]
        subject = f"the secret {noun}{'s' * (len(answers) > 1)} of {_listed(keys[: self.asked])}"
        verb = "are" if len(answers) > 1 else "is"
        return Question(
            f"Secret {noun}s are hidden in the text below. Note them, since you will be asked about them.\n"
            f"{body}\nWhat {verb} {subject}?",
            f"According to the text, {subject} {verb}",
            answers,
        )


def _variables(random: Random, size: int, _text: str) -> Question:
    """Follow a chain of four assignments. A short example, with its answer, comes first."""
    names = _spelled(random, 8, string.ascii_uppercase, 5)

    def chain(names: list[str], value: int, lines: int) -> Question:
        assignments = [f"SET {name} = {source}." for name, source in zip(names, [value, *names], strict=False)]
        return Question(
            f"Follow the assignments in this text.\n{_hidden_in_lines(random, assignments, [_NOISE] * lines)}\n"
            f"Which variables end up with the value {value}?",
            f"The {len(names)} variables with the value {value} are",
            names,
        )

    first, second = (10_000 + random.choice(90_000, 2, replace=False)).tolist()
    return _after_example(chain(names[5:], first, 1), chain(names[:5], second, size))


def _common_words(random: Random, size: int, _text: str) -> Question:
    """Pick ten words that come up 30 times, among others that come up 3 times. A short list has fewer of both."""
    entries = 64 + size
    often = min(30, max(6, entries // 30))
    seldom = max(1, often // 10)
    others = (entries - 10 * often) // seldom
    words = distinct_words(random, 10 + others + 5)

    def listing(common: list[str], others: list[str], often: int, seldom: int) -> Question:
        entries = random.permutation(common * often + others * seldom)
        numbered = " ".join(f"{number}. {word}" for number, word in enumerate(entries, start=1))
        return Question(
            f"In this numbered list, some words come up much more often than the rest.\n{numbered}\n"
            f"Which {len(common)} words come up most often?",
            f"The {len(common)} words that come up most often are",
            common,
        )

    return _after_example(listing(words[-2:], words[-5:-2], 3, 1), listing(words[:10], words[10:-5], often, seldom))


def _frequent_words(random: Random, size: int, _text: str) -> Question:
    """Pick the three most frequent made-up words. The nth is 1 / n^2 as frequent as the first, which is only dots."""
    counts = [(50 + size) // rank**2 for rank in range(1, int((50 + size) ** 0.5) + 1)]
    words = ["...", *_spelled(random, len(counts) - 1, string.ascii_lowercase, 6)]
    body = " ".join(random.permutation(np.repeat(words, counts)))
    return Question(
        f"This text is in code. Count how often each coded word comes up, and pass over the dots.\n{body}\n"
        "Which three coded words come up most often?",
        "The three coded words that come up most often are",
        words[1:4],
    )


TASKS = {
    "niah_single_1": Task(_Needles("noise"), 128),
    "niah_single_2": Task(_Needles("text"), 128, needs_text=True),
    "niah_single_3": Task(_Needles("text", long_values=True), 128, needs_text=True),
    "niah_multikey_1": Task(_Needles("text", keys=4), 128, needs_text=True),
    "niah_multikey_2": Task(_Needles("needles"), 128),
    "niah_multikey_3": Task(_Needles("needles", long_keys=True, long_values=True), 128),
    "niah_multivalue": Task(_Needles("text", values_a_key=4), 128, needs_text=True),
    "niah_multiquery": Task(_Needles("text", keys=4, asked=4), 128, needs_text=True),
    "vt": Task(_variables, 30),
    "cwe": Task(_common_words, 120),
    "fwe": Task(_frequent_words, 50),
}


def _after_example(example: Question, question: Question) -> Question:
    solved = f"{example.text} {example.answer_start} {', '.join(example.answers)}."
    return question._replace(text=f"{solved}\n\n{question.text}")


def _hidden_in_lines(random: Random, needles: list[str], lines: list[str]) -> str:
    """At random depths, in their own order."""
    lines = list(lines)
    places = np.sort(random.integers(0, len(lines) + 1, len(needles)))
    for place, needle in reversed(list(zip(places, needles, strict=True))):
        lines.insert(place, needle)
    return "\n".join(lines)


def _hidden_in_text(random: Random, needles: list[str], text: str, size: int) -> str:
    """In `size` characters from some sentence on. A text that is too short repeats."""
    start = _next_sentence(text, int(random.integers(len(text))))
    straw = text[start : start + size]
    if len(straw) < size:
        straw += (text * (size // len(text) + 1))[: size - len(straw)]
    cuts = sorted(_next_sentence(straw, int(depth * size)) for depth in random.random(len(needles)))
    parts = [straw[a:b].strip() for a, b in zip([0, *cuts], [*cuts, size], strict=True)]
    return " ".join(filter(None, (piece for pair in zip(parts, [*needles, ""], strict=True) for piece in pair)))


def _next_sentence(text: str, place: int) -> int:
    end = _SENTENCE_END.search(text, place, place + _NEAR)
    return end.end() if end else place


def _numbers(random: Random, count: int) -> list[str]:
    return [str(10**6 + number) for number in random.choice(9 * 10**6, count, replace=False)]


def _uuids(random: Random, count: int) -> list[str]:
    return [str(uuid.UUID(bytes=random.bytes(16), version=4)) for _ in range(count)]


def _spelled(random: Random, count: int, letters: str, length: int) -> list[str]:
    """Distinct, and of random letters."""
    digits = np.unravel_index(random.choice(len(letters) ** length, count, replace=False), (len(letters),) * length)
    return ["".join(letters[digit] for digit in word) for word in np.transpose(digits)]


def _listed(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"

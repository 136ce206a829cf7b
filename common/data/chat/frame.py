"""What a template writes around an answer, learnt from the gaps between the texts of trial conversations."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from common.data.chat.dialect import ANSWER, CALL, QUESTION, RESULT, Dialect
from common.data.chat.sandbox import Message, Unrenderable
from common.data.chat.trace import END_THINK, THINK, Tracer
from common.data.pairs import common_length

Words = list[str]  # a text, cut into added tokens, words and single characters


class Frame:
    def __init__(self, tracer: Tracer, dialect: Dialect, added_tokens: Sequence[str], end_of_text: str | None) -> None:
        self._tracer, self._dialect, self._added, self._end_of_text = tracer, dialect, set(added_tokens), end_of_text
        tokens = [re.escape(token) for token in sorted(added_tokens, key=len, reverse=True)]
        self.added_token = re.compile(rf"\s*?(?:{'|'.join(tokens) or '(?!)'})")
        self._word = re.compile("|".join([*tokens, THINK, END_THINK, r"\w+", "."]), re.DOTALL)

        self._before_earlier, self._after_earlier, before_last, after_last = self._gaps([QUESTION, ANSWER] * 2)
        if not before_last:  # the template takes a single exchange only
            before_last, after_last = self._before_earlier, self._after_earlier = self._gaps([QUESTION, ANSWER])
        (after_question,), (prompt,) = self._gaps([QUESTION]), self._gaps([QUESTION], prompts=True)

        # The header is what a prompt and every answer share, less the question's end and any reasoning block.
        opening = _shared(self._before_earlier, before_last)
        opening = _shared(opening, prompt) if prompt != after_question else opening
        opening = list(takewhile(lambda word: word not in (THINK, END_THINK), opening))
        self._header = opening[len(_shared(opening, after_question)) :]
        if not "".join(self._header).strip():
            self._header = opening
        self.header = "".join(self._header)
        fillers = {"".join(gap[len(opening) :]) for gap in (self._before_earlier, before_last, prompt)}
        self.fillers = sorted(fillers, key=len, reverse=True)  # what may follow it, such as an empty reasoning block

        # A few templates end with the next header, though nobody asked for a prompt.
        always_prompts = bool(self._header) and "".join(after_last).endswith(self.header)
        self._after_last = after_last[: max(1, len(after_last) - len(self._header))] if always_prompts else after_last
        self.ends = self._ends()
        self.is_plain_words = not (self._tokens(self._after_earlier) and self._tokens(self._after_last))

    @cached_property
    def other_openings(self) -> list[str]:
        """What an answer follows where the header is missing: a beginning of it, or the end of a tool's result."""
        beginnings = ["".join(self._header[:size]) for size in range(len(self._header) - 1, 0, -1)]
        after_result = self._gaps([QUESTION, CALL, RESULT, ANSWER])[2]
        closing = takewhile(lambda word: word not in (THINK, END_THINK), after_result)
        return [*filter(str.strip, beginnings), *reversed(self._tokens(list(closing)))]

    @cached_property
    def call_ends(self) -> list[str]:
        """A call may end with a token of its own, such as `<|call|>`."""
        after_call = self._gaps([QUESTION, CALL])[1]
        if set(after_call) & set(self.ends):
            return self.ends
        if self._tokens(self._after_last):
            return self.ends + self._tokens(after_call)[-1:]
        before_result = self._gaps([QUESTION, CALL, RESULT, ANSWER])[1]  # here the next header ends a turn
        return self.ends + self._tokens(before_result[len(_shared(after_call, before_result)) :])[:1]

    def _ends(self) -> list[str]:
        """The last answer may end with another token than the earlier ones. Where two tokens end each, the second."""
        shared = _shared(self._after_earlier, self._after_last)
        if not (first := self._tokens(shared)[:1]):
            return self._tokens(self._after_last)[:1] + self._tokens(self._after_earlier)[:1]
        run = list(takewhile(self._added.__contains__, shared[shared.index(first[0]) :]))
        return [self._end_of_text] if self._end_of_text and self._end_of_text in run else run[-1:]

    def _tokens(self, words: Words) -> list[str]:
        return [word for word in words if word in self._added]

    def _gaps(self, trial: list[Message], prompts: bool = False) -> list[Words]:
        """What the template writes after each message's text. All are empty if it cannot write the trial."""
        with suppress(Unrenderable):
            trace = self._tracer.trace(self._dialect.messages(trial), self._dialect.trial_tools, prompts)
            starts = {piece.turn: piece.start for piece in reversed(trace.found)} | {len(trial): len(trace.text)}
            stops = {piece.turn: piece.stop for piece in trace.found}
            if not trace.dropped:
                return [self._word.findall(trace.text[stops[turn] : starts[turn + 1]]) for turn in range(len(trial))]
        return [[] for _ in trial]


def _shared(one: Words, other: Words) -> Words:
    return one[: common_length(one, other)]

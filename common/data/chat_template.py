"""Renders a conversation as transformers' `apply_chat_template` does, checks the result, and finds the answers in it.

Most templates do not mark their answers, and many drop what they have no place for. Rendering longer and longer
beginnings shows neither, since some templates rewrite earlier turns. The work is done in `common.data.chat`:

1. `dialect` spells the conversation as this template wants it.
2. `trace` renders it in the `sandbox`, and finds each of the record's texts in the result.
3. `omissions` refuses it if one is missing.
4. `answers` widens the assistant's texts to whole answers, by the template's `frame`.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from common.data.added_tokens import named_templates
from common.data.chat.answers import answer_spans
from common.data.chat.dialect import REASONING, Dialect
from common.data.chat.frame import Frame
from common.data.chat.omissions import dropped, require_whole
from common.data.chat.sandbox import Message, Template, Unrenderable
from common.data.chat.trace import THINK, Span, Trace, Tracer, Untraceable, holds, inline_reasoning, leaves
from common.data.tokenizer import Tokenizer
from common.errors import InputError

__all__ = ["ChatTemplate", "Message", "Span", "Unrenderable"]

_NOT_OPTIONS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")


class _Setting:
    """A template under one choice of options, with what trials have shown of it."""

    def __init__(self, template: Template, tokenizer: Tokenizer, options: dict[str, Any], has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self.tracer = Tracer(template, {**tokenizer.named_tokens, "documents": None, **options})
        self.dialect = Dialect(self.tracer, has_tools, THINK in template.source or THINK in tokenizer.added_tokens)

    @cached_property
    def frame(self) -> Frame:
        end_of_text = self._tokenizer.named_tokens.get("eos_token")
        return Frame(self.tracer, self.dialect, self._tokenizer.added_tokens, end_of_text)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, name: str, now: datetime | None = None) -> None:
        """`name` is the tokenizer's, for messages."""
        if not tokenizer.chat_template:
            raise InputError(f"tokenizer {name} has no chat template; use an instruct model's, or give --chat_template")
        sources = named_templates(tokenizer.chat_template)
        if "default" not in sources:
            raise InputError(f"{name} has no default chat template; give --chat_template, one of {list(sources)}")
        self._tokenizer = tokenizer
        now = now or datetime.now()
        self._templates = {key: Template(sources[key], name, now) for key in ("default", "tool_use") if key in sources}
        self._setting = lru_cache(64)(self._new_setting)

    @classmethod
    def of_model(cls, tokenizer: Tokenizer, now: datetime | None = None) -> "ChatTemplate":
        """To prompt a stored model with."""
        if not tokenizer.chat_template:
            raise InputError("the model's tokenizer has no chat template; ask in plain text, or give another tokenizer")
        return cls(tokenizer, "the model's tokenizer", now)

    def render(
        self,
        messages: Sequence[Message],
        prompts: bool = False,
        tools: Any = None,
        options: dict[str, Any] | None = None,
    ) -> str:
        """With `prompts`, the text ends where the model's next answer begins. Answers may be dropped, nothing else."""
        options = options or {}
        setting = self._setting(json.dumps(options), bool(tools))
        _require_read(setting.tracer.template, options | {"tools": tools})
        messages, tools = setting.dialect.messages(messages), setting.dialect.tools(tools)
        with suppress(Untraceable):
            trace = setting.tracer.trace(messages, tools, prompts, answers=False)
            require_whole(trace, messages, tools, options.get("documents"))
            return trace.text
        return setting.tracer.render(messages, tools, prompts)

    def answers(
        self, messages: Sequence[Message], tools: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[str, list[list[Span]]]:
        """The text, and in it the spans of each assistant message, with the token that ends its turn."""
        options = options or {}
        setting = self._setting(json.dumps(options), bool(tools))
        _require_read(setting.tracer.template, options | {"tools": tools})
        spelled, tools = setting.dialect.messages(messages), setting.dialect.tools(tools)
        try:
            trace = setting.tracer.trace(spelled, tools)
            require_whole(trace, spelled, tools, options.get("documents"))
            spans = list(answer_spans(trace, spelled, setting.frame).values())
        except Untraceable:
            trace = setting.tracer.trace(spelled, tools, answers=False)
            spans = _generated(trace, messages)
            require_whole(trace, spelled, tools, options.get("documents"))
            return trace.text, spans
        if len(spans) == 1 and spans[0] and trace.found[-1].stop == len(trace.text):
            raise Unrenderable(
                "the chat template writes nothing after the answer, so the model would not learn to stop "
                "(write {{ eos_token }} there in a copy, for --chat_template)"
            )
        return trace.text, spans

    @cached_property
    def turn_end_id(self) -> int | None:
        ends = self._setting("{}", False).frame.ends
        return self._tokenizer.token_id(ends[0]) if ends else None

    def _new_setting(self, options: str, has_tools: bool) -> _Setting:
        template = self._templates["tool_use" if has_tools and "tool_use" in self._templates else "default"]
        return _Setting(template, self._tokenizer, json.loads(options), has_tools)


def _require_read(template: Template, options: dict[str, Any]) -> None:
    """A switch that the template lacks loses nothing: it would change no prompt in use either."""
    for name, value in options.items():
        if value and name in _NOT_OPTIONS:
            raise Unrenderable(f"its chat_template_kwargs set {name}, which is no option for a finished conversation")
        if value and value is not True and name not in template.variables:
            raise dropped(f"the {name}" if name in ("tools", "documents") else f"{name[:40]} in chat_template_kwargs")


def _generated(trace: Trace, messages: Sequence[Message]) -> list[list[Span]]:
    """Where marks cannot follow the answers, the template's own `{% generation %}` must show them, at full length."""
    answers = [(turn, message) for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if len(trace.generated) != len(answers):
        raise Untraceable
    for (turn, answer), (start, stop) in zip(answers, trace.generated, strict=True):
        reasoning, content = inline_reasoning(answer["content"]) or (answer.get(REASONING, ""), answer["content"])
        names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        held = [reasoning if turn == answers[-1][0] else "", content, *names]
        if not holds(trace.text[start:stop], "".join(leaves(held))):
            raise dropped(f"a part of the answer, its reasoning or its tool calls in message {turn + 1}")
    return [[span] for span in trace.generated]

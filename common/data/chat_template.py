"""Renders a conversation as transformers' `apply_chat_template` does, and finds the answers in the result.

Most templates do not mark their answers. Rendering longer and longer beginnings does not find them either, since some
templates rewrite earlier turns. So the conversation is rendered a second time, with a private character at each end of
every message's content. If that gives the same text once those are taken out, they show exactly where the content lies.

An answer that the template takes apart, for its tool calls or its reasoning, is found by its frame: from the words
that open an assistant's turn to the token that ends it. Both are learnt from a small trial conversation.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from common.data.tokenizer import FileTokenizer, Tokenizer
from common.errors import InputError

Message = dict[str, Any]
Span = tuple[int, int]

_OPEN, _CLOSE, _GENERATED_OPEN, _GENERATED_CLOSE = map(chr, range(0x10FFF0, 0x10FFF4))
_TAKEN_APART = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_OTHER_TURN_ENDS = ("<|eom_id|>", "<|call|>")  # after a tool call


class Unrenderable(Exception):
    """The template refuses this conversation, or hides where its answers are."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, name: str, now: datetime | None = None) -> None:
        """`name` is the tokenizer's, for messages."""
        found = tokenizer.chat_template if isinstance(tokenizer, FileTokenizer) else None
        if not (found and isinstance(tokenizer, FileTokenizer)):
            raise InputError(f"tokenizer {name} has no chat template; use an instruct model's, or give --chat_template")
        self._tokenizer = tokenizer
        self._now = now or datetime.now()
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": self._now.strftime}
        try:
            self._templates = {key: environment.from_string(text) for key, text in named_templates(found).items()}
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise InputError(
                f"the chat template of {name} is not valid Jinja ({error}); give --chat_template"
            ) from None
        if "default" not in self._templates:
            raise InputError(
                f"{name} has no default chat template; give --chat_template, one of {list(self._templates)}"
            )
        added = sorted(tokenizer.added_tokens, key=len, reverse=True)
        self._added_token = re.compile(rf"\s*?({'|'.join(map(re.escape, added)) or '(?!)'})")

    def render(self, messages: Sequence[Message], tools: Any = None, prompts: bool = False) -> str:
        """With `prompts`, the text ends where the model's next answer begins."""
        return re.sub(f"[{_GENERATED_OPEN}{_GENERATED_CLOSE}]", "", self._render(messages, tools, prompts))

    def answers(self, messages: Sequence[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and in it each assistant message's content with the token that ends its turn."""
        text, generated = _without_marks(self._render(messages, tools), _GENERATED_OPEN, _GENERATED_CLOSE)
        count = sum(message["role"] == "assistant" for message in messages)
        # A template may trim the content, which it cannot do from outside the marks.
        for mark in (_mark_whole, _mark_trimmed):
            if len(spans := self._find(text, messages, tools, mark)) == count:
                return text, spans
        if len(generated) == count:
            return text, generated
        raise Unrenderable(
            "the chat template does not show where each answer lies (put {% generation %} and {% endgeneration %} "
            "around them in a copy, for --chat_template)"
        )

    @cached_property
    def turn_end_id(self) -> int | None:
        end = self._frame[2]
        return self._tokenizer.token_id(end) if end else None

    def _find(self, text: str, messages: Sequence[Message], tools: Any, mark: Callable[[str], str]) -> list[Span]:
        answers = [message for message in messages if message["role"] == "assistant"]
        all_plain = all(map(_is_plain, answers))
        # To search for frames, the others' content must be known too: it may quote one.
        is_marked = [_is_plain(m) and (m["role"] == "assistant" or not all_plain) for m in messages]
        marked = [m | {"content": mark(m["content"])} if yes else m for m, yes in zip(messages, is_marked, strict=True)]
        same, contents = _without_marks(self.render(marked, tools), _OPEN, _CLOSE)
        if same != text or len(contents) != sum(is_marked):
            return []
        roles = [message["role"] for message, yes in zip(messages, is_marked, strict=True) if yes]
        plain = [span for span, role in zip(contents, roles, strict=True) if role == "assistant"]
        spans = [(start, self._past_turn_end(text, stop)) for start, stop in plain]
        return spans if all_plain else sorted(spans + self._framed(text, contents, spans))

    def _past_turn_end(self, text: str, stop: int) -> int:
        """Where no special token follows, as in a template of plain words, the next token ends the turn."""
        end = self._added_token.match(text, stop)
        return end.end() if end else min(len(text), stop + 1)

    def _framed(self, text: str, contents: list[Span], known: list[Span]) -> list[Span]:
        header, filler, end = self._frame
        if not (header and end):
            return []
        for start, stop in contents:
            text = text[:start] + _OPEN * (stop - start) + text[stop:]
        ends = "|".join(map(re.escape, (end, *_OTHER_TURN_ENDS)))
        turns = re.finditer(f"{re.escape(header)}(?:{re.escape(filler)})?(.*?(?:{ends}))", text, re.DOTALL)
        return [turn.span(1) for turn in turns if not any(turn.start() < stop <= turn.end() for _, stop in known)]

    @cached_property
    def _frame(self) -> tuple[str, str, str | None]:
        """What opens an answer, what the template may add before its content, and the token that ends it."""
        question = [{"role": "user", "content": _OPEN}]
        try:
            whole = self.render([*question, {"role": "assistant", "content": _CLOSE}])
            prompt = self.render(question, prompts=True).removeprefix(self.render(question))
        except Unrenderable:
            return "", "", None
        between, _, after = whole.rpartition(_OPEN)[2].partition(_CLOSE)
        end = self._added_token.match(after)
        # Some prompts go on past the header, as with an opening `<think>`.
        header = next((prompt[:size] for size in range(len(prompt), 0, -1) if prompt[:size] in between), "")
        header = header or between.rstrip(" ")
        return header, between.rpartition(header)[2] if header else "", end[1] if end else None

    def _render(self, messages: Sequence[Message], tools: Any, prompts: bool = False) -> str:
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        try:
            return template.render(self._tokenizer.named_tokens | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Unrenderable(f"the chat template refuses it ({str(error)[:300]})") from None


def named_templates(found: Any) -> dict[str, str]:
    """tokenizer_config.json holds one text, or a list of named ones."""
    if isinstance(found, str):
        return {"default": found}
    entries = found if isinstance(found, list) else []
    return {str(entry.get("name")): str(entry.get("template")) for entry in entries if isinstance(entry, dict)}


def _is_plain(message: Message) -> bool:
    content = message.get("content")
    if message["role"] != "assistant":
        return isinstance(content, str) and message["role"] == "user" and bool(content.strip())
    return isinstance(content, str) and "</think>" not in content and not any(map(message.get, _TAKEN_APART))


def _mark_whole(content: str) -> str:
    return _OPEN + content + _CLOSE


def _mark_trimmed(content: str) -> str:
    core = content.strip()
    return content.replace(core, _mark_whole(core), 1) if core else _mark_whole("")


def _without_marks(text: str, opening: str, closing: str) -> tuple[str, list[Span]]:
    pairs = enumerate(re.finditer(f"{opening}[^{opening}{closing}]*{closing}", text))
    spans = [(pair.start() - 2 * count, pair.end() - 2 * count - 2) for count, pair in pairs]
    return text.replace(opening, "").replace(closing, ""), spans


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates mark their answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body).set_lineno(line)

    def enclose(self, caller: Callable[[], str]) -> str:
        return _GENERATED_OPEN + caller() + _GENERATED_CLOSE


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

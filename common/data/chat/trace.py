"""Follows every text of a conversation through a chat template.

The conversation is rendered twice: as it is, and with numbered marks around each of its texts. If the two agree once
the marks are taken out, the marks show where each text lies. A text whose marks are missing was dropped.

A template may trim a text, or cut it at a word such as `</think>`. So the marks go around the stretches between the
words that the template looks for, inside any white space. Each such stretch is a piece.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from common.data.chat.sandbox import Message, Template, Unrenderable

Span = tuple[int, int]
Kind = Literal["text", "reasoning", "tool call", "arguments", "tools"]

THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
_OTHER_FIELDS: dict[str, Kind] = {
    **dict.fromkeys((*REASONING_FIELDS, "tool_plan"), "reasoning"),
    **dict.fromkeys(("functions", "tools"), "tools"),
    "function_calls": "tool call",
}
# Unicode keeps these characters for a program's own use. `tojson` or `string` may write them as escapes.
_OPEN, _CLOSE, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])([0-9]+|g){_END}")
_ESCAPED_MARK = re.compile(r"\\+u(fdd[01])([0-9]+)\\+ufdd2")
_GENERATION = "g"


class Untraceable(Unrenderable):
    def __init__(self) -> None:
        super().__init__(
            "the chat template does not show where each answer lies (put {% generation %} and {% endgeneration %} "
            "around them in a copy, for --chat_template)"
        )


@dataclass(slots=True)
class Piece:
    turn: int
    kind: Kind
    text: str
    lead: str = ""  # what stands before it in the record, if it is the first of its field
    trail: str = ""  # and after it, if it is the last
    start: int = -1  # where it was first written
    stop: int = -1


class Trace(NamedTuple):
    text: str
    found: list[Piece]  # in the order of the text
    dropped: list[Piece]
    generated: list[Span]  # by the template's own `{% generation %}`


class Tracer:
    def __init__(self, template: Template, variables: dict[str, Any]) -> None:
        self.template = template
        self._variables = variables | {"_generation_marks": _marks(_GENERATION)}
        words = {word.strip() for word in template.sought if re.search(r"[^\w\s]", word) and re.search(r"\w", word)}
        longest_first = sorted({THINK, END_THINK, *words}, key=lambda word: (-len(word), word))
        self._cuts = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def render(self, messages: Sequence[Message], tools: Any = None, prompts: bool = False) -> str:
        return _unmarked(self._render([messages], tools, prompts)[0])[0]

    def trace(self, messages: Sequence[Message], tools: Any, prompts: bool = False, answers: bool = True) -> Trace:
        """Without `answers`, the assistant's messages are not followed."""
        marker = _Marker(self._cuts)
        marked = [
            marker.message(turn, message) if answers or message["role"] != "assistant" else message
            for turn, message in enumerate(messages)
        ]
        plain, with_marks = self._render([messages, marked], tools, prompts)
        text, generated = _unmarked(plain)
        same, places = _unmarked(_ESCAPED_MARK.sub(lambda mark: chr(int(mark[1], 16)) + mark[2] + _END, with_marks))
        if same != text:
            raise Untraceable
        found: list[Piece] = []
        dropped: list[Piece] = []
        for number, piece in enumerate(marker.pieces):
            piece.start, piece.stop = places.get(str(number), [(-1, -1)])[0]
            is_whole = piece.start >= 0 and holds(text[piece.start : piece.stop], piece.text)
            (found if is_whole else dropped).append(piece)
        return Trace(text, sorted(found, key=lambda piece: piece.start), dropped, generated.get(_GENERATION, []))

    def _render(self, conversations: list[Sequence[Message]], tools: Any, prompts: bool) -> list[str]:
        return self.template.render(conversations, self._variables | {"tools": tools, "add_generation_prompt": prompts})


def holds(written: str, text: str) -> bool:
    """A template may escape a text, or change its case and its white space. None of those makes it shorter."""
    return written == text or len("".join(written.split())) >= len("".join(text.split()))


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """The reasoning with which an answer begins, and the rest. Where a prompt opens the block, `<think>` is missing."""
    before, closed, after = content.partition(END_THINK)
    if closed and before.lstrip().startswith(THINK):
        return before.lstrip().removeprefix(THINK), after
    is_quoted = THINK in before or before.endswith((" ", "`", '"', "'"))
    return (before, after) if closed and not is_quoted else None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Of a tool call or of a tool, in the nested form or the flat one."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def leaves(value: Any, keys: bool = False) -> Iterator[Any]:
    """The texts, numbers and truth values in a JSON value. With `keys`, its keys too."""
    if isinstance(value, dict):
        yield from value if keys else ()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from leaves(item, keys)
    elif value is not None:
        yield value


def is_spelled(value: Any, text: str) -> bool:
    """As it is, as JSON writes it, or as Python does."""
    if not isinstance(value, str):
        return str(value) in text or json.dumps(value) in text
    value = value.strip()
    spellings = (json.dumps(value, ensure_ascii=False), json.dumps(value), repr(value))
    return value in text or any(spelling[1:-1] in text for spelling in spellings)


class _Marker:
    def __init__(self, cuts: re.Pattern[str]) -> None:
        self._cuts = cuts
        self.pieces: list[Piece] = []

    def message(self, turn: int, message: Message) -> Message:
        marked = dict(message)
        content = message.get("content")
        if is_parts(content):
            marked["content"] = [part | {"text": self._content(turn, message, part["text"])} for part in content or ()]
        elif content is not None:
            marked["content"] = self._content(turn, message, content)
        for field in _OTHER_FIELDS.keys() & message.keys():
            marked[field] = self._value(turn, _OTHER_FIELDS[field], message[field])
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(turn, call) for call in message["tool_calls"]]
        return marked

    def _content(self, turn: int, message: Message, content: Any) -> Any:
        if message["role"] == "assistant" and (inline := inline_reasoning(content)) and inline[0].strip():
            reasoning, closed, rest = content.partition(END_THINK)
            return self._text(turn, "reasoning", reasoning + closed) + self._text(turn, "text", rest)
        return self._value(turn, "text", content)

    def _call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        marked = function | {"name": self._piece(turn, "tool call", function["name"])}
        if isinstance(arguments := function.get("arguments"), str):
            marked["arguments"] = self._piece(turn, "arguments", arguments)
        elif arguments:
            marked["arguments"] = self._value(turn, "tool call", arguments)
        return marked if function is call else call | {"function": marked}

    def _value(self, turn: int, kind: Kind, value: Any) -> Any:
        """Keys stay as they are, since a template may sort them."""
        if isinstance(value, dict):
            return {key: self._value(turn, kind, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(turn, kind, item) for item in value]
        return self._text(turn, kind, value) if isinstance(value, str) else value

    def _text(self, turn: int, kind: Kind, text: str) -> str:
        first = len(self.pieces)
        parts = self._cuts.split(text)
        parts[::2] = [self._piece(turn, kind, part) for part in parts[::2]]
        marked = "".join(parts)
        if len(self.pieces) > first:
            self.pieces[first].lead = marked.partition(_OPEN)[0]
            self.pieces[-1].trail = marked.rpartition(_END)[2]
        return marked

    def _piece(self, turn: int, kind: Kind, text: str) -> str:
        if not (core := text.strip()):
            return text
        opening, closing = _marks(str(len(self.pieces)))
        self.pieces.append(Piece(turn, kind, core))
        return text.replace(core, opening + core + closing, 1)


def is_parts(content: Any) -> bool:
    """Whether a message's content is a list of texts, in the form that the templates of vision models want."""
    return isinstance(content, list) and all(isinstance(p, dict) and p.keys() == {"type", "text"} for p in content)


def _marks(name: str) -> tuple[str, str]:
    return _OPEN + name + _END, _CLOSE + name + _END


def _unmarked(text: str) -> tuple[str, dict[str, list[Span]]]:
    """The text without its marks, and where in it the marks of each name stood."""
    places: dict[str, list[Span]] = {}
    opened: dict[str, int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        side, name = mark.groups()
        place = mark.start() - removed
        removed += len(mark[0])
        if side == _OPEN:
            opened[name] = place
        elif name in opened:
            places.setdefault(name, []).append((opened.pop(name), place))
    return _MARK.sub("", text), places

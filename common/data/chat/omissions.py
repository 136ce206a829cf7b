"""Holds a rendered conversation against its record, and refuses it if anything is missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from common.data.chat.sandbox import Message, Unrenderable
from common.data.chat.trace import Piece, Span, Trace, function_of, is_parts, is_spelled, leaves

_CONTENTS = {"system": "system prompt", "developer": "system prompt", "user": "question", "assistant": "answer"}


def require_whole(trace: Trace, messages: Sequence[Message], tools: Any = None, documents: Any = None) -> None:
    if (omitted := next(_omissions(trace, messages, tools, documents), None)) is not None:
        raise dropped(omitted)


def dropped(what: str) -> Unrenderable:
    return Unrenderable(f"the chat template drops {what} (prepare's --chat_template takes one that writes it)")


def _omissions(trace: Trace, messages: Sequence[Message], tools: Any, documents: Any) -> Iterator[str]:
    last_answer = max((turn for turn, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    written = {piece.turn for piece in trace.found}
    for piece in trace.dropped:
        # A template drops earlier turns' reasoning in use too. That must not leave an empty answer.
        if piece.kind != "reasoning" or piece.turn == last_answer or piece.turn not in written:
            yield _described(piece, messages)
    for piece in trace.found:
        if piece.kind == "arguments" and trace.text[piece.start - 1 : piece.start] == '"':
            yield f"the form of the arguments in message {piece.turn + 1}, {piece.text[:40]!r}: it wants a JSON object"
    yield from _unmarked_omissions(trace, messages)
    if tools or documents:
        edges = [0, *(edge for piece in trace.found for edge in (piece.start, piece.stop)), len(trace.text)]
        rest = "".join(trace.text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        for tool in tools or ():
            if missing := [word for word in _essentials(tool) if not is_spelled(word, rest)]:
                yield f"{str(missing[0])[:40]!r} from the list of tools"
        if missing := [word for word in leaves(documents) if not is_spelled(word, rest)]:
            yield f"{str(missing[0])[:40]!r} from the documents"


def _described(piece: Piece, messages: Sequence[Message]) -> str:
    what = _CONTENTS.get(messages[piece.turn]["role"], "tool result") if piece.kind == "text" else piece.kind
    what = "tool call's arguments" if piece.kind == "arguments" else what
    return f"the {what} in message {piece.turn + 1}, {piece.text[:40]!r}"


def _unmarked_omissions(trace: Trace, messages: Sequence[Message]) -> Iterator[str]:
    """Keys and numbers cannot carry marks. They must stand between the texts of the messages on either side."""
    extents: dict[int, Span] = {}
    for turn, run in groupby(trace.found, key=lambda piece: piece.turn):
        if messages[turn]["role"] not in ("system", "developer"):  # a template may move those
            pieces = list(run)
            extents.setdefault(turn, (pieces[0].start, pieces[-1].stop))
    turns = sorted(extents)
    marked = {(piece.turn, piece.text) for piece in trace.found}
    for turn, message in enumerate(messages):
        values = [function_of(call).get("arguments") for call in message.get("tool_calls") or ()]
        values += [] if is_parts(message.get("content")) else [message.get("content")]
        if not (values := [value for value in values if value is not None and not isinstance(value, str)]):
            continue
        before, after = bisect_left(turns, turn), bisect_right(turns, turn)
        start = extents[turns[before - 1]][1] if before else 0
        stop = extents[turns[after]][0] if after < len(turns) else len(trace.text)
        around = trace.text[start:stop]
        for word in leaves(values, keys=True):
            if (turn, word) not in marked and not is_spelled(word, around):
                what = "tool call" if message.get("tool_calls") else "tool result"
                yield f"{str(word)[:40]!r} from the {what} in message {turn + 1}"


def _essentials(tool: Any) -> list[Any]:
    """A tool's name, its description and the names of its parameters. Templates abridge the rest of a schema."""
    if not isinstance(tool, dict):
        return list(leaves(tool))
    function = function_of(tool)
    parameters = function.get("parameters")
    names = parameters.get("properties") if isinstance(parameters, dict) else None
    return [*leaves([function.get("name"), function.get("description")]), *(names if isinstance(names, dict) else ())]

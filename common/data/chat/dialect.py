"""Spells a conversation as one template wants it.

Templates disagree on where reasoning goes, on whether a call's arguments are an object or JSON text, and on much else.
Each question is settled once, by a small trial conversation: the first spelling that comes through whole is taken.
If none does, the usual one stands, and the record is refused for what the template then drops.
"""

import hashlib
import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from common.data.chat.omissions import require_whole
from common.data.chat.sandbox import Message, Unrenderable
from common.data.chat.trace import END_THINK, REASONING_FIELDS, THINK, Tracer, function_of, inline_reasoning

REASONING = REASONING_FIELDS[0]  # where a conversation has it before it is spelled
RESULT_ROLES = ("tool", "ipython", "function", "environment")

QUESTION = {"role": "user", "content": "Where?"}
ANSWER = {"role": "assistant", "content": "Here."}
_FUNCTION = {"name": "locate", "arguments": {"place": "pier"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "trial0001", "type": "function", "function": _FUNCTION}],
}
RESULT = {"role": "tool", "name": "locate", "tool_call_id": "trial0001", "content": "north"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A name."}}, "required": []}
_TOOL = {"name": "locate", "description": "Finds a place.", "parameters": _PARAMETERS}
_ID_LENGTH = 9


class _CallForm(NamedTuple):
    is_flat: bool = False  # {"name": ...} in place of {"function": {"name": ...}}
    omits_empty_content: bool = False
    as_text: bool = False  # the arguments


class Dialect:
    def __init__(self, tracer: Tracer, has_tools: bool, knows_think: bool) -> None:
        """`knows_think`: the template or the tokenizer has `<think>`."""
        self._tracer, self._has_tools, self._knows_think = tracer, has_tools, knows_think
        self._roles = {"user": "user", "assistant": "assistant", "system": "system"}

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        if any(message.get("tool_calls") for message in messages) and self._needs_short_ids:
            messages = _with_short_ids(messages)
        last_question = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=-1)
        spelled = []
        for turn, message in enumerate(messages):
            message = message | {"role": self._role(message["role"])}
            if message["role"] == "assistant":
                message = self._with_reasoning(message, is_current=turn > last_question)
            if not isinstance(message["content"], str) and not self._takes_objects:
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
            spelled.append(_with_calls(message, self._call_form) if message.get("tool_calls") else message)
        return _as_parts(spelled) if self._wants_parts else spelled

    def tools(self, tools: list[Any] | None) -> list[Any] | None:
        return [self._tool(tool) for tool in tools] if tools else None

    @cached_property
    def trial_tools(self) -> list[Any] | None:
        return self.tools([_nested(_TOOL)]) if self._has_tools else None

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict) or "name" not in function_of(tool):
            return tool
        takes_flat, takes_nested = self._tool_forms
        if function_of(tool) is tool:
            return _nested(tool) if takes_nested and not takes_flat else tool
        return function_of(tool) if takes_flat and not takes_nested else tool

    def _role(self, role: str) -> str:
        if role not in self._roles:
            if role == "developer":
                trials = {role: [{"role": role, "content": "Be brief."}, QUESTION, ANSWER], "system": []}
            else:
                trials = {name: self._round(RESULT | {"role": name}) for name in (role, *RESULT_ROLES)}
            working = (name for name, trial in trials.items() if not trial or self._passes(trial))
            self._roles[role] = next(working, role)
        return self._roles[role]

    def _with_reasoning(self, message: Message, is_current: bool) -> Message:
        """`is_current`: no question follows, so a template would keep its reasoning."""
        inline = inline_reasoning(message["content"])
        if inline and not message.get(REASONING):
            if self._takes_inline_reasoning or not self._reasoning_field:
                return message
            message = message | {REASONING: inline[0].strip("\n"), "content": inline[1].lstrip("\n")}
        if not message.get(REASONING):
            return message
        rest = {key: value for key, value in message.items() if key != REASONING}
        if not self._reasoning_field and self._knows_think and is_current and not inline:
            return rest | {"content": f"{THINK}\n{message[REASONING].strip()}\n{END_THINK}\n\n{message['content']}"}
        return rest | {self._reasoning_field or REASONING: message[REASONING]}

    @cached_property
    def _takes_inline_reasoning(self) -> bool:
        """Not if it cuts the reasoning out of the content, or writes an empty block of its own before it."""
        text = self._passes([QUESTION, ANSWER | {"content": f"{THINK}Hm.{END_THINK}{ANSWER['content']}"}])
        answer = text.rpartition(QUESTION["content"])[2]
        return bool(text) and max(answer.count(THINK), answer.count(END_THINK)) <= 1

    @cached_property
    def _reasoning_field(self) -> str | None:
        """Some templates write reasoning only before a tool call."""
        fields = [field for field in REASONING_FIELDS if field in self._tracer.template.fields]
        working = (
            field
            for is_call, field in product((False, True), fields)
            if self._passes([QUESTION, (_with_calls(CALL, self._call_form) if is_call else ANSWER) | {field: "Hm."}])
        )
        return next(working, None)

    @cached_property
    def _wants_parts(self) -> bool:
        plain = [QUESTION, ANSWER]
        tools = [_nested(_TOOL)] if self._has_tools else None
        if self._written(plain, tools):
            return False
        text = self._written(_as_parts(plain), tools)
        return bool(text) and "'text': " not in text  # else it has only printed the list

    @cached_property
    def _tool_forms(self) -> tuple[bool, bool]:
        """Whether it takes a flat tool, and whether a nested one."""
        trial = _as_parts([QUESTION, ANSWER]) if self._wants_parts else [QUESTION, ANSWER]
        flat, nested = (bool(self._written(trial, [tool], with_tools=True)) for tool in (_TOOL, _nested(_TOOL)))
        return flat, nested

    @cached_property
    def _call_form(self) -> _CallForm:
        def works(form: _CallForm) -> bool:
            text = self._passes([QUESTION, _with_calls(CALL, form)])
            return bool(text) and str(_FUNCTION["arguments"]) not in text  # as Python writes an object, it is no JSON

        forms = (_CallForm(*choices) for choices in product((False, True), repeat=3))
        return next(filter(works, forms), _CallForm())

    @cached_property
    def _needs_short_ids(self) -> bool:
        """As Mistral's templates do."""
        long_id = CALL | {"tool_calls": [_nested(_FUNCTION) | {"id": "call_0123456789"}]}
        short, long = (self._passes([QUESTION, _with_calls(call, self._call_form)]) for call in (CALL, long_id))
        return bool(short) and not long

    @cached_property
    def _takes_objects(self) -> bool:
        """As a tool's result."""
        return bool(self._passes(self._round(RESULT | {"role": self._role("tool"), "content": {"side": "north"}})))

    def _round(self, result: Message) -> list[Message]:
        call = _with_calls(CALL, self._call_form)
        return [QUESTION, call if self._passes([QUESTION, call]) else ANSWER, result, ANSWER]

    def _passes(self, trial: list[Message]) -> str:
        return self._written(_as_parts(trial) if self._wants_parts else trial, self.trial_tools)

    def _written(self, trial: list[Message], tools: Any, with_tools: bool = False) -> str:
        """The trial's text, or nothing if the template refuses it or drops a part."""
        with suppress(Unrenderable):
            trace = self._tracer.trace(trial, tools)
            require_whole(trace, trial, tools if with_tools else None)
            return trace.text
        return ""


def _nested(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _as_parts(messages: list[Message]) -> list[Message]:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _with_calls(message: Message, form: _CallForm) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = call["function"] | {"arguments": _arguments(call["function"]["arguments"], form.as_text)}
        rest = {key: value for key, value in call.items() if key != "function"}
        calls.append(rest | function if form.is_flat else call | {"function": function})
    spelled = message | {"tool_calls": calls}
    if form.omits_empty_content and not message["content"]:
        del spelled["content"]
    return spelled


def _arguments(given: Any, as_text: bool) -> Any:
    if as_text:
        return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    with suppress(ValueError, RecursionError):
        if isinstance(given, str) and isinstance(parsed := json.loads(given, strict=False), dict):
            return parsed
    return given


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """A result without an id answers the oldest call that is still open."""

    def short(given: object) -> str:
        is_fit = isinstance(given, str) and len(given) == _ID_LENGTH
        return str(given) if is_fit else hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]

    renamed, unanswered = [], deque[str]()
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [call | {"id": short(call.get("id") or (turn, place))} for place, call in enumerate(calls)]
            unanswered = deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] in RESULT_ROLES:
            oldest = unanswered.popleft() if unanswered else None
            message = message | {"tool_call_id": short(message.get("tool_call_id") or oldest)}
        renamed.append(message)
    return renamed

"""From a record in any of the usual forms to one conversation."""

import json
from dataclasses import dataclass
from typing import Any

from common.data.batch import IGNORED
from common.data.chat_template import Message
from common.data.prepare.records import Broken, matching_name

LISTS = ("messages", "conversations", "conversation")
FIELDS = (*LISTS, "system", "tools", "prompt", "completion", "input_ids", "labels")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}  # ShareGPT's


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Any
    learnt: list[bool]  # for each of the assistant's messages


@dataclass(frozen=True)
class Completion:
    """Two plain texts, which no template frames."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Labelled:
    ids: list[int]
    counted: list[bool]


def example_of(record: Any, field: str | None) -> Conversation | Completion | Labelled:
    """`field` names the list of messages, if it has none of the usual names."""
    if isinstance(record, list):
        record = {field or "messages": record}
    if not isinstance(record, dict):
        raise Broken("it is no JSON object")
    names = {name: matching_name(name, record) for name in (*FIELDS, *filter(None, [field]))}
    found = {name: record[key] for name, key in names.items() if key and record[key] is not None}
    if listed := next((name for name in ([field] if field else LISTS) if name in found), None):
        return _conversation([], _messages(found[listed]), found)
    if {"input_ids", "labels"} <= found.keys():
        return _labelled(found["input_ids"], found["labels"])
    if not {"prompt", "completion"} <= found.keys():
        raise Broken(
            f"it has no messages, conversations, prompt and completion, or input_ids and labels, but only "
            f"{[name[:40] for name in record][:20]} (--text_field names another list of messages)"
        )
    prompt, completion = found["prompt"], found["completion"]
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return _conversation(_messages(prompt, "user"), _messages(completion, "assistant"), found)
    if not completion:
        raise Broken("it has no answer: its completion is empty")
    return Completion(prompt, completion)


def _conversation(context: list[Message], rest: list[Message], record: dict[str, Any]) -> Conversation:
    """No answer in the `context` counts, and none with OpenAI's `weight` of 0."""
    messages = context + rest
    learnt = [False for message in context if message["role"] == "assistant"]
    learnt += [message.get("weight") != 0 for message in rest if message["role"] == "assistant"]
    answers = [message for message in messages if message["role"] == "assistant"]
    if not any(counts and (m.get("content") or m.get("tool_calls")) for m, counts in zip(answers, learnt, strict=True)):
        raise Broken("it has no answer from the assistant")
    if record.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": record["system"]}, *messages]
    return Conversation(messages, _unwrapped(record.get("tools"), "tools") or None, learnt)


def _messages(value: Any, role_of_text: str | None = None) -> list[Message]:
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    value = _unwrapped(value, "messages")
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise Broken("its messages are no list of objects")
    return [_message(message) for message in value]


def _message(given: Message) -> Message:
    name = given.get("role", given.get("from"))
    if not isinstance(name, str) or name.strip().lower() not in _ROLES:
        raise Broken(f"the role {name!r:.60} is unknown (the roles are {', '.join(_ROLES)})")
    message = {key: value for key, value in given.items() if key not in ("from", "value")}
    message["role"] = _ROLES[name.strip().lower()]
    content = given.get("content", given.get("value"))
    if name == "function_call":
        calls = _unwrapped(content, "function_call")
        message["tool_calls"] = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str) and (content is None or message["role"] not in ("tool", "ipython", "function")):
        raise Broken(f"a message of the {message['role']} has no text")
    return message | {"content": content}


def _labelled(ids: Any, labels: Any) -> Labelled:
    """As transformers takes them: a label stands under its own token, not shifted."""
    if not (isinstance(ids, list) and isinstance(labels, list) and all(type(x) is int for x in (*ids, *labels))):
        raise Broken("its input_ids and labels are no lists of whole numbers")
    if len(ids) != len(labels) or any(label not in (IGNORED, token) for token, label in zip(ids, labels, strict=True)):
        raise Broken(f"each of its labels must be {IGNORED} or the id at the same place, not shifted")
    counted = [label != IGNORED for label in labels]
    if not any(counted[1:]):
        raise Broken(f"it has no answer: every label is {IGNORED}")
    return Labelled(ids, counted)


def _unwrapped(value: Any, name: str) -> Any:
    """Tables often hold a list as the text of its JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise Broken(f"its {name} is a text, but no JSON") from None

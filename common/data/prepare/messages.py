"""From the usual spellings of a message to one: `role`, `content`, and perhaps `reasoning_content` and `tool_calls`."""

import json
import re
from typing import Any

from common.data.chat.dialect import REASONING, RESULT_ROLES
from common.data.chat.sandbox import Message
from common.data.chat.trace import REASONING_FIELDS
from common.data.prepare.records import Broken

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
SAID = ("content", REASONING, "tool_calls", "function_calls")  # the fields that hold what a message says
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", *RESULT_ROLES)}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "ai": "assistant"}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's: the content is the call
_ROLES |= dict.fromkeys(_CALL_ROLES, "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "tool_response", "tool_results"), "tool")
_CONTENTS = ("content", "value", "text", "parts", "refusal")
_SWITCHES = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's and ms-swift's
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_OTHER_CALLS = re.compile(r"(?!function_calls$).*(calls?|tool_?uses?)")  # OLMo's templates write `function_calls`
_OTHER_REASONING = re.compile(r"(reasoning|think|thought)(?!_?(effort|tokens|signature)).*")


def messages_of(value: Any, role_of_text: str | None = None) -> list[Message]:
    """With `role_of_text`, a text is one message of that role, unless it is the JSON of some messages."""
    if role_of_text and not isinstance(value, list | dict) and not is_json_messages(value):
        return [{"role": role_of_text, "content": value if isinstance(value, str) else json.dumps(value)}]
    value = unwrapped(value, "messages")
    if isinstance(value, dict):
        value = _from_columns(value)
    if isinstance(value, list):
        value = [unwrapped(item, "message") if isinstance(item, str) and item[:1] == "{" else item for item in value]
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise Broken("its messages are no list of objects")
    return [message for given in value for message in _messages(given)]


def is_learnt(answer: Message) -> bool:
    switches = {name: answer[name] for name in _SWITCHES if name in answer}
    for name, value in switches.items():
        if value not in (0, 1):
            raise Broken(f"an answer's {name} is {value!r:.40}, but it can only count (1) or not (0)")
    return all(switches.values())


def unwrapped(value: Any, name: str) -> Any:
    """Tables often hold a list or an object as the text of its JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise Broken(f"its {name} is a text, but no JSON") from None


def is_json_messages(value: Any) -> bool:
    try:
        parsed = unwrapped(value, "messages") if str(value).startswith("[") else None
    except Broken:
        return False
    return bool(parsed) and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in parsed or ())


def _from_columns(value: dict[str, Any]) -> list[Any]:
    """`datasets` stores a sequence of objects as an object of lists. Any other object is a single message."""
    if not all(isinstance(column, list) for column in value.values()) or len(set(map(len, value.values()))) != 1:
        return [value]
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _messages(given: Message) -> list[Message]:
    """More than one where the message carries tools' results."""
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    name = message.pop("from", None)
    name = message.get("role", name)
    if not isinstance(name, str) or (name := name.strip().lower()) not in _ROLES:
        raise Broken(f"the role {name!r:.60} is unknown (the roles are {', '.join(_ROLES)})")
    role = message["role"] = _ROLES[name]
    if media := next((field for field in MEDIA if message.get(field)), None):
        raise Broken(f"a message of the {role} has {media}, and only text can be learnt")
    contents = [message.pop(field) for field in _CONTENTS if field in message]
    content = next(filter(None, contents), contents[0] if contents else None)
    calls = [call for field in ("tool_calls", "function_call") for call in _listed(message.pop(field, None), field)]
    reasonings = [
        message.pop(field)
        for field in REASONING_FIELDS
        if isinstance(message.get(field), str | list | dict) and message[field]
    ]
    results: list[Message] = []
    if name in _CALL_ROLES and not calls:
        calls, content = _listed(content, name), ""
    if isinstance(content, dict) and role not in RESULT_ROLES:
        content = [content]
    if isinstance(content, list) and (role not in RESULT_ROLES or _are_parts(content)):
        content = _from_parts(content, reasonings, calls, results)
    if content is None and (calls or reasonings or message.get("function_calls")):
        content = ""
    if type(content) in (int, float) and role not in RESULT_ROLES:
        content = json.dumps(content)
    if content is None or not (isinstance(content, str) or role in RESULT_ROLES):
        raise Broken(f"a message of the {role} has no text")
    if (calls or reasonings) and role != "assistant":
        raise Broken(f"a message of the {role} has tool calls or reasoning, which only the assistant's can have")
    if not all(isinstance(reasoning, str) and reasoning == reasonings[0] for reasoning in reasonings):
        raise Broken("an answer's reasoning is not one text")
    for field, value in message.items():
        is_unread = _OTHER_CALLS.fullmatch(field) or (not reasonings and _OTHER_REASONING.fullmatch(field))
        if is_unread and value and isinstance(value, str | list | dict):
            raise Broken(f"a message's {field[:40]!r} is not read (name it tool_calls or {REASONING})")
    message["content"] = content
    if reasonings:
        message[REASONING] = reasonings[0]
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    responses = [_response(item) for item in _listed(message.pop("tool_responses", None), "tool_responses")]
    return results if results and not (content or calls) else [*results, message, *responses]


def _listed(value: Any, name: str) -> list[Any]:
    value = unwrapped(value, name) or []
    items = [unwrapped(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise Broken(f"its {name} is no object and no list of objects")
    return [item for item in items if any(item.values())]  # a table fills an absent one with nulls


def _are_parts(content: list[Any]) -> bool:
    """A tool's result may also be a list of data."""
    kinds = (*_TEXT_PARTS, *MEDIA, "image_url", "input_image", "input_audio")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _from_parts(parts: list[Any], reasonings: list[Any], calls: list[Any], results: list[Message]) -> str:
    """The text. Reasoning, calls and results, as in Anthropic's and Mistral's records, are added to those lists."""
    texts, thoughts = [], []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        text = next((part[field] for field in ("text", kind, "content", "value") if part.get(str(field))), "")
        if kind in REASONING_FIELDS or (part.get("thought") is True):
            thoughts.append(_from_parts(text, [], [], []) if isinstance(text, list) else str(text))
        elif kind in ("tool_use", "tool_call"):
            calls.append({key: value for key, value in part.items() if key != "type"})
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
            results += _messages(result)
        elif kind in _TEXT_PARTS and isinstance(text, str) and (text or isinstance(part.get("text"), str)):
            texts.append(text)
        else:
            raise Broken(f"a message has a part of type {part.get('type') or list(part)!r:.60}, which is not text")
    if any(thoughts):
        reasonings.append("".join(thoughts))
    return "".join(texts)


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's nested form. Its arguments stay an object or JSON text, until the template's wish is known."""
    given = {key: value for key, value in given.items() if value is not None}
    if "function" not in given:
        given = {key: given.pop(key) for key in ("id", "type") if key in given} | {"function": given}
    function = unwrapped(given["function"], "tool call")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
        raise Broken("a tool call has no name")
    function = {key: value for key, value in function.items() if value is not None}
    aliases = [function.pop(field) for field in ("parameters", "args", "input") if field in function]
    arguments: Any = next(filter(None, [function.get("arguments"), *aliases]), {})
    if not isinstance(arguments, dict | str):
        raise Broken(f"the arguments of the tool call {function['name'][:40]!r} are no object")
    if isinstance(arguments, str) and arguments.startswith('"{'):  # encoded twice already
        arguments = unwrapped(arguments, "tool call's arguments")
    call = given if "type" in given else {"type": "function"} | given
    return call | {"function": function | {"arguments": arguments}}


def _response(given: dict[str, Any]) -> Message:
    """Gemma's records keep a tool's result in the answer that called it."""
    if given.get("response") is None:
        raise Broken("one of its tool_responses has no response")
    return {"role": "tool", "name": given.get("name"), "content": given["response"]}

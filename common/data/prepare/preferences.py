"""From a record with `chosen` and `rejected` to a preference pair: two conversations, or three plain texts."""

from dataclasses import dataclass
from typing import Any

from common.data.chat.sandbox import Message
from common.data.chat.trace import REASONING_FIELDS
from common.data.pairs import common_length
from common.data.prepare.conversations import (
    LISTS,
    PREFERENCES,
    QUESTIONS,
    Conversation,
    conversation_of,
    first_of,
    history_of,
    needs_template,
    question_of,
)
from common.data.prepare.messages import SAID, is_json_messages, messages_of
from common.data.prepare.records import Broken

EQUAL = "its chosen and rejected answers are equal, so it prefers nothing"


@dataclass(frozen=True)
class TextPair:
    """Plain texts, which no template frames."""

    prompt: str
    chosen: str
    rejected: str


@dataclass(frozen=True)
class ChatPair:
    """Each holds the prompt too."""

    chosen: Conversation
    rejected: Conversation


def is_pair(record: dict[str, Any]) -> bool:
    """A table may give conversations these columns too, and leave them empty."""
    if any(record.get(name) for name in PREFERENCES):
        return True
    return all(record.get(name) in ("", []) for name in PREFERENCES) and not first_of(record, LISTS)


def pair_of(record: dict[str, Any], has_template: bool) -> TextPair | ChatPair:
    for name in PREFERENCES:
        if name not in record:
            raise Broken(f"it is half a preference pair: it has no {name}")
        if isinstance(record[name], bool):
            raise Broken(f"its {name} is true or false, where a preference pair has an answer")
        if record[name] in ("", [], {}):
            raise _empty(name)
    # Beside two answers, reasoning is that of whoever judged them.
    record = {name: value for name, value in record.items() if name not in REASONING_FIELDS}
    return _text_pair(record) if _is_plain(record, has_template) else _chat_pair(record)


def _is_plain(record: dict[str, Any], has_template: bool) -> bool:
    texts = [record.get("prompt", ""), *(record[name] for name in PREFERENCES)]
    if not all(isinstance(text, str) and not is_json_messages(text) for text in texts):
        return False
    if "prompt" not in record and first_of(record, (*QUESTIONS, *LISTS)):
        return False
    return not needs_template(record, has_template)


def _text_pair(record: dict[str, Any]) -> TextPair:
    prompt, chosen, rejected = record.get("prompt"), record["chosen"], record["rejected"]
    if chosen == rejected:
        raise Broken(EQUAL)
    if prompt is None:
        prompt = chosen[: common_length(chosen, rejected)].removesuffix(
            " "
        )  # as in TRL, a space goes with the next word
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    for name, answer in zip(PREFERENCES, (chosen, rejected), strict=True):
        if not answer.strip():
            raise _empty(name)
    return TextPair(prompt, chosen, rejected)


def _chat_pair(record: dict[str, Any]) -> ChatPair:
    chosen, rejected = (messages_of(record[name], "assistant") for name in PREFERENCES)
    for name, side in zip(PREFERENCES, (chosen, rejected), strict=True):
        _require_answer(name, side)
    if _said(chosen) == _said(rejected):
        raise Broken(EQUAL)
    prompt = _given_prompt(record, chosen)
    if _are_whole(prompt, chosen):
        _require_held(prompt, chosen, "chosen and rejected are whole conversations")
        start = common_length(_said(chosen), _said(rejected))
    else:
        chosen, rejected, start = prompt + chosen, prompt + rejected, len(prompt)
    if not start:
        raise Broken("it has no prompt, and its chosen and rejected have no common beginning")
    for name, side in zip(PREFERENCES, (chosen, rejected), strict=True):
        _require_answer(name, side[start:])
    if _said(_before_answer(chosen[start:])) != _said(_before_answer(rejected[start:])):
        raise Broken("its chosen and rejected differ before the assistant speaks, so they answer different prompts")
    history = history_of(record)
    return ChatPair(*(conversation_of(history + side[:start], side[start:], record) for side in (chosen, rejected)))


def _given_prompt(record: dict[str, Any], chosen: list[Message]) -> list[Message]:
    """What the record holds beside its answers. A list of messages may end with a copy of the chosen one."""
    question, listed = question_of(record), first_of(record, LISTS)
    prompt = messages_of(question, "user") if question else []
    if not listed or _is_listed(question) or _asks(chosen):
        return prompt
    messages = messages_of(listed)
    if _said(messages[-len(chosen) :]) == _said(chosen):
        messages = messages[: -len(chosen)]
    elif messages and messages[-1]["role"] == "assistant":
        raise Broken("its messages end with an answer that is not the chosen one, so they are no prompt")
    _require_held(prompt, messages, "messages come before its answers")
    return messages


def _are_whole(prompt: list[Message], chosen: list[Message]) -> bool:
    """Whether the answers hold their prompt. After a system prompt alone, say, they may just go on with the user."""
    return _said(chosen[: len(prompt)]) == _said(prompt) or (_asks(chosen) and prompt[-1]["role"] == "user")


def _require_held(prompt: list[Message], messages: list[Message], why: str) -> None:
    """A prompt that is not read must be a copy from these messages, or a transcript of them."""
    texts = [str(message["content"]).strip() for message in messages]
    for copy in (str(message["content"]).strip() for message in prompt):
        if not any(copy in text or (text and text in copy) for text in texts):
            raise Broken(f"its {why}, but its prompt is not in them (drop that field if they are right)")


def _is_listed(prompt: Any) -> bool:
    return bool(prompt) and (isinstance(prompt, list | dict) or is_json_messages(prompt))


def _asks(messages: list[Message]) -> bool:
    """Whether they begin as a whole conversation does, with the user before the assistant."""
    return any(message["role"] == "user" for message in _before_answer(messages))


def _before_answer(messages: list[Message]) -> list[Message]:
    roles = [message["role"] for message in messages]
    return messages[: roles.index("assistant")] if "assistant" in roles else messages


def _said(messages: list[Message]) -> list[list[Any]]:
    """To compare messages by: two copies of a prompt may differ in an id or a time stamp."""
    return [[message["role"], *map(message.get, SAID)] for message in messages]


def _require_answer(name: str, messages: list[Message]) -> None:
    answers = [message for message in messages if message["role"] == "assistant"]
    if not any(answer["content"].strip() or any(map(answer.get, SAID[1:])) for answer in answers):
        raise _empty(name)


def _empty(name: str) -> Broken:
    return Broken(f"its {name} answer is empty")

"""Prompts for a model to answer: texts, or conversations in any form that `prepare --chat` reads."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from common.data.chat.sandbox import Message, Unrenderable
from common.data.chat_template import ChatTemplate
from common.data.prepare.chunks import Place, read_chunks
from common.data.prepare.conversations import (
    ANSWERS,
    LISTS,
    PREFERENCES,
    QUESTIONS,
    conversation_of,
    fields_of,
    first_of,
    history_of,
    needs_template,
    question_of,
)
from common.data.prepare.inputs import find_inputs
from common.data.prepare.messages import is_json_messages, messages_of
from common.data.prepare.records import Broken, Format, NoText, Reading, first_lone_surrogate, text_of, value_of
from common.data.tokenizer import Tokenizer
from common.errors import InputError

_READING = Reading(split="line", max_record_mb=64, chat=True)
_STAND_IN: Message = {"role": "assistant", "content": "?"}


class Prompter:
    """From prompts to ids. With `chat`, a text is a user's turn; a conversation always goes through the template."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, chat: bool, system: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._chat = chat or bool(system)
        self._system = {"system": system} if system else {}
        self.turn_end_id = self._template.turn_end_id if self._chat else None  # set once a prompt is a conversation

    def of_file(self, name: str, most: int = 1_000_000) -> list[list[int]]:
        """A record of JSON, JSONL or a table is one prompt, and so is a line of plain text."""
        prompts: list[list[int]] = []
        for chunk in read_chunks(find_inputs([name])[0], _READING, Place(), skip_bad=False):
            for number, record in chunk.records:
                if len(prompts) == most:
                    raise InputError(f"{name} has more than the limit of {most:,} prompts; give fewer")
                try:
                    is_line = chunk.kind is Format.TEXT
                    prompt = text_of(record, Format.TEXT, _READING) if is_line else value_of(record, _READING)
                    prompts.append(self.of(prompt))
                except NoText:
                    continue
                except Broken as error:
                    raise InputError(f"{chunk.where(number)}: {error}; correct that record") from None
                except InputError as error:
                    raise InputError(f"{chunk.where(number)}: {error}") from None
        if not prompts:
            raise InputError(f'{name} holds no prompt; write one on each line, or records such as {{"prompt": "..."}}')
        return prompts

    def of(self, prompt: Any) -> list[int]:
        """From a text, a list of messages, or a record with either."""
        try:
            ids = self._of_text(prompt) if isinstance(prompt, str) else self._of_record(_as_record(prompt))
        except (Broken, Unrenderable) as error:
            remedy = "try without --system" if self._system else "correct it"
            raise InputError(f"cannot make a prompt of this: {error}; {remedy}") from None
        if (largest := max(ids)) >= self._vocab_size:
            token = self._tokenizer.decode([largest])
            raise InputError(f"the model has no row for the prompt's token {token!r}; take it out")
        return ids

    def _of_record(self, record: dict[str, Any]) -> list[int]:
        if _is_plain(record) and not needs_template(record, bool(self._tokenizer.chat_template)):
            return self._of_text(record["prompt"])
        return self._of_conversation(record)

    def _of_conversation(self, record: dict[str, Any]) -> list[int]:
        # The stand-in for the answer lets the record's system prompt and tools be read as they are in training.
        asked = conversation_of(_up_to_the_answer(record), [dict(_STAND_IN)], record | self._system)
        self.turn_end_id = self._template.turn_end_id
        return self._encode(self._template.render(asked.messages[:-1], True, asked.tools, asked.options))

    def _of_text(self, text: str) -> list[int]:
        """An empty document follows the end of another."""
        if self._chat:
            return self._of_conversation({"messages": [{"role": "user", "content": text}]})
        tokenizer = self._tokenizer
        if ids := tokenizer.with_bos(self._encode(text)):
            return ids
        if tokenizer.eod_id is None:
            raise InputError("the tokenizer has no token that starts a document; give a prompt")
        return [tokenizer.eod_id]

    def _encode(self, text: str) -> list[int]:
        if first_lone_surrogate(text) is not None:
            raise InputError("the prompt is not UTF-8 text; save it in a file, as UTF-8")
        return self._tokenizer.encode(text)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.of_model(self._tokenizer)


def _as_record(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, list):
        return {"messages": prompt}
    record = fields_of(prompt)
    if first_of(record, (*LISTS, *QUESTIONS)) is not None:
        return record
    if isinstance(record.get("chosen"), list):  # a pair of whole conversations
        return record | {"messages": record["chosen"]}
    if "text" not in record:
        found = [name[:40] for name in record][:20]
        raise Broken(f'it has no "prompt", "text" or list of "messages", but only {found}')
    return record | {"prompt": record["text"]}


def _is_plain(record: dict[str, Any]) -> bool:
    """As in training, only strings named `prompt`, `completion`, `chosen` and `rejected` can do without a template."""
    texts = [record.get("prompt"), *(record[name] for name in ("completion", *PREFERENCES) if name in record)]
    if first_of(record, LISTS) is not None or not all(isinstance(x, str) and not is_json_messages(x) for x in texts):
        return False
    return len(texts) > 1 or (first_of(record, ANSWERS) is None and question_of(record) == record["prompt"])


def _up_to_the_answer(record: dict[str, Any]) -> list[Message]:
    """A record of training data ends with its answer, which is left out."""
    listed = first_of(record, LISTS)
    messages = history_of(record) + messages_of(question_of(record), "user") if listed is None else messages_of(listed)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise Broken("it has no message to answer")
    return messages


def text_after(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """Decoded alone, a text may lose its first space."""
    return tokenizer.decode([*prompt, *tokens])[len(tokenizer.decode(prompt)) :]

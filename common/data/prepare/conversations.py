"""From a record in any of the usual forms to one conversation."""

from dataclasses import dataclass
from typing import Any

from common.data.chat.dialect import REASONING
from common.data.chat.sandbox import Message
from common.data.chat.trace import REASONING_FIELDS
from common.data.prepare.messages import MEDIA, SAID, is_json_messages, is_learnt, messages_of, unwrapped
from common.data.prepare.records import Broken, matching_name

IGNORED = -100  # the label of a token that does not count, as in transformers
LISTS = ("messages", "conversations", "conversation", "contents")
QUESTIONS = ("prompt", "instruction", "question", "query", "input")
_CONTEXTS = ("input", "context")  # Alpaca's and Dolly's; they follow the instruction
ANSWERS = ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_SETTINGS = (*_SYSTEMS, "tools", "functions", "documents", "chat_template_kwargs")  # which only a template can write
PREFERENCES = ("chosen", "rejected")
FIELDS = (
    *(*LISTS, *QUESTIONS, *_CONTEXTS, *ANSWERS, *_SETTINGS, *PREFERENCES, *REASONING_FIELDS, *MEDIA),
    *("history", "label", "input_ids", "labels"),
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    options: dict[str, Any]  # for the template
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


def fields_of(record: Any) -> dict[str, Any]:
    """Those that are not null, under names in lower case."""
    if not isinstance(record, dict):
        raise Broken("it is no JSON object")
    found = {name.strip().casefold(): value for name, value in record.items() if value is not None}
    found |= {name: record[name] for name in FIELDS if record.get(name) is not None}
    if found.get("label") is False:
        raise Broken("its label is false, which marks an answer that must not be learnt")
    if media := next((name for name in MEDIA if found.get(name)), None):
        raise Broken(f"it has {media}, and only text can be learnt")
    return found


def example_of(record: Any, field: str | None, has_template: bool) -> Conversation | Completion | Labelled:
    """`field` names the list of messages, if it has none of the usual names."""
    if isinstance(record, list):
        record = {field or "messages": record}
    found = fields_of(record)
    named = matching_name(field, record) if field else None
    listed = (record[named] if named else None) if field else first_of(found, LISTS)
    question, answer = first_of(found, QUESTIONS), first_of(found, ANSWERS)
    if listed is not None:
        messages = messages_of(listed)
        if answer and messages and messages[-1]["role"] != "assistant":
            return conversation_of(messages, messages_of(answer, "assistant"), found)
        is_side = named is not None and named.strip().casefold() in PREFERENCES
        if is_side and question and messages and messages[0]["role"] == "assistant":  # one answer of a pair, alone
            return conversation_of(messages_of(question_of(found), "user"), messages, found)
        return conversation_of([], messages, found)
    if {"input_ids", "labels"} <= found.keys():
        return _labelled(found["input_ids"], found["labels"])
    if question is None or answer is None:
        raise Broken(
            "it has no messages, conversations, prompt and completion, instruction and output, chosen and rejected, "
            f"or input_ids and labels, but only {[name[:40] for name in record][:20]} "
            "(--text_field names another list of messages)"
        )
    if not {"prompt", "completion"} <= found.keys():
        question = question_of(found)
    if _is_plain_completion(found, has_template):
        if not found["completion"]:
            raise Broken("it has no answer: its completion is empty")
        return Completion(found["prompt"], found["completion"])
    history, asked, answers = history_of(found), messages_of(question, "user"), messages_of(answer, "assistant")
    if history:
        return conversation_of([], history + asked + answers, found)
    return conversation_of(asked, answers, found)


def first_of(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first of these fields that is not empty, or else an empty one."""
    values = [record[name] for name in names if name in record]
    return next(filter(None, values), values[0] if values else None)


def question_of(record: dict[str, Any]) -> Any:
    """An instruction is followed by its input or context."""
    question = first_of(record, QUESTIONS)
    if not isinstance(question, str):
        return question
    texts = [record[name] for name in dict.fromkeys((*QUESTIONS, *_CONTEXTS)) if record.get(name)]
    if not all(isinstance(text, str) for text in texts):
        raise Broken("its instruction, input or context is no text")
    # An instruction beside a prompt that already holds it is the prompt's source, and adds nothing.
    more = [text for text in texts if text != question and not ("prompt" in record and text.strip() in question)]
    return "\n\n".join(filter(None, [question, *more]))


def _is_plain_completion(record: dict[str, Any], has_template: bool) -> bool:
    if not (isinstance(record.get("prompt"), str) and isinstance(record.get("completion"), str)):
        return False
    return not (is_json_messages(record["prompt"]) or needs_template(record, has_template))


def needs_template(record: dict[str, Any], has_template: bool) -> bool:
    """Even an empty system prompt asks for the template, so that all records of a data set get the same form."""
    if has_template and isinstance(first_of(record, _SYSTEMS), str):
        return True
    more = [name for name in (*_SETTINGS, *REASONING_FIELDS, "history") if record.get(name)]
    if more and not has_template:
        raise Broken(f"its {more[0]} needs a chat template, and the tokenizer has none (give --chat_template)")
    return bool(more)


def history_of(record: dict[str, Any]) -> list[Message]:
    """LLaMA-Factory's earlier exchanges: pairs of a question and an answer."""
    history = unwrapped(record.get("history"), "history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return messages_of(history)


def conversation_of(context: list[Message], rest: list[Message], record: dict[str, Any]) -> Conversation:
    """No answer in the `context` counts."""
    learnt = [False for message in context if message["role"] == "assistant"]
    learnt += [is_learnt(message) for message in rest if message["role"] == "assistant"]
    messages = context + rest
    answers = [message for message in messages if message["role"] == "assistant"]
    if answers and isinstance(reasoning := first_of(record, REASONING_FIELDS), str) and len(reasoning.split()) > 1:
        _add_reasoning(answers, reasoning)  # a single word is a setting, such as "on" or "high"
    if not any(counts and any(map(answer.get, SAID)) for answer, counts in zip(answers, learnt, strict=True)):
        raise Broken("it has no answer from the assistant")
    if system := first_of(record, _SYSTEMS):
        given = system if isinstance(system, dict) else {"content": system}
        (prompt,) = messages_of([given | {"role": "system"}])
        if not (messages[0]["role"] in ("system", "developer") and prompt["content"].strip() in messages[0]["content"]):
            messages = [prompt, *messages]
    return Conversation(messages, *_settings(record), learnt)


def _add_reasoning(answers: list[Message], reasoning: str) -> None:
    """A record's own reasoning is that of its last answer, unless an answer holds it already."""
    if any(reasoning.strip() in answer.get(field, "") for answer in answers for field in ("content", REASONING)):
        return
    if answers[-1].get(REASONING):
        raise Broken("it has one reasoning in its last answer, and another beside it")
    answers[-1][REASONING] = reasoning


def _settings(record: dict[str, Any]) -> tuple[list[Any] | None, dict[str, Any]]:
    """The tools, and the template's options."""
    options = unwrapped(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise Broken("its chat_template_kwargs are no object")
    options = {name: value for name, value in options.items() if value is not None}
    if record.get("documents"):
        options["documents"] = unwrapped(record["documents"], "documents")
    among_options = options.pop("tools", None)
    tools = unwrapped(first_of(record, ("tools", "functions")) or among_options, "tools") or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        raise Broken("its tools are no list")
    tools = [unwrapped(tool, "tool") if isinstance(tool, str) and tool.startswith("{") else tool for tool in tools]
    return list(map(_with_schema, tools)) or None, options


def _with_schema(tool: Any) -> Any:
    """Tables hold a tool's parameters as JSON text, since each tool has others."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_schema(tool["function"])}
    return tool | {"parameters": unwrapped(tool["parameters"], "tool's parameters")} if "parameters" in tool else tool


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

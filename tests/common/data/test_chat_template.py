"""Whatever a record holds is written and counted as it was meant, or the record is refused."""

import time

import pytest

from common.data.chat import sandbox
from common.data.chat.sandbox import Unrenderable
from common.data.chat_template import ChatTemplate
from common.data.prepare.conversations import example_of
from common.data.prepare.records import Broken
from common.data.prompts import Prompter
from common.data.tokenizer import load_tokenizer
from common.errors import InputError
from tests.chats import turns
from tests.user_files import write_tokenizer

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
THOUGHT = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CONTENT = "{{ m.content }}"
LAST_PART = "{{ m.content.split('</think>')[-1] }}"
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Finds the tide."}}]


def template(body=CONTENT, prompt="", among="messages", end="<|end|>"):
    turn = "<|open|>{{ m.role }}:" + body + end
    loop = "{% for m in " + among + " %}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}<|open|>assistant:" + prompt + "{% endif %}"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(arguments, content="", **more):
    return says("assistant", content, tool_calls=[{"function": {"name": "tide", "arguments": arguments}}], **more)


QUESTION, ANSWER = turns("q", "a")
ROUND = [QUESTION, calls({"port": "Quay"}), says("tool", "six"), ANSWER]
ROUND_TEXT = 'user:q|assistant:[tide({"port": "Quay"})|]tool:six|assistant:[a|]'
EVERYTHING = template(THOUGHT.replace("loop.last", "m.reasoning_content") + CONTENT + CALLS)


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    specials = ("<|endoftext|>", "<|open|>", "<|end|>", "<|call|>", "<|done|>")
    tokenizer = load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("chat") / "tokenizer", specials))

    def with_template(text):
        tokenizer.chat_template = text
        return tokenizer

    return with_template


@pytest.fixture
def shown(with_template):
    """The text, with what counts in brackets, without `<|open|>`, and with a bar for `<|end|>`."""

    def shown(record, source):
        example = example_of(record, None, has_template=True)
        text, answers = ChatTemplate(with_template(source), "t").answers(
            example.messages, example.tools, example.options
        )
        spans = [span for spans, counts in zip(answers, example.learnt, strict=True) if counts for span in spans]
        for start, stop in sorted(spans, reverse=True):
            text = f"{text[:start]}[{text[start:stop]}]{text[stop:]}"
        return text.replace("<|open|>", "").replace("<|end|>", "|")

    return shown


THINKS = [QUESTION, ANSWER | {"reasoning": "x"}, QUESTION, says("assistant", "b", thinking="y")]
THINKS_INLINE = turns("q", "<think>x</think>a", "q", "<think>y</think>b")
PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
AS_TEXT = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments }}){% endfor %}"
OWN_END = "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"
NINE = "{{ raise_exception('ids') if m.tool_calls and m.tool_calls[0].id | length != 9 }}"
NO_HEADER = (
    "{% for m in messages %}{% if m.role == 'user' %}user:{{ m.content }}<|open|>{% elif m.role == 'tool' %}"
    "{{ m.content }}<|done|>{% else %}" + CONTENT + CALLS + "<|end|>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "messages", "text"),
    [
        (template(THOUGHT + CONTENT), THINKS, "user:q|assistant:[a|]user:q|assistant:[<think>y</think>b|]"),
        (template(THOUGHT + CONTENT, "<think>"), THINKS, "user:q|assistant:[a|]user:q|assistant:<think>[y</think>b|]"),
        (template(THOUGHT + CONTENT), THINKS_INLINE, "user:q|assistant:[a|]user:q|assistant:[<think>y</think>b|]"),
        (template(THOUGHT + CONTENT), turns("q", "a"), "user:q|assistant:<think></think>[a|]"),
        (template(prompt="<think>"), THINKS[2:], "user:q|assistant:[<think>\ny\n</think>\n\nb|]"),
        (template(), turns("q", "<think>t</think>x<|end|>y<|end|>"), "user:q|assistant:[<think>t</think>x|y||]"),
        (EVERYTHING, [QUESTION, calls({"a": "<|end|>"})], 'user:q|assistant:[tide({"a": "|"})|]'),
        (template(), turns("q", "<think> </think> a"), "user:q|assistant:[<think> </think> a|]"),
        (template("\n\n{{ m.content.lstrip('\\n') }}"), turns("q", "\n  a"), "user:\n\nq|assistant:\n\n[  a|]"),
        (EVERYTHING, ROUND, ROUND_TEXT),
        (template(CONTENT + AS_TEXT), ROUND, ROUND_TEXT),
        (template(CONTENT + AS_TEXT), [QUESTION, calls('{"a":1}')], 'user:q|assistant:[tide({"a":1})|]'),
        (template(CONTENT + CALLS.replace(".function", "")), ROUND, ROUND_TEXT),
        (template(NINE + CONTENT + CALLS), ROUND, ROUND_TEXT),
        (template(CONTENT + CALLS, end=OWN_END), ROUND, ROUND_TEXT.replace(")|", ")<|call|>")),
        (NO_HEADER, [*ROUND[:3], calls({})], 'user:q[tide({"port": "Quay"})|]six<|done|>[tide({})|]'),
        (template(PARTS), turns("q", "a"), "user:q|assistant:[a|]"),
        (template(end="</a><|end|><|done|>\n"), turns("q", "a"), "user:q</a>|<|done|>\nassistant:[a</a>|<|done|>]\n"),
        (
            template(among="messages if m.role != 'developer'"),
            [says("developer", "be"), QUESTION, ANSWER],
            "system:be|user:q|assistant:[a|]",
        ),
        (
            template("{{ m.content if m.content is string }}" + CALLS),
            [QUESTION, calls({}), says("tool", {"hour": 6})],
            'user:q|assistant:[tide({})|]tool:{"hour": 6}|',
        ),
    ],
)
def test_reasoning_and_calls_are_spelled_as_the_template_wants_them(shown, source, messages, text):
    assert shown({"messages": messages}, source) == text


@pytest.mark.parametrize(
    ("source", "record", "words"),
    [
        (template(LAST_PART), THINKS_INLINE, "the reasoning in message 4, 'y'"),
        (template(), THINKS, "the reasoning in message 4, 'y'"),
        (template(LAST_PART), turns("q", "End it with </think> now", "q", "a"), "the answer in message 2"),
        (template(), ROUND, "the tool call in message 2"),
        (
            template(CONTENT + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
            None,
            "the tool call in message 2",
        ),
        (template(CONTENT + CALLS.replace(".arguments", ".name")), [QUESTION, calls({"day": 3})], "'day' from the"),
        (template("{{ m.content if not m.tool_calls }}" + CALLS), [QUESTION, calls({}, "Wait")], "answer .*'Wait'"),
        (EVERYTHING, [QUESTION, calls("{cut")], "wants a JSON object"),
        (template(CONTENT + CALLS, among="messages if m.role in ('user', 'assistant')"), ROUND, "the tool result"),
        (
            template(among="messages if m.role != 'system'"),
            {"system": "be", "prompt": "q", "completion": "a"},
            "system",
        ),
        (template(among="messages[-2:]"), turns("q", "a", "q", "a"), "the question in message 1"),
        (template("{{ m.content.split('<|end|>')[0] }}"), turns("q", "a<|end|>b"), "the answer in message 2, 'b'"),
        (template("{{ m.content[:20] }}"), turns("q", "a" * 30), "does not show|drops"),
        (EVERYTHING, {"messages": ROUND, "tools": TOOLS}, "drops the tools"),
        ("{{ tools | length if tools }}" + EVERYTHING, {"messages": ROUND, "tools": TOOLS}, "'tide' from the list"),
        (template(), {"messages": turns("q", "a"), "chat_template_kwargs": {"mood": "calm"}}, "mood in chat_template"),
        (template(end=""), turns("q", "a"), "would not learn to stop"),
    ],
)
def test_what_a_template_drops_is_refused(shown, source, record, words):
    twice = calls({}) | {"tool_calls": calls({})["tool_calls"] * 2}
    with pytest.raises(Unrenderable, match=words):
        shown(record or [QUESTION, twice], source)


CALL_TEXT = '{"name": "tide", "arguments": {"port": "Quay"}}'
USE = {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Quay"}}
PLAIN_TEXT = "system:be|user:q|assistant:[a|]"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ([QUESTION, calls('{"port": "Quay"}', None, reasoning=None), *ROUND[2:]], ROUND_TEXT),
        ([QUESTION, says("assistant", None, function_call=CALL_TEXT), *ROUND[2:]], ROUND_TEXT),
        ([QUESTION, says("assistant", "", tool_calls=f"[{CALL_TEXT}]"), *ROUND[2:]], ROUND_TEXT),
        ([QUESTION, says("Function_Call", CALL_TEXT), {"from": "observation", "value": "six"}, ANSWER], ROUND_TEXT),
        (
            [QUESTION, says("assistant", [USE]), says("user", [{"type": "tool_result", "content": "six"}]), ANSWER],
            ROUND_TEXT,
        ),
        (
            [QUESTION, says("model", [{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "a"}])],
            "user:q|assistant:[<think>x</think>a|]",
        ),
        ({"messages": {"role": ["system", "user", "assistant"], "content": ["be", "q", "a"]}}, PLAIN_TEXT),
        ({"system": "be", "messages": [says("system", "be"), QUESTION, ANSWER | {"tool_calls": []}]}, PLAIN_TEXT),
        ({"system": "be", "prompt": "q", "completion": "a"}, PLAIN_TEXT),
        ({"system_prompt": "be", "Question": "q", "Response": "a"}, PLAIN_TEXT),
        ({"messages": [says("system", "be"), QUESTION], "response": "a"}, PLAIN_TEXT),
        ({"system": "so", "messages": [says("system", "be"), QUESTION, ANSWER]}, "system:so|" + PLAIN_TEXT),
        (
            {"instruction": "q", "input": "i", "output": "a", "history": [["h", "b"]]},
            "user:h|assistant:[b|]user:q\n\ni|assistant:[a|]",
        ),
        ({"question": "q", "reasoning": "x y", "answer": 4}, "user:q|assistant:[<think>x y</think>4|]"),
    ],
)
def test_the_usual_spellings_of_a_record_are_read(shown, record, text):
    assert shown(record, EVERYTHING) == text


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "q", "completion": "a", "label": False}, "must not be learnt"),
        ({"messages": turns("q", "a"), "images": ["a.png"]}, "only text"),
        (turns([{"type": "image", "text": ""}, {"type": "text", "text": "q"}], "a"), "type 'image'"),
        ([*ROUND[:2], says("tool", [{"type": "image_url", "image_url": {"url": "a.png"}}])], "type 'image_url'"),
        ([QUESTION, ANSWER | {"weight": 0.5}], "weight is 0.5"),
        ([QUESTION, ANSWER | {"toolCalls": [{"name": "tide"}]}], "'toolcalls' is not read"),
        ([QUESTION, ANSWER | {"reasoning": "x", "thinking": "y"}], "not one text"),
        ({"system": "be", "prompt": "q", "completion": "a"}, "system needs a chat template"),
    ],
)
def test_what_no_template_could_write_is_refused(record, words):
    with pytest.raises(Broken, match=words):
        example_of(record, None, has_template=False)


def test_the_work_grows_with_the_turns_and_no_faster(with_template):
    chat = ChatTemplate(with_template(EVERYTHING), "t")

    def seconds(rounds):
        messages = example_of(ROUND * rounds, None, has_template=True).messages
        began = time.process_time()
        assert len(chat.answers(messages)[1]) == 2 * rounds
        return time.process_time() - began

    assert seconds(2_000) < 30 * max(seconds(200), 0.01)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran past its limit"),
        ("{{ 9 ** (9 ** 9) }}", "ran past its limit"),
        ("{{ messages[0].content * 10 ** 10 }}", "limit of 512 MiB"),
        ("{{ messages[0].content * 2_000_000 }}", "characters of text"),
    ],
)
def test_a_template_cannot_run_for_ever_or_fill_the_memory(source, words, with_template, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.2)
    with pytest.raises(InputError, match=words):
        Prompter(with_template(source), 300, chat=True).of("q")


def test_a_prompt_never_loses_its_system_message(with_template):
    chat = Prompter(with_template(template(among="messages if m.role != 'system'")), 300, chat=True, system="be")
    with pytest.raises(InputError, match=r"drops the system prompt.*without --system"):
        chat.of("q")

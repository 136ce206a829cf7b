"""The program that runs chat templates: a JSON request on each line of its input, and a reply on each of its output.

Jinja's sandbox keeps a template from the machine, but not from looping for ever or from filling the memory. The
kernel's limits do, and they need a process of their own. This file imports nothing of Twinring, so that it starts fast.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

_SEARCHES = ("split", "rsplit", "partition", "rpartition", "replace", "startswith", "endswith", "find", "index")


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates mark their answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("enclose", [nodes.Name("_generation_marks", "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def enclose(self, marks: list[str], caller: Callable[[], str]) -> str:
        return marks[0] + caller() + marks[1]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise
_compiled = lru_cache(8)(_ENVIRONMENT.from_string)


def _describe(source: str) -> dict[str, list[str]]:
    """The variables and fields that a template reads, and the words that it looks for in a text."""
    _compiled(source)
    tree = _ENVIRONMENT.parse(source)
    sought = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    sought += [call.args[0] for call in tree.find_all(nodes.Filter) if call.name in _SEARCHES and call.args]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            sought += call.args[:1]

    def texts(among: Any) -> list[str]:
        return [node.value for node in among if isinstance(node, nodes.Const) and isinstance(node.value, str)]

    return {
        "variables": [name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"],
        "fields": [field.attr for field in tree.find_all(nodes.Getattr)] + texts(tree.find_all(nodes.Const)),
        "sought": texts(sought),
    }


def _render(request: dict[str, Any]) -> list[str]:
    template = _compiled(request["source"])
    variables = request["variables"] | {"strftime_now": datetime.fromisoformat(request["now"]).strftime}
    texts = [template.render(variables | {"messages": messages}) for messages in request["conversations"]]
    if max(map(len, texts)) > request["characters"]:
        raise MemoryError
    return texts


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    usual = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # the user's own hard limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (request["bytes"], usual[1]))
    signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # ends the process, even in the middle of a C function
    try:
        return {"result": _render(request) if "conversations" in request else _describe(request["source"])}
    except MemoryError:
        return {"too_large": True}
    except Exception as error:  # a template is a program, and can fail in any way
        return {"error": str(error)[:300]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        print(json.dumps(_reply(json.loads(line))), flush=True)

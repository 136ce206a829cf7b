"""The command line of a tool that has options of its own, and takes some of the trainer's keys too."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from common.config.keys import KEYS, Key, Settings, lookup, parse_settings
from common.errors import InputError


class ToolParser(argparse.ArgumentParser):
    """`keys` are names, or sections such as `rope.`. As for the trainer, `-` and `_` in a flag's name are the same."""

    def __init__(self, prog: str, description: str | None, keys: Sequence[str]) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self._keys = [key for name, key in KEYS.items() if name.startswith(tuple(keys))]

    def parse(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
        """The tool's options, and those keys that were given."""
        self.usage = " ".join(self.format_usage().split()[1:]) + " [--section.key=VALUE ...]"
        group = self.add_argument_group("the trainer's keys that apply")
        for key in self._keys:
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if key.kind is bool else {}
            group.add_argument(f"--{key.name}", default=argparse.SUPPRESS, metavar="V", help=key.doc, **bare)
        options, unknown = self.parse_known(arguments)
        for word in unknown:
            if word.startswith("--") and "." in (name := word[2:].partition("=")[0]):
                self.error(f"{lookup(name).name} does not apply here")
            self.error(f"unexpected argument {word[:200]!r}")
        return options, parse_settings({name: value for name, value in vars(options).items() if name in KEYS})

    def parse_known(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        return self.parse_known_args([_with_underscores(word) for word in arguments])

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def value_of(flag: str, kind: Any, is_list: bool = False, **bounds: float) -> Callable[[str], Any]:
    """An argparse `type` that reads and refuses values as the config's keys do."""
    key = Key(flag, kind, False, is_list, None, "", bounds)

    def parse(text: str) -> Any:
        if (value := key.parse(text)) == ():
            raise InputError(f"{flag} is empty; it must be {key.expects}")
        return value

    return parse


def _with_underscores(word: str) -> str:
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}" if word.startswith("--") and " " not in name else word

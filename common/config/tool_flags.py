"""The command line of every tool: its own options, and those of the trainer's keys that it takes."""

import argparse
import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from common.config.keys import KEYS, Key, Settings, lookup, parse_settings
from common.errors import InputError
from common.files import user_path

_BOUNDS = ("at_least", "above", "at_most", "below")


class ToolParser(argparse.ArgumentParser):
    """`keys` are names, or sections such as `rope.`. As for the trainer, `-` and `_` in a flag's name are the same."""

    def __init__(self, prog: str, description: str | None, keys: Sequence[str] = (), **more: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **more)
        self._keys = [key for name, key in KEYS.items() if name.startswith(tuple(keys))]
        self._with_hyphens: list[str] = []

    def flag(self, name: str, kind: Any = str, default: Any = None, help: str = "", **more: Any) -> None:
        """`kind` is str, Path, bool, int, float or a collection of words. `more` has a key's bounds, `is_list`, or
        options for argparse."""
        if default is not None and default != math.inf:
            help += f" ({','.join(map(str, default)) if isinstance(default, tuple) else default})".replace("%", "%%")
        if name.startswith("--") and "_" in name:
            self._with_hyphens.append(name.replace("_", "-"))
        if kind is bool:
            more["action"] = "store_true"
        elif kind is Path:
            more |= {"type": user_path, "default": default}
        elif kind is str:
            more["default"] = default
        else:
            if isinstance(kind, Collection):
                more.setdefault("metavar", f"{{{','.join(kind)}}}")
                kind = Literal[tuple(kind)]
            bounds = {bound: more.pop(bound) for bound in _BOUNDS if bound in more}
            more |= {"type": value_of(name, kind, more.pop("is_list", False), **bounds), "default": default}
        self.add_argument(name, help=help, **more)

    def options(self, arguments: Sequence[str] | None = None) -> argparse.Namespace:
        """For a tool that takes nothing else, where a flag's first letters are therefore enough."""
        self.allow_abbrev = True
        return self.parse_intermixed_args([*map(_with_underscores, sys.argv[1:] if arguments is None else arguments)])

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

    def parse_known(self, arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[str]]:
        """The tool's options, and the other words, for the trainer's parser."""
        return self.parse_known_args([*map(_with_underscores, sys.argv[1:] if arguments is None else arguments)])

    def format_help(self) -> str:
        also = f"\nHyphens work too: {' '.join(self._with_hyphens)}\n" if self._with_hyphens else ""
        return super().format_help() + also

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

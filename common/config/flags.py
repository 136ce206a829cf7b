"""Every command line: a tool's own options, and the config's keys as flags."""

import argparse
import math
import sys
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from common.config.keys import BOUNDS, KEYS, Key, Settings, lookup, parse_settings
from common.config.sources import Request, one_spelling, overlay, read_config
from common.errors import InputError
from common.files import user_path


class ToolParser(argparse.ArgumentParser):
    """`keys` are names, or sections such as `rope.`. In a flag's name, `-` and `_` are the same."""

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
            self.add_argument(name, help=help, action="store_true", **more)
            return
        if isinstance(kind, Collection):
            more.setdefault("metavar", f"{{{','.join(kind)}}}")
            kind = Literal[tuple(kind)]
        if kind is Path:
            more["type"] = user_path
        elif kind is not str:
            bounds = {bound: more.pop(bound) for bound in BOUNDS if bound in more}
            more["type"] = partial(_value_of, Key(name, kind, False, more.pop("is_list", False), None, "", bounds))
        self.add_argument(name, help=help, default=default, **more)

    def options(self, arguments: Sequence[str] | None = None) -> argparse.Namespace:
        """For a tool that takes nothing else, where a flag's first letters are therefore enough."""
        self.allow_abbrev = True
        return self.parse_intermixed_args(with_underscores(arguments))

    def parse(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
        """The tool's options, and those keys that were given."""
        self.usage = " ".join(self.format_usage().split()[1:]) + " [--section.key=VALUE ...]"
        group = self.add_argument_group("the trainer's keys that apply")
        for key in self._keys:
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if key.kind is bool else {}
            group.add_argument(f"--{key.name}", default=argparse.SUPPRESS, metavar="V", help=key.doc, **bare)
        options, unknown = self.parse_known(arguments)
        if unknown:
            self._refuse(unknown[0][:200])
        return options, parse_settings({name: value for name, value in vars(options).items() if name in KEYS})

    def parse_known(self, arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[str]]:
        """The tool's options, and the other words, for `parse_request`."""
        return self.parse_known_args(with_underscores(arguments))

    def _refuse(self, word: str) -> NoReturn:
        name, is_trainer = word[2:].partition("=")[0], len(self._keys) == len(KEYS)
        if word.startswith("--") and ("." in name or is_trainer):
            self.error(f"{lookup(name).name} does not apply here")  # of a mistyped key, `lookup` says more
        remedy = f"; write --section.key=VALUE, or --config {word} for a file" if is_trainer else ""
        self.error(f"unexpected argument {word!r}{remedy}")

    def format_help(self) -> str:
        also = f"\nHyphens work too: {' '.join(self._with_hyphens)}\n" if self._with_hyphens else ""
        return super().format_help() + also

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _value_of(key: Key, text: str) -> Any:
    """A tool's option is read and refused as the config's keys are."""
    if (value := key.parse(text)) == ():
        raise InputError(f"{key.name} is empty; it must be {key.expects}")
    return value


def with_underscores(arguments: Sequence[str] | None) -> list[str]:
    words = []
    for word in sys.argv[1:] if arguments is None else arguments:
        name, equals, value = word[2:].partition("=")
        is_flag = word.startswith("--") and " " not in name
        words.append(f"--{name.replace('-', '_')}{equals}{value}" if is_flag else word)
    return words


def parse_request(arguments: Sequence[str]) -> Request:
    """The trainer's command line."""
    parser = ToolParser("twinring train", None, list(KEYS), add_help=False)
    parser.flag("--config")
    parser.flag("--dry_run", ("true", "false"), nargs="?", const="true")
    options, flags = parser.parse(arguments)
    if flags.get("train.epochs") and "train.steps" in flags:
        raise InputError("train.epochs and train.steps set the same thing; give only one")
    settings = overlay(read_config(options.config) if options.config else {}, one_spelling(flags))
    return Request(options.config, settings, options.dry_run == "true", flags)

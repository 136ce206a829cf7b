"""`twinring COMMAND ...`"""

import importlib
import sys

from common.errors import InputError, exit_status

# Each is a module of this package with `run(arguments)`, imported only when asked for.
COMMANDS = {
    "prepare": "tokenize JSONL, JSON, Parquet or plain text into shards",
    "plan": "estimate memory, traffic and days for a config, and rank the layouts that fit",
    "fetch": "stage a Hub model or tokenizer in a folder, for machines that are offline",
    "inspect": "describe and verify a checkpoint, a run folder or token shards",
    "export": "write a checkpoint as a Hugging Face folder",
    "diagnose": "name the rank at fault after a hang",
    "report": "chart one run, or several overlaid, as an HTML page and PNGs",
}


def main() -> None:
    sys.exit(exit_status(lambda: _dispatch(sys.argv[1:])))


def run_command(name: str) -> None:
    """For the entry points that a backend shares with this program."""
    sys.exit(exit_status(lambda: _dispatch([name, *sys.argv[1:]])))


def _dispatch(arguments: list[str]) -> int | None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: twinring COMMAND [--help]\n")
        print("\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()))
        print("\nTo train: python -m torch_impl.train --help, or python -m jax_impl.train --help")
        return 0
    if arguments[0] not in COMMANDS:
        raise InputError(f"unknown command {arguments[0]!r}; the commands are {', '.join(COMMANDS)}")
    return importlib.import_module(f"common.cli.{arguments[0]}").run(arguments[1:])

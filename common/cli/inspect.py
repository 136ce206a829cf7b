"""Describe and verify a checkpoint or a run folder."""

import argparse
from pathlib import Path

from common.checkpoints.catalog import is_ours
from common.checkpoints.summary import describe_saves
from common.errors import InputError, printable


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="twinring inspect", description=__doc__)
    parser.add_argument("path", help="a checkpoint or a run folder")
    options = parser.parse_args(arguments)
    if not is_ours(Path(options.path)):
        raise InputError(f"{options.path} is neither a checkpoint nor a run folder; check the path")
    lines, damage = describe_saves(Path(options.path))
    print(printable("\n".join(lines)))
    if damage:
        raise InputError(f"{'; '.join(damage)}. Restore from a copy; a resume passes over a damaged checkpoint")

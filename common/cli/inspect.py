"""Describe and verify a checkpoint, a run folder or token shards."""

import argparse
from pathlib import Path

from common.checkpoints.catalog import is_ours
from common.cli.describe_saves import describe_saves
from common.cli.describe_shards import describe_shards
from common.config.keys import KEYS
from common.errors import InputError, printable
from common.files import user_path


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="twinring inspect", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a checkpoint or run folder, or shards as for data.train")
    add("--seq_len", "--seq-len", default=KEYS["data.seq_len"].default, help="shards: the context (%(default)s)")
    add("--tokenizer", help="shards made elsewhere: bytes, a Hub name, a folder or a tokenizer.json")
    add("--eod_id", "--eod-id", help="shards made elsewhere: the token that ends a document")
    add("--bin_dtype", "--bin-dtype", default="auto", help="a .bin with no header: uint16, uint32 or int64")
    options = parser.parse_args(arguments)
    if len(options.paths) == 1 and is_ours(user_path(options.paths[0])):
        _inspect_saves(user_path(options.paths[0]))
        return
    settings = {name: KEYS[f"data.{name}"].parse(getattr(options, name)) for name in ("seq_len", "eod_id", "bin_dtype")}
    print("\n".join(describe_shards(options.paths, tokenizer=options.tokenizer, **settings)))


def _inspect_saves(path: Path) -> None:
    lines, damage = describe_saves(path)
    print(printable("\n".join(lines)))
    if damage:
        raise InputError(f"{'; '.join(damage)}. Restore from a copy; a resume passes over a damaged checkpoint")

"""`twinring prepare INPUT... --out PREFIX --tokenizer NAME`"""

import argparse
import io
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from common.cluster.cores import granted_cores
from common.data.prepare.job import prepare
from common.data.prepare.options import MAX_RECORD_MB, MAX_WORKERS, Reading, Request
from common.errors import InputError
from common.files import user_path

_SPECIAL_HELP = "auto (the tokenizer's own convention; the default), none, a token's text or its id"


def run(arguments: list[str]) -> None:
    # A worker is one core's work; the libraries' own thread pools would crowd the others out.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1")
    prepare(parse(arguments))


def parse(arguments: list[str]) -> Request:
    flags = vars(_parser().parse_intermixed_args([_with_underscores(word) for word in arguments]))
    flags["separator"] = flags["separator"] and _unescaped(flags["separator"])
    reading = Reading(**{field.name: flags.pop(field.name) for field in fields(Reading)})
    if not 0 <= flags["val_fraction"] < 1:
        raise InputError(f"--val_fraction={flags['val_fraction']} must be at least 0 and below 1; try 0.001")
    if not 1 <= flags["workers"] <= MAX_WORKERS:
        raise InputError(f"--workers={flags['workers']} must be from 1 to {MAX_WORKERS}")
    if not 1 <= reading.max_record_mb <= MAX_RECORD_MB:
        raise InputError(f"--max_record_mb={reading.max_record_mb} must be from 1 to {MAX_RECORD_MB}")
    try:
        io.TextIOWrapper(io.BytesIO(), reading.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {reading.encoding} is no text encoding; try cp1252 or latin-1") from None
    return Request(tuple(flags.pop("inputs")), _prefix(flags.pop("out")), reading=reading, **flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `twinring prepare --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="twinring prepare",
        description="Tokenize text into PREFIX.bin and PREFIX.idx. After an interruption, repeat the command.",
        allow_abbrev=False,
    )
    add, usual = parser.add_argument, Reading()
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders or globs: JSONL, JSON, Parquet, Arrow or text, packed or not",
    )
    add("--out", required=True, metavar="PREFIX", help="where to write, such as data/fineweb")
    add("--tokenizer", required=True, metavar="NAME", help="bytes, a Hub name, a folder or a tokenizer.json")
    add("--text_field", default=usual.text_field, metavar="NAME", help="field or column; a.b nests (default: text)")
    add("--bos", default="auto", nargs="?", const="true", metavar="TOKEN", help=f"before a document: {_SPECIAL_HELP}")
    add("--eod", default="auto", nargs="?", const="true", metavar="TOKEN", help=f"after a document: {_SPECIAL_HELP}")
    add("--literal_specials", action="store_true", help="a special token spelled out in a text is ordinary text")
    add("--val_fraction", type=float, default=0.0, metavar="SHARE", help="of the documents, to go to PREFIX_val")
    add("--skip_bad", action="store_true", help="skip and count broken records instead of stopping")
    add("--overwrite", action="store_true", help="replace existing output, once the new is complete")
    add("--workers", type=int, default=granted_cores(), metavar="N", help="default: the cores granted to this process")
    add("--format", choices=("auto", "json", "text"), default=usual.format, help="default: by suffix and content")
    add("--encoding", metavar="NAME", help="of files that are not UTF-8, UTF-16 or UTF-32, such as cp1252")
    add("--split", choices=("file", "paragraph", "line"), default=usual.split, help="a document of plain text")
    add("--separator", metavar="TEXT", help=r"between the documents of plain text, such as '\n\n'; replaces --split")
    add("--max_record_mb", type=int, default=usual.max_record_mb, metavar="N", help="default: %(default)s")
    return parser


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else word


def _unescaped(separator: str) -> str:
    r"""A shell passes '\n' on as two characters. A TeX command such as \newpage stays as it is."""
    if not re.search(r"\\[a-z]{2}", separator):
        escapes = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "\\": "\\"}
        separator = re.sub(r"\\([nrtf\\])", lambda match: escapes[match[1]], separator)
    return separator.replace("\r\n", "\n").replace("\r", "\n")  # as the text's own line ends are read


def _prefix(out: str) -> Path:
    path = user_path(out)
    if out.endswith("/") or path.name in ("", ".."):
        raise InputError(f"--out {out} is a folder; give a prefix for the files, such as {path / 'train'}")
    return path.with_suffix("") if path.suffix.lower() in (".bin", ".idx") else path

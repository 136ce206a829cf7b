"""`twinring prepare INPUT... --out PREFIX --tokenizer NAME`"""

import io
import os
import re
from dataclasses import fields
from pathlib import Path

from common.caller import tell_caller
from common.cluster.cores import granted_cores
from common.config.flags import ToolParser
from common.data.prepare.job import Preparation, prepare
from common.data.prepare.records import Reading
from common.errors import InputError
from common.files import user_path

MAX_WORKERS = 1024
MAX_RECORD_MB = 1024  # Megatron stores a length in 31 bits
_SPECIAL_HELP = "auto (the tokenizer's own convention), none, a token's text or its id"


def run(arguments: list[str]) -> None:
    # A worker is one core's work; the libraries' own thread pools would crowd the others out.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1")
    request = parse(arguments)
    prepare(request)
    tell_caller("out", str(request.out.absolute()))


def parse(arguments: list[str]) -> Preparation:
    flags = vars(_parser().options(arguments))
    flags["separator"] = flags["separator"] and _unescaped(flags["separator"])
    flags["chat"] |= bool(flags["chat_template"])
    if flags["chat"] and flags["literal_specials"]:
        raise InputError("a chat template spells out its special tokens; drop --literal_specials")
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
    return Preparation(tuple(flags.pop("inputs")), _prefix(flags.pop("out")), reading=reading, **flags)


def _parser() -> ToolParser:
    about = "Tokenize text into PREFIX.bin and PREFIX.idx. After an interruption, repeat the command."
    parser = ToolParser("twinring prepare", about)
    usual = Reading()
    parser.flag(
        "inputs",
        help="files, folders or globs: JSONL, JSON, Parquet, Arrow or text, packed or not",
        nargs="+",
        metavar="INPUT",
    )
    parser.flag("--out", help="where to write, such as data/fineweb", required=True, metavar="PREFIX")
    parser.flag("--tokenizer", help="bytes, a Hub name, a folder or a tokenizer.json", required=True, metavar="NAME")
    parser.flag("--text_field", str, usual.text_field, "field or column; a.b nests", metavar="NAME")
    parser.flag("--chat", bool, help="the records are conversations or preference pairs, and only their answers count")
    parser.flag("--chat_template", help="a Jinja file, or a name, in place of the tokenizer's own", metavar="FILE")
    parser.flag("--bos", str, "auto", f"before a document: {_SPECIAL_HELP}", nargs="?", const="true", metavar="TOKEN")
    parser.flag("--eod", str, "auto", f"after a document: {_SPECIAL_HELP}", nargs="?", const="true", metavar="TOKEN")
    parser.flag("--literal_specials", bool, help="a special token spelled out in a text is ordinary text")
    parser.flag("--val_fraction", float, 0.0, "of the documents, to go to PREFIX_val", metavar="SHARE")
    parser.flag("--skip_bad", bool, help="skip and count broken records instead of stopping")
    parser.flag("--overwrite", bool, help="replace existing output, once the new is complete")
    parser.flag("--workers", int, granted_cores(), "by default the cores granted", metavar="N")
    parser.flag("--format", ("auto", "json", "text"), usual.format, "auto goes by suffix and content")
    parser.flag("--encoding", help="of files that are not UTF-8, UTF-16 or UTF-32, such as cp1252", metavar="NAME")
    parser.flag("--split", ("file", "paragraph", "line"), usual.split, "a document of plain text")
    parser.flag(
        "--separator", help=r"between the documents of plain text, such as '\n\n'; replaces --split", metavar="TEXT"
    )
    parser.flag("--max_record_mb", int, usual.max_record_mb, "the largest record", metavar="N")
    return parser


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

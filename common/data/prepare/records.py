"""From one record to its text, or to the reason why it has none."""

import json
from collections.abc import Iterable
from enum import Enum
from typing import Any

from common.data.prepare.options import MAX_NESTING, Reading
from common.data.prepare.splitting import DECODER, PADDING

TOO_DEEP = f"the record nests deeper than the limit of {MAX_NESTING} levels"
_EXACT = json.JSONDecoder(strict=False)  # keeps whole numbers, which a template may write out


class Kind(Enum):
    JSON_LINE = "a line of JSONL"
    JSON_VALUE = "an item of a JSON array, where a bare string is a text too"
    TEXT = "a stretch of plain text"
    ROW = "a Parquet row's value"


class Broken(Exception):
    """The record cannot be read. It stops the preparation, unless such records are to be skipped."""

    def __init__(self, reason: str, lines_in: int = 0) -> None:
        super().__init__(reason)
        self.lines_in = lines_in  # from the record's first line to the fault


class NoText(Exception):
    """A sound record with nothing to tokenize. It is counted."""

    def __init__(self, fields: Iterable[str] | None = None, is_nested: bool = False) -> None:
        self.is_nested = is_nested  # the text field holds a list or an object
        self.fields = None if fields is None else list(fields)  # what it has, if it lacks the text field


class Oversize:
    """Stands for a record that was too long to keep."""


def text_of(record: Any, kind: Kind, reading: Reading) -> str:
    if kind is Kind.ROW and not isinstance(record, Oversize):
        return _row_text(record, reading)
    _require_readable(record, kind, reading)
    if kind is Kind.TEXT:
        return _plain_text(record)
    value = _parsed(record)
    if not (isinstance(value, str) and kind is Kind.JSON_VALUE):
        value = _field(value, reading.text_field)
    if not isinstance(value, str):
        raise NoText(is_nested=isinstance(value, list | dict) and bool(value))
    return value


def value_of(record: Any, kind: Kind, reading: Reading) -> Any:
    """A whole record. A table's row comes as JSON too."""
    if record is None:
        raise Broken("it is empty")
    if kind is Kind.ROW:
        return _parsed(_row_text(record, reading), _EXACT)
    _require_readable(record, kind, reading)
    return _parsed(record, _EXACT)


def _require_readable(record: Any, kind: Kind, reading: Reading) -> None:
    if isinstance(record, Oversize):
        remedy = " (cut plain text with --split or --separator)" if kind is Kind.TEXT else ""
        raise Broken(reading.too_long + remedy)
    # The reader turns each byte that it cannot decode into a lone surrogate.
    if (fault := first_lone_surrogate(record)) is not None:
        reason = f"not {reading.encoding or 'UTF-8 or UTF-16'} text (name the encoding, as in --encoding cp1252)"
        raise Broken(reason, record.count("\n", 0, fault))


def first_lone_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def without_lone_surrogates(text: str) -> str:
    """JSON can spell half of an emoji, which no tokenizer takes; it becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def matching_name(wanted: str, names: Iterable[str]) -> str | None:
    """`wanted` itself, or else the one name that differs from it only in case or outer spaces."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def _plain_text(record: str) -> str:
    if "\0" in record:
        raise Broken("it holds NUL bytes, so it is not plain text")
    return record.lstrip("\ufeff\n").rstrip("\x1a\n")


def _row_text(value: Any, reading: Reading) -> str:
    if not isinstance(value, bytes):
        raise NoText
    try:
        text = value.decode()
    except UnicodeDecodeError:
        raise Broken("not UTF-8 text") from None
    if len(text) > reading.max_characters:
        raise Broken(reading.too_long)
    return text


def _parsed(record: str, decoder: json.JSONDecoder = DECODER) -> Any:
    try:
        value = decoder.decode(record.strip(PADDING))
    except json.JSONDecodeError as error:
        raise Broken(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except ValueError:
        raise Broken("it holds a number of thousands of digits") from None
    except RecursionError:
        raise Broken(TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise Broken(TOO_DEEP)


def _field(record: Any, path: str) -> Any:
    """`a.b` is the field of that name, or else `b` inside `a`."""
    if not isinstance(record, dict):
        raise NoText(())
    if path in record:
        return record[path]
    if (name := matching_name(path, record)) is not None:
        return record[name]
    outer, dot, inner = path.partition(".")
    if dot and outer in record:
        return _field(record[outer], inner)
    raise NoText(record)

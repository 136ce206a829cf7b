"""Cutting a stream of text into records, holding no more than one record in memory.

Each yields a record's first line number and its text, or None for a record past the size limit.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

Pieces = Iterator[tuple[int, str | None]]

# Integers are read as floats because Python refuses very long ones; no number is ever used.
DECODER = json.JSONDecoder(strict=False, parse_int=float)
PADDING = " \t\r\n\ufeff\x1a"  # files joined with `cat` keep their byte-order marks; DOS ends one with Ctrl-Z
_CONTENT = re.compile(f"[^{PADDING}]")
_BLOCK = 2**18
_LONGEST_TOKEN = 32  # an error or an end this near the buffer's edge may come from the edge itself


class Unsplittable(Exception):
    """Where the next record begins cannot be known, so the rest of the file cannot be read."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


def lines(stream: IO[str], limit: int) -> Pieces:
    """Only line feeds end a line: U+2028 and its kind are text."""
    number = 0
    while line := stream.readline(limit + 1):
        number += 1
        if len(line) > limit and not line.endswith("\n"):
            yield number, None
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
        elif _CONTENT.search(line):
            yield number, line


def separated(stream: IO[str], separator: re.Pattern[str] | None, limit: int) -> Pieces:
    """The stretches between matches of `separator`; with none, the whole stream."""
    number, rest, discarding = 1, "", False
    while block := stream.read(max(_BLOCK, len(rest))):
        rest, start = rest + block, 0
        for match in separator.finditer(rest) if separator else ():
            if not discarding:
                yield number, rest[start : match.start()] if match.start() - start <= limit else None
            number += rest.count("\n", start, match.end())
            start, discarding = match.end(), False
        if len(rest) - start > limit + _BLOCK:
            if not discarding:
                yield number, None
            number += rest.count("\n", start, -_BLOCK)
            start, discarding = len(rest) - _BLOCK, True  # a separator may straddle the edge
        rest = rest[start:]
    if rest and not discarding:
        yield number, rest if len(rest) <= limit else None


def json_values(stream: IO[str], limit: int, too_long: str, too_deep: str) -> Pieces:
    """The items of top-level arrays, and top-level values that are not arrays, however they are laid out."""
    scanner = _Scanner(stream, limit, too_long, too_deep)
    while first := scanner.peek():
        if first != "[":
            yield scanner.line, scanner.value()
            continue
        scanner.advance(1)
        while (mark := scanner.peek()) != "]":
            if not mark:
                raise Unsplittable(scanner.line, "the file ends before its array does")
            yield scanner.line, scanner.value()
            if (mark := scanner.peek()) == ",":
                scanner.advance(1)
            elif mark not in ("]", ""):
                raise Unsplittable(scanner.line, "not valid JSON (a comma is missing)")
        scanner.advance(1)


class _Scanner:
    def __init__(self, stream: IO[str], limit: int, too_long: str, too_deep: str) -> None:
        self._stream, self._limit, self._too_long, self._too_deep = stream, limit, too_long, too_deep
        self._buffer, self._at = "", 0
        self.line = 1

    def advance(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """The next character that is not padding; empty at the end."""
        while not (content := _CONTENT.search(self._buffer, self._at)):
            self.advance(len(self._buffer) - self._at)
            if not self._read_more():
                return ""
        self.advance(content.start() - self._at)
        return content.group()

    def value(self) -> str:
        while True:
            failure = None
            try:
                _, end = DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                failure, end = error, len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
            except RecursionError:
                raise Unsplittable(self.line, self._too_deep) from None
            if end - self._at > self._limit:
                raise Unsplittable(self.line, self._too_long)
            if end + _LONGEST_TOKEN < len(self._buffer) or not self._read_more():
                break
        if failure:
            self.advance(failure.pos - self._at)
            raise Unsplittable(self.line, f"not valid JSON ({failure.msg.removesuffix(' at')})")
        text = self._buffer[self._at : end]
        self.advance(len(text))
        return text

    def _read_more(self) -> bool:
        block = self._stream.read(max(_BLOCK, len(self._buffer) - self._at))
        if block:
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)

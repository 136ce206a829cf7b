"""Reading a corpus as chunks of records. Where a chunk ends depends on the file alone, so a resume can count them."""

import errno
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from common.data.prepare import splitting
from common.data.prepare.compression import DAMAGE, unpacked
from common.data.prepare.inputs import (
    FOREIGN_SUFFIXES,
    LINES_SUFFIXES,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    InputFile,
    content_suffix,
)
from common.data.prepare.options import Reading
from common.data.prepare.records import TOO_DEEP, Kind, Oversize
from common.errors import InputError
from common.files import encoding_of

CHUNK_SIZE = 2**18  # characters
_RECORD_OVERHEAD = 32  # so that empty records fill a chunk too
_HEAD_BYTES = 2**16
_UNREAD_SUFFIXES = (*FOREIGN_SUFFIXES, ".bin", ".idx", ".npy")
_LFS_POINTER = b"version https://git-lfs"
_SEPARATORS = {"file": None, "paragraph": r"\n[ \t]*\n", "line": r"\n"}

Records = Iterator[tuple[int, Any, float]]  # a record's number, the record, and the share of the file read so far


@dataclass(frozen=True)
class Place:
    """Before chunk `chunk` of input `file`."""

    file: int = 0
    chunk: int = 0


@dataclass(frozen=True)
class Chunk:
    path: Path
    kind: Kind
    records: list[tuple[int, Any]]  # each with its line or row number
    following: Place
    bytes_read: int  # of all inputs, as they lie on disk
    earlier: int = 0  # records of this file, in the chunks before


def read_chunks(files: Sequence[InputFile], reading: Reading, start: Place, skip_bad: bool) -> Iterator[Chunk]:
    """Every file ends with a chunk, if only an empty one."""
    bytes_before = sum(file.size for file in files[: start.file])
    for number, file in enumerate(files[start.file :], start.file):
        try:
            with ExitStack() as stack:
                kind, records = _open(stack, file, reading, skip_bad)
                earlier = 0
                for count, (batch, share, is_last) in enumerate(_batched(records), 1):
                    if number > start.file or count > start.chunk:
                        following = Place(number + 1) if is_last else Place(number, count)
                        yield Chunk(file.path, kind, batch, following, bytes_before + int(share * file.size), earlier)
                        if batch and isinstance(batch[-1][1], Oversize) and not skip_bad:
                            return  # that chunk will be refused: do not search gigabytes for the record's end
                    earlier += len(batch)
        except splitting.Unsplittable as error:
            raise InputError(f"{file.path}, {error}; repair the file (only in JSONL can a record be skipped)") from None
        except UnicodeError as error:
            raise InputError(f"{file.path} is cut or in another encoding ({error}); see --encoding") from None
        except DAMAGE as error:
            raise InputError(f"{file.path} is cut or damaged ({str(error)[:200]}); copy or download it again") from None
        bytes_before += file.size


def _batched(records: Records) -> Iterator[tuple[list[tuple[int, Any]], float, bool]]:
    batch, size = [], 0
    for number, record, share in records:
        batch.append((number, record))
        size += CHUNK_SIZE if isinstance(record, Oversize) else len(record or "") + _RECORD_OVERHEAD
        if size >= CHUNK_SIZE:
            yield batch, share, False
            batch, size = [], 0
    yield batch, 1.0, True


def _open(stack: ExitStack, file: InputFile, reading: Reading, skip_bad: bool) -> tuple[Kind, Records]:
    raw = stack.enter_context(file.path.open("rb", buffering=2**16))
    head, content = unpacked(raw).read(_HEAD_BYTES), unpacked(raw)
    suffix = content_suffix(file.path)
    is_parquet = head.startswith(b"PAR1\x15") or (head.startswith(b"PAR1") and suffix not in TEXT_SUFFIXES)
    if is_parquet or (suffix == ".arrow" and head.startswith((b"ARROW1", b"\xff\xff\xff\xff"))):
        from common.data.prepare import arrow, parquet, table_records  # pyarrow is slow to import

        if reading.chat:
            return Kind.ROW, table_records.rows(_seekable(stack, raw, content), is_parquet, reading.text_field)
        rows = parquet.rows if is_parquet else arrow.rows
        return Kind.ROW, rows(_seekable(stack, raw, content), file.path, reading.text_field, skip_bad)
    if suffix in TABLE_SUFFIXES and not head:
        if not skip_bad:
            raise InputError(f"{file.path} is empty; copy it again, or give --skip_bad to pass over such files")
        return Kind.ROW, iter([(1, None, 1.0)])
    if suffix in TABLE_SUFFIXES and not head.startswith(_LFS_POINTER):
        raise OSError(f"it does not begin as {'Arrow' if suffix == '.arrow' else 'Parquet'} does")
    if reading.format == "auto" and suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{file.path}: {suffix} files are not read; convert it to JSONL, Parquet or plain text")
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{file.path} is a Git LFS pointer, not the data; run `git lfs pull`")
    encoding = encoding_of(head)
    if reading.encoding and encoding == "utf-8-sig" and not head.startswith(b"\xef\xbb\xbf"):
        encoding = reading.encoding  # a byte-order mark knows better than a flag meant for other files
    kind = _kind(head.decode(encoding, "replace").lstrip(splitting.PADDING), suffix, reading)
    pieces = _pieces(io.TextIOWrapper(content, encoding, "surrogateescape"), kind, reading)
    return kind, ((line, Oversize() if text is None else text, raw.tell() / max(1, file.size)) for line, text in pieces)


def _seekable(stack: ExitStack, raw: IO[bytes], content: IO[bytes]) -> IO[bytes]:
    if content is raw:
        return raw
    try:
        copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        while block := content.read(2**20):
            while block:  # a write to a nearly full disk may take only a part
                block = block[copy.write(block) :]
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"cannot unpack {raw.name} into {tempfile.gettempdir()}: {error.strerror}; free some space, or set TMPDIR"
        ) from None
    return copy


def _kind(head: str, suffix: str, reading: Reading) -> Kind:
    named_lines = suffix in LINES_SUFFIXES
    looks_like_records = bool(re.match(r'(\[\s*)?\{\s*"', head))
    if suffix in TEXT_SUFFIXES:  # prose may open with a bracket too
        looks_like_records &= f'"{reading.text_field}"' in head or _opens_with_a_record(head)
    is_json = named_lines or suffix == ".json" or looks_like_records
    if reading.format == "text" or (reading.format == "auto" and not is_json):
        return Kind.TEXT
    first_line = head.partition("\n")[0].partition("\r")[0].rstrip()
    if named_lines:  # an odd or broken first record must not change how the others are read
        spans_lines = first_line == "{" or bool(re.match(r"\[\s*(\{|$)", first_line))
    else:
        spans_lines = first_line.startswith("[") or (first_line.endswith((",", "[", "{")) and first_line != head)
    return Kind.JSON_VALUE if spans_lines else Kind.JSON_LINE


def _opens_with_a_record(head: str) -> bool:
    """Whether the first line is whole JSON, or JSON that runs on past the head."""
    first_line = head.partition("\n")[0]
    try:
        splitting.DECODER.decode(first_line)
    except (ValueError, RecursionError):
        return first_line == head and len(head) > _HEAD_BYTES // 8
    return True


def _pieces(stream: IO[str], kind: Kind, reading: Reading) -> splitting.Pieces:
    if kind is Kind.JSON_LINE:
        return splitting.lines(stream, reading.max_characters)
    if kind is Kind.JSON_VALUE:
        return splitting.json_values(stream, reading.max_characters, reading.too_long, TOO_DEEP)
    pattern = re.escape(reading.separator) if reading.separator else _SEPARATORS[reading.split]
    pieces = splitting.separated(stream, re.compile(pattern) if pattern else None, reading.max_characters)
    return ((line, text) for line, text in pieces if text is None or text.strip(splitting.PADDING))

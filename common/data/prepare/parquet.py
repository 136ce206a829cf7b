"""One column of a Parquet file, a few megabytes at a time."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from common.data.prepare.records import matching_name
from common.errors import InputError

_MOST_ROWS = 32
_BATCH_BYTES = 2**21

Rows = Iterator[tuple[int, bytes | None, float]]


def rows(file: IO[bytes], path: Path, field: str, skip_bad: bool = False) -> Rows:
    """Each row's number, its text as UTF-8, and the share of the file that has been read."""
    try:
        # Buffered and without read-ahead, or a whole row group would be in memory.
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        total, names = table.metadata.num_rows, _text_columns(table)
        if (column := matching_name(field, names)) is None:
            values = without_text(path, field, names, total, skip_bad)
        else:
            values = _values(table, column)
        for number, value in enumerate(values, 1):
            yield number, value, number / total
    except pa.ArrowException as error:
        raise OSError(str(error)) from None


def without_text(path: Path, field: str, names: list[str], count: int, skip_bad: bool) -> Iterable[bytes | None]:
    """The rows of a table that lacks the text column."""
    if count and not skip_bad:
        raise InputError(
            f"{path} has no text column {field!r}; give --text_field, one of {names[:20]}, "
            "or --skip_bad to pass over such files"
        )
    return repeat(None, count)


def texts_of(values: pa.Array) -> Iterator[bytes | None]:
    for first in range(0, len(values), _MOST_ROWS):
        yield from values.slice(first, _MOST_ROWS).cast(pa.large_binary()).to_pylist()


def _values(table: pq.ParquetFile, column: str) -> Iterator[bytes | None]:
    """Parquet does not say how long a row is, so each batch's size sets the number of rows in the next."""
    for batch in table.iter_batches(1, columns=[column], use_threads=False):
        values = batch.column(0)
        while pa.types.is_struct(values.type):
            values = values.flatten()[0]
        texts = list(texts_of(values))
        longest = max((len(text) for text in texts if text), default=1)
        table.reader.set_batch_size(max(1, min(_MOST_ROWS, 2 * len(texts), _BATCH_BYTES // longest)))
        yield from texts


def _text_columns(table: pq.ParquetFile) -> list[str]:
    """A column that holds nothing but nulls has no type, and so may be one."""
    leaves = [table.schema.column(number) for number in range(len(table.schema))]
    return [
        leaf.path
        for leaf in leaves
        if (leaf.physical_type == "BYTE_ARRAY" or str(leaf.logical_type) == "Null") and not leaf.max_repetition_level
    ]

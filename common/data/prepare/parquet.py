"""One column of a Parquet file, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from common.data.prepare.records import matching_name
from common.errors import InputError

_ROWS = 128


def rows(file: IO[bytes], path: Path, field: str) -> Iterator[tuple[int, bytes | None, float]]:
    """Each row's number, its text as UTF-8, and the share of the file that has been read."""
    try:
        # Buffered and without read-ahead, or a whole row group would be in memory.
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        column = _text_column(table, path, field)
        number, total = 0, table.metadata.num_rows
        for batch in table.iter_batches(_ROWS, columns=[column], use_threads=False):
            values = batch.column(0)
            while pa.types.is_struct(values.type):
                values = values.flatten()[0]
            for value in values.cast(pa.large_binary()).to_pylist():
                number += 1
                yield number, value, number / total
    except pa.ArrowException as error:
        raise OSError(str(error)) from None


def _text_column(table: pq.ParquetFile, path: Path, field: str) -> str:
    leaves = [table.schema.column(number) for number in range(len(table.schema))]
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and not leaf.max_repetition_level]
    if (column := matching_name(field, texts)) is None:
        raise InputError(f"{path} has no text column {field!r}; give --text_field, one of {texts[:20]}")
    return column

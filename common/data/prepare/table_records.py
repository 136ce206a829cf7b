"""The rows of a Parquet or Arrow file as JSON, for conversations, which span several nested columns."""

import json
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.data.prepare.arrow import record_batches
from common.data.prepare.conversations import FIELDS
from common.data.prepare.parquet import Rows

_ROWS_AT_ONCE = 16


def rows(file: IO[bytes], is_parquet: bool, field: str) -> Rows:
    size = file.seek(0, 2)
    number = 0

    def wanted(names: list[str]) -> list[str]:
        return [name for name in names if name.strip().casefold() in (*FIELDS, field.casefold())] or names

    try:
        if is_parquet:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted(table.schema_arrow.names), use_threads=False)
        else:
            batches = (batch.select(wanted(batch.schema.names)) for batch in record_batches(file))
        for batch in batches:
            for first in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    share = number / table.metadata.num_rows if is_parquet else file.tell() / size
                    yield number, json.dumps(_without_nulls(row), ensure_ascii=False, default=str).encode(), share
    except pa.ArrowException as error:
        raise OSError(str(error)) from None


def _without_nulls(value: Any) -> Any:
    """A table gives every message the fields of all messages. It gives a map as a list of pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

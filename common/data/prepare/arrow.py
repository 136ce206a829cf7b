"""One column of an Arrow file, as the `datasets` library writes them with `save_to_disk`."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from common.data.prepare.parquet import Rows, texts_of, without_text
from common.data.prepare.records import matching_name

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


def rows(file: IO[bytes], path: Path, field: str, skip_bad: bool = False) -> Rows:
    """Each row's number, its text as UTF-8, and the share of the file that has been read."""
    size = file.seek(0, 2)
    number = 0
    try:
        for batch in record_batches(file):
            columns = _text_columns(pa.Table.from_batches([batch]))
            name = matching_name(field, columns)
            if name is None:
                values = without_text(path, field, list(columns), batch.num_rows, skip_bad)
            else:
                values = texts_of(columns[name].chunk(0)) if batch.num_rows else ()
            for value in values:
                number += 1
                yield number, value, file.tell() / size
    except pa.ArrowException as error:
        raise OSError(str(error)) from None


def record_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if not has_footer:
        return iter(pa.ipc.open_stream(file))
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _text_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    """A nested column is named `outer.inner`."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    columns = zip(table.column_names, table.columns, strict=True)
    return {
        name: column
        for name, column in columns
        if (column.type.value_type if pa.types.is_dictionary(column.type) else column.type) in _TEXT_TYPES
    }

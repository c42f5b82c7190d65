"""The rows of a Parquet or Arrow file, as the records that JSON Lines would give.

A file is read a batch at a time, and only in the columns that are asked for.
"""

import contextlib
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from transformer_jax.data.corpus_files import File, damaged, open_bytes
from transformer_jax.data.json_records import fields_of
from transformer_jax.data.tables import Records, RecordTable
from transformer_jax.errors import InputError, first_line

BATCH_ROWS = 1024
BATCH_BYTES = 4 * 2**20  # fewer rows make a batch if they are long
BUFFER_BYTES = 4 * 2**20  # of each Parquet column, which is otherwise read a whole row group at a time
ARROW_FILE_START = b"ARROW1"
ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"

Wanted = Collection[str] | None  # the names of fields, or None for all
Batches = Callable[[io.BufferedIOBase, Wanted], Iterator[pa.RecordBatch]]


def parquet_table(file: File) -> RecordTable:
    return _table(file, _parquet_batches)


def arrow_table(file: File) -> RecordTable:
    """An Arrow IPC file, or a stream as Hugging Face's `datasets` saves it."""
    return _table(file, _arrow_batches)


def _table(file: File, batches: Batches) -> RecordTable:
    def records(wanted: Wanted = None) -> Records:
        first_row = 1
        with open_bytes(file, sequential=False) as opened, _refusing_damage(file, lambda: first_row):
            for batch in batches(opened, wanted):
                yield from enumerate(_records(batch, str(file), first_row), first_row)
                first_row += batch.num_rows

    return RecordTable(str(file), records, select=records, has_schema=True, unit="row")


@contextlib.contextmanager
def _refusing_damage(file: File, row: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        cause = "a batch claims more memory than there is" if isinstance(error, MemoryError) else first_line(error)
        place = f"after row {row() - 1:,}: " if row() > 1 else ""
        raise damaged(file, place + cause) from None


def _parquet_batches(file: io.BufferedIOBase, wanted: Wanted) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    schema = parquet.schema_arrow
    columns = [schema.names[index] for index in _columns_with(wanted, schema)]
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = _rows_per_batch(group.num_rows, group.total_byte_size)
        yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _arrow_batches(file: io.BufferedIOBase, wanted: Wanted) -> Iterator[pa.RecordBatch]:
    is_stream = file.read(len(ARROW_FILE_START)) != ARROW_FILE_START
    if is_stream:
        file.seek(-len(ARROW_STREAM_END), io.SEEK_END)
        if file.read() != ARROW_STREAM_END:  # without it, one that is cut between two batches would seem whole
            raise pa.ArrowInvalid("it does not end as an Arrow stream does")

    def reader(**options: Any) -> Any:
        file.seek(0)
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        return open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False, **options))

    opened = reader(included_fields=_columns_with(wanted, reader().schema))
    for batch in opened if is_stream else map(opened.get_batch, range(opened.num_record_batches)):
        batch.validate(full=True)  # Arrow trusts a file's offsets, so damaged ones would crash the process
        rows = _rows_per_batch(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def _rows_per_batch(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(1, size)))


def _columns_with(wanted: Wanted, schema: pa.Schema) -> list[int]:
    """The columns that may hold one of the wanted fields. If none does, all: each row then says what it lacks."""
    holding = [index for index, field in enumerate(schema) if wanted and _may_hold(field, wanted)]
    return holding or list(range(len(schema)))


def _may_hold(field: pa.Field, wanted: Collection[str]) -> bool:
    if field.name.casefold() in wanted or pa.types.is_map(field.type):
        return True
    return pa.types.is_struct(field.type) and any(_may_hold(inner, wanted) for inner in field.type)


def _records(batch: pa.RecordBatch, name: str, first_row: int) -> Iterator[dict[str, Any]]:
    columns = []
    for column_name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns.append(_values(column))
        except UnicodeDecodeError:
            row = first_row + _first_undecodable(column)
            raise InputError(f"{name}, row {row}: the field {column_name!r} has bytes that are not UTF-8") from None

    rows = zip(*columns, strict=True)
    if any(pa.types.is_struct(kind) or pa.types.is_map(kind) for kind in batch.schema.types):
        names = batch.schema.names
        return (fields_of(dict(zip(names, row, strict=True))) for row in rows)
    names = [name.casefold() for name in batch.schema.names]
    return (dict(zip(names, row, strict=True)) for row in rows)


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        with contextlib.suppress(pa.ArrowException):  # the slower way below tells what is wrong
            return column.to_numpy(zero_copy_only=False).tolist()
    if (plain_type := _with_times_as_text(column.type)) != column.type:
        column = column.cast(plain_type)
    return column.to_pylist(maps_as_pydicts="lossy")


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """The type with strings for its dates and times, as in JSON. Python's own cannot hold nanoseconds."""
    if pa.types.is_temporal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        list_of = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return list_of(kind.value_field.with_type(_with_times_as_text(kind.value_type)))
    return kind


def _first_undecodable(column: pa.Array) -> int:
    for index, cell in enumerate(column):
        try:
            cell.as_py()
        except UnicodeDecodeError:
            return index
    return 0

"""Parses table files: one column at a time for `Column`, or whole rows for `pack`."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from pyshard._base.errors import ShardError
from pyshard._index.keys import index_chunks
from pyshard._tabular import delimited, files, json_tables
from pyshard._tabular.arrow_types import expanded_size, normalize
from pyshard._tabular.files import (
    MAX_EXPANSION,
    Chunk,
    ColumnName,
    Lookup,
    TableFile,
    find_column,
    pa,
    pa_parquet,
    require_pyarrow,
)

_CHUNK_BYTES = 64 << 20
# A larger Arrow file is not searched for compressed buffers, but checked as it is read.
_MAX_SEARCHED_BYTES = 64 << 20
_FRAME_SIGNATURES = 0xFD2FB528, 0x184D2204  # Zstandard and LZ4.


def read_column(file: TableFile, column: ColumnName, lookup: Lookup) -> Iterator[Chunk]:
    """Yield one of the two columns of `lookup` in chunks."""
    with _translate_errors(file):
        if file.format in ("csv", "txt"):
            yield from delimited.read_column(file, column, lookup)
        elif file.format in ("json", "jsonl"):
            arrays = json_tables.read_column(file, column, lookup)
            yield from (Chunk(file.name, array, format=file.format) for array in arrays)
        elif file.format == "parquet":
            yield from _read_parquet(file, column)
        else:
            yield from _in_chunks(_read_arrow(file, column), file)


def read_rows(file: TableFile, key: str, known: Sequence[str]) -> tuple[list[dict[str, Any]], str]:
    """Return all rows of a Parquet, JSONL or CSV file as dicts, and the delimiter of a CSV.

    A CSV must have a column named `key`, or no rows are returned. That name and those in `known`
    are matched regardless of case. A CSV row may omit its last cells.
    """
    if file.format != "jsonl":
        require_pyarrow(f"{file.name} cannot be read", ShardError)
    with _translate_errors(file):
        if file.format == "jsonl":
            return list(json_tables.read_rows(file)), ""
        if file.format == "csv":
            return delimited.read_rows(file, key, known)
        with pa_parquet.ParquetFile(file.data) as parquet:
            names = parquet.schema_arrow.names
        columns = [
            [cell for chunk in _read_parquet(file, name) for cell in chunk.array.to_pylist()]
            for name in names
        ]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)], ""


@contextlib.contextmanager
def _translate_errors(file: TableFile) -> Iterator[None]:
    try:
        yield
    except (ShardError, MemoryError):
        raise
    except Exception as error:
        is_builtin = isinstance(error, (OSError, ValueError, csv.Error, RecursionError))
        if not is_builtin and not isinstance(error, pa.ArrowException):
            raise
        advice = (
            "save it as UTF-8"
            if isinstance(error, UnicodeError)
            else "check the file and save it again"
        )
        cause = f"the table cannot be read as {file.format} ({error!s:.300}); {advice}"
        raise ShardError(cause, file.name) from error


def _in_chunks(batches: Iterable[Any], file: TableFile) -> Iterator[Chunk]:
    """Join record batches of one column into large arrays, and enforce the limit on their size."""
    held: list[Any] = []
    total = held_bytes = held_rows = 0
    for batch in batches:
        size = expanded_size(array := batch.column(0))
        file.check_expansion(total := total + size)
        held.append(array)
        held_bytes, held_rows = held_bytes + size, held_rows + len(array)
        if held_rows >= files.CHUNK_ROWS or held_bytes >= _CHUNK_BYTES:
            yield Chunk(file.name, _join(held, batch.schema[0]))
            held, held_bytes, held_rows = [], 0, 0
    if held:
        yield Chunk(file.name, _join(held, batch.schema[0]))


def _join(arrays: list[Any], field: Any) -> Any:
    if "dictionary" in str(field.type):  # Arrow cannot merge all kinds of dictionary.
        return pa.concat_arrays([normalize(array, field) for array in arrays])
    return normalize(pa.concat_arrays(arrays) if arrays[1:] else arrays[0], field)


def _read_parquet(file: TableFile, column: ColumnName) -> Iterator[Chunk]:
    with pa_parquet.ParquetFile(file.data, pre_buffer=False) as table:
        names, size = table.schema_arrow.names, table.metadata.num_rows
        file.check_expansion(size)
        if size and column not in names and (chunks := _implied_column(table, file, column)):
            yield from chunks
        elif size:  # An empty part of a table may have no columns either.
            name = names[find_column(column, names, file.name)]
            yield from _in_chunks(_parquet_batches(table, file, name), file)


def _implied_column(table: Any, file: TableFile, column: ColumnName) -> Iterator[Chunk] | None:
    """Return a column that a Parquet file does not store: a partition, or a pandas RangeIndex."""
    rows = index_chunks(table.metadata.num_rows)
    if found := re.findall(rf"/{re.escape(str(column))}=([^/]*)(?=/)", file.name):
        text = None if found[-1] == "__HIVE_DEFAULT_PARTITION__" else unquote(found[-1])
        cell = pa.scalar(text, pa.large_string())
        return (Chunk(file.name, pa.repeat(cell, len(chunk)), ",") for chunk in rows)
    for index in (table.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] == column:
            start, step = index["start"], index["step"]
            if len(range(start, index["stop"], step)) != table.metadata.num_rows:
                raise ShardError(
                    f"column {column!r} was the index of a DataFrame, and pandas has not stored it "
                    "for this part of the rows. Call reset_index() before you write the table",
                    file.name,
                )
            return (Chunk(file.name, pa.array(start + step * chunk)) for chunk in rows)
    return None


def _parquet_batches(table: Any, file: TableFile, name: str) -> Any:
    """Return record batches of one column, small enough to check before the next is read."""
    leaves = [number for number, path in enumerate(table.reader.column_paths) if path[0] == name]
    groups = range(table.num_row_groups)
    parts = [table.metadata.row_group(group).column(leaf) for group in groups for leaf in leaves]
    file.check_expansion(sum(max(p.total_uncompressed_size, 8 * p.num_values) for p in parts))
    # Every row may repeat one string that takes nearly all of its row group. Arrow expands such
    # repeats while it reads, unless they are categories. Tiny batches would slow down large files.
    strings = (p.total_uncompressed_size for p in parts if "BYTE_ARRAY" in p.physical_type)
    safe_rows = (_CHUNK_BYTES + MAX_EXPANSION * file.size) // max(max(strings, default=0), 1)
    batch_size = max(safe_rows, min(table.metadata.num_rows // 1000, 1000), 1)
    if "dictionary" in str(table.schema_arrow.field(name).type) or batch_size > files.CHUNK_ROWS:
        batch_size = files.CHUNK_ROWS
    return table.reader.iter_batches(batch_size, groups, leaves, use_threads=False)


def _read_arrow(file: TableFile, column: ColumnName) -> Iterator[Any]:
    """Yield batches of one column of an Arrow file, or of a stream as Hugging Face writes."""
    with pa.OSFile(file.data) as data:
        if file.size <= _MAX_SEARCHED_BYTES:
            file.check_expansion(_decompressed_size(data.read()))
        data.seek(0)
        is_stream = data.read(6) != b"ARROW1"
        data.seek(0)
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        position = find_column(column, open_reader(data).schema.names, file.name)
        data.seek(0)
        only = pa.ipc.IpcReadOptions(included_fields=[position], use_threads=False)
        reader = open_reader(data, options=only)
        yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _decompressed_size(content: bytes) -> int:
    """Add up the sizes that the compressed buffers of an Arrow file declare.

    pyarrow does not report them before it decompresses. Each buffer is aligned to 8 bytes, and
    starts with its size, which the signature of the codec follows.
    """
    words = np.frombuffer(content, "<u8", len(content) // 8)
    sizes = words[:-1][np.isin(words[1:].astype(np.uint32), _FRAME_SIGNATURES)]
    return int(sizes[sizes < 1 << 42].sum())  # A larger number is data that matched by chance.

"""One column of one file, in Arrow arrays."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from pyshard._base.errors import ShardError

_ROWS = 1 << 16
_BLOCK_BYTES = 16 << 20  # No line may be longer.
_JSON_VALUES_TO_JUDGE = 1000
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", None: None}


def read_column(
    file: Any, name: str, kind: str, compression: str | None, column: str
) -> Iterator[Any]:
    """`file` is a path or, for Parquet, an open file. The cells of CSV and TSV come as text."""
    try:
        if kind in ("parquet", "pq"):
            arrays = _parquet(file, name, column)
        elif kind in ("arrow", "feather", "ipc"):
            arrays = _arrow(file, name, column)
        else:
            arrays = (_delimited if kind in ("csv", "tsv") else _json_lines)(
                _Text(file, _CODECS[compression]), name, column
            )
        yield from map(plain, arrays)
    except (ShardError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, csv.Error, RecursionError) as error:
        is_encoding = isinstance(error, UnicodeError) or "UTF8" in str(error)
        remedy = "; save it as UTF-8" if is_encoding else ""
        cause = f"it cannot be read as {kind} ({error!s:.300}){remedy}"
        raise ShardError(cause, name) from error


def plain(array: Any) -> Any:
    """One type for all the ways in which Arrow holds text or bytes."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type in (pa.binary(), pa.binary_view()) else array


def require_column(column: str, columns: Sequence[str], name: str) -> None:
    if columns.count(column) > 1:
        raise ShardError(f"it has two columns named {column!r}; rename one", name)
    if column not in columns:
        raise ShardError(
            f"it has no column {column!r}, but {list(columns)!s:.500}. Column takes the values' "
            "column as its second argument, and the keys' as key=",
            name,
        )


def _parquet(file: Any, name: str, column: str) -> Iterator[Any]:
    with pa.parquet.ParquetFile(file, pre_buffer=False) as table:
        require_column(column, table.schema_arrow.names, name)
        for batch in table.iter_batches(_ROWS, columns=[column], use_threads=False):
            yield batch[column]


def _arrow(path: str, name: str, column: str) -> Iterator[Any]:
    """The file format, or the stream format that Hugging Face's datasets writes."""
    with pa.OSFile(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        require_column(column, names := open_reader(file).schema.names, name)
        file.seek(0)
        only = pa.ipc.IpcReadOptions(included_fields=[names.index(column)], use_threads=False)
        reader = open_reader(file, options=only)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from (batch[column] for batch in batches)


class _Text:
    def __init__(self, path: str, compression: str | None) -> None:
        self._path, self._compression = path, compression

    def stream(self) -> Any:
        return pa.input_stream(self._path, self._compression)

    def lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.stream(), "utf-8-sig", newline="")


def _delimited(text: _Text, name: str, column: str) -> Iterator[Any]:
    """The delimiter is whichever parts the header most."""
    with text.lines() as lines:
        header = next(
            (line for line in iter(lambda: lines.readline(1 << 20), "") if line.strip()), ""
        )
    parted = {mark: next(csv.reader([header], delimiter=mark), []) for mark in ",\t;|"}
    delimiter = max(parted, key=lambda mark: len(parted[mark]))
    require_column(column, names := [cell.strip() for cell in parted[delimiter]], name)
    column = parted[delimiter][names.index(column)]
    with text.stream() as stream:
        batches = pa.csv.open_csv(
            stream,
            pa.csv.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False),
            pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pa.csv.ConvertOptions(
                include_columns=[column],
                column_types={column: pa.large_string()},
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        yield from (batch[column] for batch in batches)


def _json_lines(text: _Text, name: str, column: str) -> Iterator[Any]:
    """pyarrow is told the column's type, so that it passes over the others, and finds no dates."""
    found: list[Any] = []
    names: dict[str, None] = {}
    with text.lines() as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line) if line.strip() else {}
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise ShardError(f"line {number} is not a JSON object, as each must be", name)
            names.update(dict.fromkeys(itertools.islice(row, 100)))
            found += [] if row.get(column) is None else [row[column]]
            if len(found) == _JSON_VALUES_TO_JUDGE:
                break
    if not names:
        return
    require_column(column, [column] if found else list(names), name)
    is_large = any(type(value) is int and value >= 2**63 for value in found)
    kinds = [pa.uint64() if is_large else pa.infer_type(found or [None])]
    kinds += [pa.uint64(), pa.float64()] if kinds == [pa.int64()] else []
    done = 0
    for kind in kinds:  # Whole numbers may only be the start.
        options = pa.json.ParseOptions(pa.schema({column: kind}), False, "ignore")
        try:
            with text.stream() as stream:
                start = 0
                for batch in pa.json.open_json(
                    stream, pa.json.ReadOptions(False, _BLOCK_BYTES), options
                ):
                    if start + len(batch) > done:
                        yield batch[column].slice(done - start)
                        done = start + len(batch)
                    start += len(batch)
            return
        except pa.ArrowInvalid:
            if kind is kinds[-1]:
                raise

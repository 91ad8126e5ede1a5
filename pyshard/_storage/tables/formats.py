"""One column of one file, in Arrow arrays."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from pyshard._base.errors import ShardError

ROWS = 1 << 16  # At a time.
_BLOCK_BYTES = 16 << 20  # No line may be longer.
_JSON_ROWS_TO_JUDGE = 1000
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", None: None}


class Part(NamedTuple):
    """Some of a column."""

    file: str  # For messages.
    array: Any
    delimiter: str = ""  # Of a CSV or TSV, whose cells all come as text.


def read_column(
    file: Any, name: str, kind: str, compression: str | None, column: str
) -> Iterator[Part]:
    """`file` is a path or, for Parquet, an open file."""
    try:
        if kind in ("csv", "tsv"):
            yield from _delimited(_Text(file, _CODECS[compression]), name, column)
            return
        if kind in ("jsonl", "ndjson"):
            arrays = _json_lines(_Text(file, _CODECS[compression]), name, column)
        else:
            arrays = (_parquet if kind in ("parquet", "pq") else _arrow)(file, name, column)
        yield from (Part(name, plain(array)) for array in arrays)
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
        for batch in table.iter_batches(ROWS, columns=[column], use_threads=False):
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

    def lines(self, errors: str = "strict") -> io.TextIOWrapper:
        return io.TextIOWrapper(self.stream(), "utf-8-sig", errors, newline="")


def _delimited(text: _Text, name: str, column: str) -> Iterator[Part]:
    """The delimiter is whichever finds the column in the header, and parts that most."""
    with text.lines() as lines:
        header = next(
            (line for line in iter(lambda: lines.readline(1 << 20), "") if line.strip()), ""
        )
    parted = {mark: next(csv.reader([header], delimiter=mark), []) for mark in ",\t;|"}
    fits = {mark: (column in map(str.strip, cells), len(cells)) for mark, cells in parted.items()}
    delimiter = max(fits, key=fits.__getitem__)
    require_column(column, names := [cell.strip() for cell in parted[delimiter]], name)
    column = parted[delimiter][names.index(column)]
    is_spaced = column.startswith(" ")
    if (line := _line_of_stray_quote(text, delimiter)) and delimiter != "\t":
        raise ShardError(
            f"a quote that opens a cell in line {line} does not close it. Put such a cell in "
            "quotes and double those inside it, as the csv module and pandas do",
            name,
        )
    with text.stream() as stream:
        batches = pa.csv.open_csv(
            stream,
            pa.csv.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False),
            pa.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=False if line else '"',  # Many a TSV is just joined with tabs.
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pa.csv.ConvertOptions(
                include_columns=[column],
                column_types={column: pa.large_string()},
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        for batch in batches:
            cells = pa.compute.utf8_ltrim(batch[column], " ") if is_spaced else batch[column]
            yield Part(name, cells, delimiter)


def _line_of_stray_quote(text: _Text, delimiter: str) -> int:
    """Or 0. pyarrow would take all up to the next quote as one cell."""
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
    with text.lines("replace") as lines:
        rows, done = csv.reader(lines, delimiter=delimiter, strict=True), 0
        try:
            for _ in rows:
                done = rows.line_num
        except csv.Error:
            return done + 1
    return 0


def _json_lines(text: _Text, name: str, column: str) -> Iterator[Any]:
    """pyarrow is told the column's type, so that it passes over the others, and finds no dates.

    Python goes on from where it refuses a NaN, or a wider type than the first rows have.
    """
    done = 0
    with contextlib.closing(_json_rows(text, name)) as rows:
        first = list(itertools.islice(rows, _JSON_ROWS_TO_JUDGE))
        kind = _array_of([row.get(column) for row in first], name, column).type
        is_simple = not re.search("null|struct", str(kind))  # It would pass over new names too.
        if len(first) == _JSON_ROWS_TO_JUDGE and is_simple:
            reading = pa.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
            only = pa.json.ParseOptions(
                pa.schema({column: kind}), unexpected_field_behavior="ignore"
            )
            with (
                contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError),
                text.stream() as stream,
            ):
                for batch in pa.json.open_json(stream, reading, only):
                    if kind == pa.float64() and _may_be_rounded(batch[column]):
                        break
                    yield batch[column]
                    done += len(batch)
                else:
                    return
        rest = itertools.islice(itertools.chain(first, rows), done, None)
        values = (row.get(column, ...) for row in rest)
        has_column = not first or any(column in row for row in first)
        while lot := list(itertools.islice(values, ROWS)):
            has_column = has_column or any(value is not ... for value in lot)
            yield _array_of([None if value is ... else value for value in lot], name, column)
    if not has_column:
        require_column(column, list(first[0]), name)


def _may_be_rounded(numbers: Any) -> bool:
    return bool((pa.compute.max(pa.compute.abs(numbers)).as_py() or 0) >= 2**53)


def _json_rows(text: _Text, name: str) -> Generator[dict[str, Any], None, None]:
    with text.lines() as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip():
                raise ShardError(f"line {number} is not a JSON object, as each must be", name)


def _array_of(values: list[Any], name: str, column: str) -> Any:
    values = [_whole(v) if type(v) is str and not v.isascii() else v for v in values]
    is_large = any(type(value) is int and value >= 2**63 for value in values)
    try:
        is_whole = is_large and all(value is None or type(value) is int for value in values)
        return pa.array(values, pa.uint64() if is_whole else None)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        cause = f"the values of {column!r} must be of one type, and fit 64 bits ({error})"
        raise ShardError(cause, name) from error


def _whole(text: str) -> str:
    """Half an emoji, where text was cut short, becomes U+FFFD. Arrow cannot hold it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

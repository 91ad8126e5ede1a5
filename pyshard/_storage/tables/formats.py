"""Parses table files: one column at a time for `Column`, or whole rows for `pack`."""

import collections
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from pyshard._base.errors import ShardError
from pyshard._base.strings import text_encoding

ROWS = 1 << 16  # The number of rows that are converted at a time.
_BLOCK_BYTES = 16 << 20  # This is also the limit for the length of a row.
_JSON_SAMPLE_ROWS = 1000  # The number of rows from which a column's type is inferred.
_MAX_TITLE_LINES = 100
_ABSENT = "\0"  # Fills the cells that a short CSV row lacks. pyarrow reads it as null.


class Chunk(NamedTuple):
    """Consecutive values of one column."""

    file: str  # The name to show in messages.
    array: Any
    delimiter: str = ""  # Set for a CSV or TSV, whose cells are all read as text.


class TableFile(NamedTuple):
    name: str  # The name to show in messages.
    data: Any  # A local path. For Parquet, it may also be an open file.
    format: str  # "parquet", "arrow", "jsonl" or "csv", which includes TSV.
    compression: str | None = None

    def open_bytes(self) -> Any:
        return pa.input_stream(self.data, self.compression)

    def open_text(self) -> io.TextIOWrapper:
        stream = io.BufferedReader(self.open_bytes())
        return io.TextIOWrapper(stream, text_encoding(stream.peek(4)), newline="")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    last_line: int  # The rows start after this line.
    skip_spaces: bool  # Whether spaces after a delimiter are left out of the cell.


def read_column(file: TableFile, column: str, other: str) -> Iterator[Chunk]:
    """Yield one column. In a CSV, the header is the line that names both `column` and `other`."""
    with _translate_errors(file):
        if file.format == "csv":
            header = _find_header(file, [column, other])
            for name in (column, other):
                require_column(name, header.names, file.name)
            for table in _read_csv(file, header, [column], lenient=False):
                yield Chunk(file.name, table[0].combine_chunks(), header.delimiter)
        else:
            read = {"parquet": _parquet, "arrow": _arrow, "jsonl": _json_lines}[file.format]
            yield from (Chunk(file.name, normalize(array)) for array in read(file, column))


def read_rows(file: TableFile, key: str, known: Sequence[str]) -> tuple[list[dict[str, Any]], str]:
    """Return all rows, and the delimiter if the file is a CSV. A CSV without `key` has no rows.

    A CSV may spell `key` and the `known` columns loosely, and its rows may omit their last cells.
    """
    with _translate_errors(file):
        if file.format == "jsonl":
            return list(_json_rows(file)), ""
        if file.format == "parquet":
            return pa.parquet.read_table(file.data).to_pylist(), ""
        header = _find_header(file, [key], known)._replace(skip_spaces=True)
        if key not in header.names:
            return [], ""
        for name in (columns := list(filter(None, header.names))):
            require_column(name, columns, file.name)
        rows = [
            {name: cell for name, cell in row.items() if cell is not None}
            for table in _read_csv(file, header, columns, lenient=True)
            for row in table.to_pylist()
        ]
        return [row for row in rows if any(map(str.strip, row.values()))], header.delimiter


@contextlib.contextmanager
def _translate_errors(file: TableFile) -> Iterator[None]:
    try:
        yield
    except (ShardError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, csv.Error, RecursionError) as error:
        advice = "save it as UTF-8" if isinstance(error, UnicodeError) else "fix or replace it"
        cause = f"it cannot be read as {file.format} ({error!s:.300}); {advice}"
        raise ShardError(cause, file.name) from error


def normalize(array: Any) -> Any:
    """Convert all of Arrow's types for text to large_string, and for bytes to large_binary."""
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
            f"it has no column {column!r}, but {list(columns)!s:.500}. Give Column the name of the "
            "value column as its second argument, and the name of the key column as key=",
            name,
        )


def _parquet(file: TableFile, column: str) -> Iterator[Any]:
    with pa.parquet.ParquetFile(file.data, pre_buffer=False) as table:
        require_column(column, table.schema_arrow.names, file.name)
        for batch in table.iter_batches(ROWS, columns=[column], use_threads=False):
            yield batch[column]


def _arrow(file: TableFile, column: str) -> Iterator[Any]:
    """Read Arrow's file format, or the stream format that Hugging Face's datasets writes."""
    with pa.OSFile(file.data) as data:
        is_stream = data.read(6) != b"ARROW1"
        data.seek(0)
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        require_column(column, names := open_reader(data).schema.names, file.name)
        data.seek(0)
        only = pa.ipc.IpcReadOptions(included_fields=[names.index(column)], use_threads=False)
        reader = open_reader(data, options=only)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from (batch[column] for batch in batches)


def _find_header(file: TableFile, required: Sequence[str], known: Sequence[str] = ()) -> _Header:
    """Find the first line that names the `required` columns, or else the closest to one.

    This skips a title or a `sep=` line. A name without an exact match is compared regardless of
    case, spaces and underscores, and is returned as the caller spelled it.
    """
    best, best_score = _Header([], ",", 0, False), (0, False, 0, 0)
    with file.open_text() as text:
        lines = [text.readline(1 << 20) for _ in range(_MAX_TITLE_LINES + 1)]
    for start, delimiter in itertools.product(range(len(lines)), ",\t;|"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):  # A title need not be valid CSV.
            names = [cell.strip() for cell in next(reader)]
            inexact = {_fold(name): name for name in (*known, *required) if name not in names}
            names = [name if name in required else inexact.get(_fold(name), name) for name in names]
            score = sum(name in names for name in required), len(names) > 1, -start, len(names)
            if score > best_score:
                spaced = f"{delimiter} " in lines[start].partition('"')[0]
                best, best_score = _Header(names, delimiter, start + reader.line_num, spaced), score
    return best


def _fold(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())


def _read_csv(file: TableFile, header: _Header, columns: list[str], lenient: bool) -> Iterator[Any]:
    """Yield tables of `columns`, as text. Empty cells are null, or if `lenient`, absent cells."""
    options = (
        pa.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=header.names),
        pa.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
        pa.csv.ConvertOptions(
            include_columns=columns,
            column_types=dict.fromkeys(columns, pa.large_string()),
            null_values=[_ABSENT if lenient else ""],
            strings_can_be_null=True,
        ),
    )
    rows = _standard_rows(file, header, lenient, quoted=True)
    if header.delimiter == "\t":
        try:
            collections.deque(_standard_rows(file, header, lenient, quoted=True), maxlen=0)
        except ShardError:  # Many TSV files are just joined with tabs, so quotes are plain text.
            rows = _standard_rows(file, header, lenient, quoted=False)
    while block := bytearray(next(rows, "").encode()):
        while len(block) < _BLOCK_BYTES and (row := next(rows, "")):
            block += row.encode()
        yield pa.csv.read_csv(pa.BufferReader(block), *options)


def _standard_rows(file: TableFile, header: _Header, lenient: bool, quoted: bool) -> Iterator[str]:
    """Yield the rows as standard CSV, because pyarrow silently drops rows after a stray quote.

    A line that is already standard passes unchanged. Any other is rewritten or refused.
    """
    delimiter, width = header.delimiter, len(header.names)
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
    cell = rf'[^" \r\n{delimiter}][^{delimiter}]*|' + quoted * '"[^"]*(?:""[^"]*)*"'
    pattern = rf"(?![\r\n])(?:(?:{cell})[{delimiter}]){{{width - 1}}}(?:{cell})\r?\n?"
    is_standard = re.compile(pattern).fullmatch
    with file.open_text() as text:
        lines = itertools.islice(enumerate(text, 1), header.last_line, None)
        for number, line in lines:
            if is_standard(line):
                yield line
                continue
            reader = csv.reader(
                itertools.chain([line], (following for _, following in lines)),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=header.skip_spaces,
                strict=True,
            )
            try:
                cells = next(reader)
            except csv.Error:
                raise ShardError(
                    f"a quote that opens a cell in line {number} does not close it. Put the whole "
                    "cell in quotes and double the quotes inside it, as pandas does",
                    file.name,
                ) from None
            if len(cells) != width and not any(map(str.strip, cells)):
                continue
            if any(cells[width:]) or (len(cells) != width and not lenient):
                raise ShardError(
                    f"line {number} does not match the header. Expected {width} columns, but found "
                    f"{len(cells)}. Add any missing cells, and quote text that has {delimiter!r}",
                    file.name,
                )
            cells = (cells + [_ABSENT] * width)[:width]
            yield delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"


def _json_lines(file: TableFile, column: str) -> Iterator[Any]:
    """Give pyarrow the column's type, so that it skips other columns and does not infer dates.

    Python takes over where pyarrow refuses a NaN, or a wider type than the first rows have.
    """
    done = 0
    with contextlib.closing(_json_rows(file)) as rows:
        first = list(itertools.islice(rows, _JSON_SAMPLE_ROWS))
        kind = _array_of([row.get(column) for row in first], file.name, column).type
        is_simple = not re.search("null|struct", str(kind))  # pyarrow would drop new fields.
        if len(first) == _JSON_SAMPLE_ROWS and is_simple:
            reading = pa.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
            schema = pa.schema({column: kind})
            only = pa.json.ParseOptions(schema, unexpected_field_behavior="ignore")
            with (
                contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError),
                file.open_bytes() as stream,
            ):
                for batch in pa.json.open_json(stream, reading, only):
                    if kind == pa.float64() and (pc.max(pc.abs(batch[0])).as_py() or 0) >= 2**53:
                        break  # An integer may have been rounded.
                    yield batch[column]
                    done += len(batch)
                else:
                    return
        rest = itertools.islice(itertools.chain(first, rows), done, None)
        values = (row.get(column, ...) for row in rest)
        has_column = not first or any(column in row for row in first)
        while chunk := list(itertools.islice(values, ROWS)):
            has_column = has_column or any(value is not ... for value in chunk)
            yield _array_of([None if value is ... else value for value in chunk], file.name, column)
    if not has_column:
        require_column(column, list(first[0]), file.name)


def _json_rows(file: TableFile) -> Generator[dict[str, Any], None, None]:
    with file.open_text() as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip():
                raise ShardError(f"line {number} is not a JSON object; fix or delete it", file.name)


def _array_of(values: list[Any], name: str, column: str) -> Any:
    values = [_valid_unicode(v) if type(v) is str and not v.isascii() else v for v in values]
    is_large = any(type(value) is int and value >= 2**63 for value in values)
    is_uint64 = is_large and all(value is None or type(value) is int for value in values)
    try:
        return pa.array(values, pa.uint64() if is_uint64 else None)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        cause = f"the values of {column!r} must be of one type, and fit 64 bits ({error})"
        raise ShardError(cause, name) from error


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, as in a truncated emoji, with U+FFFD. Arrow cannot store them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

"""Parses table files: one column at a time for `Column`, or whole rows for `pack`."""

import collections
import contextlib
import csv
import importlib
import importlib.util
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from pyshard._base.errors import ShardError
from pyshard._base.strings import text_encoding

CHUNK_ROWS = 1 << 16  # The number of rows that are converted at a time.
_CSV_BLOCK_CHARACTERS = 4 << 20
_MAX_ROW_BYTES = 16 << 20
_JSON_BLOCK_BYTES = 16 << 20
_JSON_SAMPLE_ROWS = 1000  # The number of rows from which a column's type is inferred.
_MAX_TITLE_LINES = 100
_DELIMITERS = ",\t;|"
_PLACEHOLDER = "\ud800"  # A lone surrogate that decoding a file never produces.


class _LazyModule:
    """Imports a module when one of its attributes is first used."""

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(importlib.import_module(self._module_name), name)
        return value


pa = _LazyModule("pyarrow")
pc = _LazyModule("pyarrow.compute")
pa_csv = _LazyModule("pyarrow.csv")
pa_json = _LazyModule("pyarrow.json")
pa_parquet = _LazyModule("pyarrow.parquet")


def require_pyarrow(problem: str, error: type[Exception] = ImportError) -> None:
    """Raise `error` if pyarrow is not installed. The message starts with `problem`."""
    if not importlib.util.find_spec("pyarrow"):
        raise error(
            f"{problem} without pyarrow, which is pyshard's `tables` extra. Run `pip install "
            '".[tables]"` in your checkout of pyshard, or `pip install pyarrow`'
        )


class Chunk(NamedTuple):
    """Consecutive values of one table column, as an Arrow array."""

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

    def open_text(self, errors: str = "strict") -> io.TextIOWrapper:
        raw = self.open_bytes() if self.compression else io.FileIO(self.data)
        stream = io.BufferedReader(raw)
        return io.TextIOWrapper(stream, text_encoding(stream.peek(4)), errors, newline="")


def read_column(file: TableFile, column: str, other: str) -> Iterator[Chunk]:
    """Yield one column of a Parquet, Arrow, JSONL or CSV file in chunks.

    `other` names a second column, which helps to find a CSV's header: that is the first line that
    contains both names.
    """
    with _translate_errors(file):
        if file.format == "csv":
            reader = _CsvReader(file, [column, other])
            if not {column, other} <= set(reader.names):
                _check_encoding(reader.names, "the header", file.name)
            for name in (column, other):
                require_column(name, reader.names, file.name)
            for table in reader.read([column]):
                yield Chunk(file.name, table[0].combine_chunks(), reader.delimiter)
        else:
            read = {"parquet": _read_parquet, "arrow": _read_arrow, "jsonl": _read_json_lines}
            yield from (Chunk(file.name, normalize(a)) for a in read[file.format](file, column))


def read_rows(file: TableFile, key: str, known: Sequence[str]) -> tuple[list[dict[str, Any]], str]:
    """Return all rows of a Parquet, JSONL or CSV file as dicts, and the delimiter of a CSV.

    A CSV must have a column named `key`, or no rows are returned. That name and those in `known`
    are matched regardless of case. A CSV row may omit its last cells.
    """
    if file.format != "jsonl":
        require_pyarrow(f"{file.name} cannot be read", ShardError)
    with _translate_errors(file):
        if file.format == "jsonl":
            return list(_json_rows(file)), ""
        if file.format == "parquet":
            with pa_parquet.ParquetFile(file.data) as parquet:
                return parquet.read().to_pylist(), ""
        reader = _CsvReader(file, [key], known, lenient=True)
        _check_encoding(reader.names, "the header", file.name)
        if key not in reader.names:
            return [], ""
        for name in (columns := list(filter(None, reader.names))):
            require_column(name, columns, file.name)
        rows = [
            {name: cell for name, cell in row.items() if cell is not None}
            for table in reader.read(columns)
            for row in table.to_pylist()
        ]
        return [row for row in rows if any(map(str.strip, row.values()))], reader.delimiter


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


def normalize(array: Any) -> Any:
    """Convert an Arrow array of any text type to large_string, and of bytes to large_binary."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type in (pa.binary(), pa.binary_view()) else array


def require_column(column: str, columns: Sequence[str], name: str) -> None:
    if columns.count(column) > 1:
        raise ShardError(f"the table has two columns named {column!r}; rename one", name)
    if column not in columns:
        raise ShardError(
            f"the table has no column {column!r}. Its columns are {list(columns)!s:.500}. Give "
            "Column the name of the value column as its second argument, and the name of the key "
            "column as key=",
            name,
        )


def _check_encoding(cells: list[str], place: str, name: str) -> None:
    """Raise if CSV cells contain bytes that could not be decoded, which are read as surrogates."""
    for cell in cells:
        if not cell.isascii() and re.search(r"[\udc80-\udcff]", cell):
            text = cell.encode(errors="surrogateescape").decode(errors="replace")
            cause = f"in {place} of the table, {text!r:.60} has invalid bytes; save it as UTF-8"
            raise ShardError(cause, name)


def _read_parquet(file: TableFile, column: str) -> Iterator[Any]:
    with pa_parquet.ParquetFile(file.data, pre_buffer=False) as table:
        require_column(column, table.schema_arrow.names, file.name)
        for batch in table.iter_batches(CHUNK_ROWS, columns=[column], use_threads=False):
            yield batch[column]


def _read_arrow(file: TableFile, column: str) -> Iterator[Any]:
    """Yield a column of an Arrow file, or of an Arrow stream as Hugging Face's datasets writes."""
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


class _CsvReader:
    """Reads the cells of a CSV or TSV file as text.

    Bytes that are not valid in the file's encoding are only an error in the columns that are read.

    Args:
        required: The column names by which the header is recognised. Spaces that start a cell are
            dropped if the header has a space before the first of these names.
        known: Other column names that the header may spell in another case.
        lenient: Let rows omit their last cells, which become null, or end with extra empty cells,
            and drop spaces after delimiters. If False, an empty cell becomes null.
    """

    def __init__(
        self,
        file: TableFile,
        required: Sequence[str],
        known: Sequence[str] = (),
        *,
        lenient: bool = False,
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
        self._file, self._lenient = file, lenient
        with file.open_text("surrogateescape") as text:
            lines = [text.readline(1 << 20) for _ in range(_MAX_TITLE_LINES + 1)]
        if "\0" in lines[0]:
            cause = "the table seems to be UTF-16 without a byte-order mark; save it as UTF-8"
            raise ShardError(cause, file.name)
        self.names, self.delimiter, header_lines = _find_header(lines, required, known)
        self._header_lines, self._has_quoting = header_lines, True
        # No delimiter precedes the first column, so the next required column decides for it.
        deciding = next((name for name in required if name in self.names[1:]), None)
        cells, _ = _split_header(lines[header_lines], self.delimiter, skips_spaces=False)
        spaced = [n for n, cell in zip(self.names, cells, strict=False) if cell.startswith(" ")]
        self._skips_spaces = lenient or deciding in spaced

    def read(self, columns: list[str]) -> Iterator[Any]:
        """Yield the cells of `columns` as Arrow tables, one for each block of the file."""
        if self.delimiter == "\t":
            # Many TSV files are just joined with tabs, so their quotes are plain characters.
            with self._open_at(self._header_lines.start) as text:
                try:
                    collections.deque(self._split(text), maxlen=0)
                except csv.Error:
                    self._has_quoting = False
        lines_read = self._header_lines.stop
        with self._open_at(lines_read) as text:
            while block := text.read(_CSV_BLOCK_CHARACTERS):
                last_line_start = max(block.rfind("\n"), block.rfind("\r")) + 1
                block += text.readline(_MAX_ROW_BYTES)
                if len(block) - last_line_start >= _MAX_ROW_BYTES:
                    raise ShardError(
                        f"a row is longer than the limit of {_MAX_ROW_BYTES >> 20} MiB; store the "
                        "table as Parquet",
                        self._file.name,
                    )
                line_count = block.count("\n") + block.count("\r") - block.count("\r\n")
                if (table := self._parse_standard(block, columns)) is None:
                    table, line_count = self._parse_irregular(block, text, lines_read, columns)
                lines_read += line_count
                yield table

    @contextlib.contextmanager
    def _open_at(self, line: int) -> Iterator[io.TextIOWrapper]:
        with self._file.open_text("surrogateescape") as text:
            collections.deque(itertools.islice(text, line), maxlen=0)
            yield text

    def _split(self, lines: Iterator[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self._skips_spaces,
            strict=True,
        )

    def _parse_standard(self, text: str, columns: list[str]) -> Any:
        """Parse a block of a CSV with pyarrow. Returns None if the block is not standard CSV.

        The quotes are checked first, because pyarrow silently drops rows after a stray quote.
        """
        block = text.encode(errors="surrogateescape")
        names = [name.encode(errors="surrogateescape") for name in self.names]
        ends = rf"{self.delimiter}\r\n"
        cell = f'|[^"{" " * self._skips_spaces}{ends}][^{ends}]*'
        if self._has_quoting:
            cell += '|"(?:[^"]|"")*"'
        pattern = rf"\A(?:(?:{cell})[{ends}])*(?:{cell})\z"
        if not pc.match_substring_regex(pa.scalar(block, pa.large_binary()), pattern).as_py():
            return None
        try:
            return pa_csv.read_csv(
                pa.BufferReader(block),
                pa_csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=names
                ),
                pa_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                pa_csv.ConvertOptions(
                    include_columns=columns,
                    column_types=dict.fromkeys(columns, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=not self._lenient,
                ),
            )
        except pa.ArrowInvalid:  # A row has too few or too many cells, or invalid bytes.
            return None

    def _parse_irregular(
        self, block: str, following: Iterator[str], lines_before: int, columns: list[str]
    ) -> tuple[Any, int]:
        """Parse a block of a CSV that pyarrow rejects, row by row, so that errors name their line.

        Returns the table and the number of lines read. If the block ends inside a quoted cell, the
        rest of that row is taken from `following`.
        """
        lines = io.StringIO(block, newline="").readlines()
        # A cell with only spaces is not a null, so it must not be empty once they are skipped.
        blank = re.compile(rf"(?<![^{self.delimiter}]) +(?![^{self.delimiter}\r\n])")
        source: Iterator[str] = itertools.chain(lines, following)
        if self._skips_spaces:
            source = (blank.sub(_PLACEHOLDER + r"\g<0>", line) for line in source)
        reader, width = self._split(source), len(self.names)
        cells_by_column: dict[int, list[str | None]] = {self.names.index(c): [] for c in columns}
        while reader.line_num < len(lines):
            line = lines_before + reader.line_num + 1
            try:
                marked = next(reader)
            except csv.Error:
                raise ShardError(
                    f"a quote that opens a cell in line {line} does not close it. Put the whole "
                    "cell in quotes and double the quotes inside it, as pandas does",
                    self._file.name,
                ) from None
            cells = marked
            if self._skips_spaces:
                cells = [
                    "" if c[:1] == _PLACEHOLDER else c.replace(_PLACEHOLDER, "") for c in cells
                ]
            if len(cells) != width:
                if not any(map(str.strip, cells)):
                    continue
                if any(cells[width:]) or not self._lenient:
                    raise ShardError(self._describe_mismatch(cells, line), self._file.name)
            for position, values in cells_by_column.items():
                has_value = position < len(cells) and (self._lenient or marked[position])
                if has_value and not cells[position].isascii():
                    _check_encoding([cells[position]], f"line {line}", self._file.name)
                values.append(cells[position] if has_value else None)
        arrays = [pa.array(values, pa.large_string()) for values in cells_by_column.values()]
        return pa.table(arrays, columns), reader.line_num

    def _describe_mismatch(self, cells: list[str], line: int) -> str:
        width = len(self.names)
        if len(cells) < width:
            fix = "Add the missing cells, which may be empty"
        elif any(cells[width:]):
            fix = f"Put quotes around text that contains {self.delimiter!r}"
        else:
            fix = f"Remove the extra {self.delimiter!r} at the end of the line"
        return (
            f"line {line} does not match the header. Expected {width} columns, but found "
            f"{len(cells)}. {fix}"
        )


def _split_header(lines: list[str], delimiter: str, *, skips_spaces: bool) -> tuple[list[str], int]:
    """Return the cells of the first row in `lines`, and the number of lines that the row takes.

    If the row's quotes break the rules of CSV, they are taken as plain characters.
    """
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces, strict=True)
    try:
        return next(rows, []), rows.line_num
    except csv.Error:
        return lines[0].split(delimiter), 1


def _find_header(
    lines: list[str], required: Sequence[str], known: Sequence[str]
) -> tuple[list[str], str, slice]:
    """Find a CSV's header among `lines`, and return its names, its delimiter and its position.

    The header is the first line that names the `required` columns, so a title or a `sep=` line is
    skipped. If no line does, the best candidate is returned for use in the error message. A name
    without an exact match is compared regardless of case, spaces and underscores, and is returned
    as the caller spelled it.
    """
    best: tuple[list[str], str, slice] = [], ",", slice(0, 0)
    best_score = 0, False, 0, 0
    for start in range(len(lines)):
        for delimiter in _DELIMITERS:
            cells, line_count = _split_header(lines[start:], delimiter, skips_spaces=True)
            names = [cell.strip() for cell in cells]
            inexact = {_fold_name(name): name for name in (*known, *required) if name not in names}
            names = [n if n in required else inexact.get(_fold_name(n), n) for n in names]
            has_several_names = sum(map(bool, names)) > 1
            score = sum(name in names for name in required), has_several_names, -start, len(names)
            if score > best_score:
                best, best_score = (names, delimiter, slice(start, start + line_count)), score
        if best_score[:2] == (len(required), True):
            break
    return best


def _fold_name(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())


def _read_json_lines(file: TableFile, column: str) -> Iterator[Any]:
    """Yield one column of a JSONL file as Arrow arrays.

    pyarrow is given the type of the first rows, so that it skips other columns and does not infer
    dates. The json module takes over if pyarrow then refuses a NaN or a value of a wider type.
    """
    done = 0
    with contextlib.closing(_json_rows(file)) as rows:
        first = list(itertools.islice(rows, _JSON_SAMPLE_ROWS))
        kind = _to_arrow([row.get(column) for row in first], file.name, column).type
        is_simple = not re.search("null|struct", str(kind))  # pyarrow would drop new fields.
        if len(first) == _JSON_SAMPLE_ROWS and is_simple:
            reading = pa_json.ReadOptions(use_threads=False, block_size=_JSON_BLOCK_BYTES)
            schema = pa.schema({column: kind})
            only = pa_json.ParseOptions(schema, unexpected_field_behavior="ignore")
            with (
                contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError),
                file.open_bytes() as stream,
            ):
                for batch in pa_json.open_json(stream, reading, only):
                    if kind == pa.float64() and (pc.max(pc.abs(batch[0])).as_py() or 0) >= 2**53:
                        break  # An integer may have been rounded.
                    yield batch[column]
                    done += len(batch)
                else:
                    return
        rest = itertools.islice(itertools.chain(first, rows), done, None)
        values = (row.get(column, ...) for row in rest)
        has_column = not first or any(column in row for row in first)
        while chunk := list(itertools.islice(values, CHUNK_ROWS)):
            has_column = has_column or any(value is not ... for value in chunk)
            yield _to_arrow([None if value is ... else value for value in chunk], file.name, column)
    if not has_column:
        require_column(column, list(first[0]), file.name)


def _json_rows(file: TableFile) -> Generator[dict[str, Any], None, None]:
    with file.open_text() as lines:
        for number, line in enumerate(lines, 1):
            try:
                row, detail = json.loads(line), ""
            except json.JSONDecodeError as error:
                row, detail = None, f" ({error.msg}: character {error.pos + 1})"
            if isinstance(row, dict):
                yield row
            elif line.strip():
                cause = f"line {number} is not a JSON object{detail}; write one object on each line"
                raise ShardError(cause, file.name)


def _to_arrow(values: list[Any], name: str, column: str) -> Any:
    values = [_valid_unicode(v) if type(v) is str and not v.isascii() else v for v in values]
    is_large = any(type(value) is int and value >= 2**63 for value in values)
    is_uint64 = is_large and all(value is None or type(value) is int for value in values)
    try:
        return pa.array(values, pa.uint64() if is_uint64 else None)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise ShardError(
            f"the values of column {column!r} must be of one type, and its numbers must fit in 64 "
            f"bits ({error}); correct the values that differ",
            name,
        ) from error


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, as in a truncated emoji, with U+FFFD. Arrow cannot store them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

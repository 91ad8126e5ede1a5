"""Reads CSV and TSV files, and text files whose columns are separated by spaces."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pyshard._base.errors import ShardError
from pyshard._tabular import files
from pyshard._tabular.files import (
    Chunk,
    ColumnName,
    Lookup,
    TableFile,
    find_column,
    pa,
    pa_csv,
    pc,
)

_CSV_BLOCK_CHARACTERS = 4 << 20
_MAX_ROW_BYTES = 16 << 20
_MAX_TITLE_LINES = 100
_DELIMITERS = ",\t;|"
_PLACEHOLDER = "\ud800"  # A lone surrogate that decoding a file never produces.
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_NO_HEADER = (
    ". If the file has no header, give the columns' numbers instead, which count from 0, as in "
    "Column(table, 1, key=0)"
)

_Header = tuple[list[str], str, slice]  # The columns' names, the delimiter and the header's lines.


def read_column(file: TableFile, column: ColumnName, lookup: Lookup) -> Iterator[Chunk]:
    """Yield one column of `lookup` as text. If the columns are numbers, there is no header."""
    lines, required = _first_lines(file), [str(column), *map(str, lookup)]
    words = lines[0].split()
    if not lines[-1] and not "".join(lines).strip():
        return  # An empty part of a table may have no header either.
    if isinstance(column, int):
        header = _number_columns(lines, is_txt=file.format == "txt")
        if header is None:
            yield from _read_spaced(file, column, lines, lookup)
            return
    elif not set(lines[0]) & set(_DELIMITERS) and set(lookup) <= set(words):
        positions = Lookup(*map(words.index, map(str, lookup)))
        yield from _read_spaced(file, words.index(column), lines, positions, width=len(words))
        return
    else:
        header = _find_header(lines, list(dict.fromkeys(required)), ())
    reader = _CsvReader(file, lines, header, required)
    if isinstance(column, str) and not set(lookup) <= set(reader.names):
        _check_encoding(reader.names, "the header", file.name)
    for name in (column, *lookup):
        find_column(name, reader.names, file.name, _NO_HEADER)
    for table in reader.read([str(column)]):
        yield Chunk(file.name, table[0].combine_chunks(), reader.delimiter)


def read_rows(file: TableFile, key: str, known: Sequence[str]) -> tuple[list[dict[str, Any]], str]:
    """Return all rows of a CSV as dicts, and its delimiter. See `formats.read_rows`."""
    lines = _first_lines(file)
    reader = _CsvReader(file, lines, _find_header(lines, [key], known), [key], lenient=True)
    _check_encoding(reader.names, "the header", file.name)
    if key not in reader.names:
        return [], ""
    for name in (columns := list(filter(None, reader.names))):
        find_column(name, columns, file.name)
    rows = [
        {name: cell for name, cell in row.items() if cell is not None}
        for table in reader.read(columns)
        for row in table.to_pylist()
    ]
    return [row for row in rows if any(map(str.strip, row.values()))], reader.delimiter


def _first_lines(file: TableFile) -> list[str]:
    """Check the file against the limits, and return the lines among which its header may be."""
    file.check_text(_MAX_ROW_BYTES)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
    with file.open_text("surrogateescape") as text:
        lines = [text.readline(1 << 20) for _ in range(_MAX_TITLE_LINES + 1)]
    if "\0" in lines[0]:
        cause = "the table seems to be UTF-16 without a byte-order mark; save it as UTF-8"
        raise ShardError(cause, file.name)
    return lines


def _check_encoding(cells: list[str], place: str, name: str) -> None:
    """Raise if CSV cells contain bytes that could not be decoded, which are read as surrogates."""
    for cell in cells:
        if not cell.isascii() and re.search(r"[\udc80-\udcff]", cell):
            text = cell.encode(errors="surrogateescape").decode(errors="replace")
            cause = f"in {place} of the table, {text!r:.60} has invalid bytes; save it as UTF-8"
            raise ShardError(cause, name)


class _CsvReader:
    """Reads the cells of a CSV or TSV file as text.

    Bytes that are not valid in the file's encoding are only an error in the columns that are read.

    Args:
        lines: The file's first lines.
        required: The columns in use. Spaces that start a cell are dropped if the header has a space
            before the first of these names.
        lenient: Let rows omit their last cells, which become null, or end with extra empty cells,
            and drop spaces after delimiters. If False, an empty cell becomes null.
    """

    def __init__(
        self,
        file: TableFile,
        lines: list[str],
        header: _Header,
        required: Sequence[str],
        *,
        lenient: bool = False,
    ) -> None:
        self._file, self._lenient = file, lenient
        self.names, self.delimiter, header_lines = header
        self._header_lines, self._has_quoting = header_lines, True
        # No delimiter precedes the first column, so the next required column decides for it.
        deciding = next((name for name in required if name in self.names[1:]), None)
        first_row = lines[header_lines] or [*filter(str.strip, lines[header_lines.stop :]), ""]
        cells, _ = _split_header(first_row, self.delimiter, skips_spaces=False)
        spaced = [n for n, cell in zip(self.names, cells, strict=False) if cell.startswith(" ")]
        self._skips_spaces = (
            lenient or deciding in spaced or bool(spaced and not lines[header_lines])
        )

    def read(self, columns: list[str]) -> Iterator[Any]:
        """Yield the cells of `columns` as Arrow tables, one for each block of the file."""
        self._has_quoting = self.delimiter != "\t" or self._tsv_has_quoting()
        lines_read = self._header_lines.stop
        with self._open_at(lines_read) as text:
            while block := text.read(_CSV_BLOCK_CHARACTERS):
                block += text.readline()
                line_count = block.count("\n") + block.count("\r") - block.count("\r\n")
                if (table := self._parse_standard(block, columns)) is None:
                    table, line_count = self._parse_irregular(block, text, lines_read, columns)
                lines_read += line_count
                yield table

    def _tsv_has_quoting(self) -> bool:
        """Return False if the cells are just joined with tabs, so that quotes are plain text.

        That shows in quotes that break the rules of CSV, or in two stray quotes that would join
        lines which each have all their cells.
        """
        with self._open_at(self._header_lines.start) as text:
            reader = self._split(text)
            try:
                rows = sum(1 for _ in reader)
            except csv.Error as error:
                if "field limit" not in str(error):
                    return False
                rows = 0
        if rows == reader.line_num:
            return True
        with self._open_at(self._header_lines.start) as text:
            return any(line.count("\t") + 1 != len(self.names) for line in text if line.strip())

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
            except csv.Error as error:
                if "field limit" in str(error):
                    detail = f", unless a quote that opens a cell in line {line} is never closed"
                    raise self._file.long_row_error(_MAX_ROW_BYTES, detail) from None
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
        elif any(cells[width:]) and not self._has_quoting:
            fix = (
                "Quotes are plain text in this file, because some of them break the rules of CSV. "
                "Replace the tabs inside a cell with spaces"
            )
        elif any(cells[width:]):
            fix = f"Put quotes around text that contains {self.delimiter!r}"
        else:
            fix = f"Remove the extra {self.delimiter!r} at the end of the line"
        return (
            f"line {line} does not match the other lines. Expected {width} columns, but found "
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


def _find_header(lines: list[str], required: Sequence[str], known: Sequence[str]) -> _Header:
    """Find a CSV's header among `lines`, and return its names, its delimiter and its position.

    The header is the first line that names the `required` columns, so a title or a `sep=` line is
    skipped. If no line does, the best candidate is returned for use in the error message. A name
    without an exact match is compared regardless of case, spaces and underscores, and is returned
    as the caller spelled it.
    """
    best: _Header = [], ",", slice(0, 0)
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


def _number_columns(lines: list[str], *, is_txt: bool) -> _Header | None:
    """Find the delimiter of a file without a header, and name its columns "0", "1" and so on.

    The delimiter is a tab if that splits most rows, and otherwise the first character of a row that
    does. Returns None if none does, so that spaces must separate the columns. Text after a space
    often has commas, so in a .txt file a delimiter must split all rows into equally many cells.
    """
    start = int(bool(re.fullmatch(r"sep=.\s*", lines[0])))
    filled = [line for line in lines[start:] if line.strip()]
    for delimiter in sorted(_DELIMITERS, key=lambda d: (d != "\t", ("".join(filled) + d).index(d))):
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and is_txt else csv.QUOTE_MINIMAL
        widths = collections.Counter(
            map(len, csv.reader(filled, delimiter=delimiter, quoting=quoting))
        )
        width = max(widths, key=widths.__getitem__, default=2)
        if width > 1 and (len(widths) == 1 or delimiter == "\t" or not is_txt):
            return list(map(str, range(width))), delimiter, slice(start, start)
    return None


def _read_spaced(
    file: TableFile, column: int, first_lines: list[str], lookup: Lookup, width: int | None = None
) -> Iterator[Chunk]:
    """Yield a column of a file in which spaces separate the cells, such as ImageNet's val.txt.

    `width` is the number of names in the header, if there is one. In a file of two columns, the
    second one is the rest of the line, which may contain spaces.
    """
    skipped = int(width is not None)
    width = width or _count_spaced_columns(first_lines, file.name)
    for number in lookup:
        find_column(number, range(width), file.name)

    def cells() -> Iterator[str | None]:
        with file.open_text() as text:
            for number, line in itertools.islice(enumerate(text, 1), skipped, None):
                row: list[Any] = line.strip().split(None, 1 if width == 2 else -1)
                if len(row) == width or (len(row), width) == (1, 2):
                    yield [*row, None][column]
                elif row:
                    raise ShardError(
                        f"line {number} has {len(row)} cells separated by spaces, but the first "
                        f"line has {width}. Separate the columns with tabs",
                        file.name,
                    )

    remaining = cells()
    while chunk := list(itertools.islice(remaining, files.CHUNK_ROWS)):
        yield Chunk(file.name, pa.array(chunk, pa.large_string()), " ")


def _count_spaced_columns(lines: list[str], name: str) -> int:
    """Decide whether each line holds a key and several numbers, or a key and one value."""
    rows = [row for row in map(str.split, lines) if row]
    width = len(rows[0])
    if width <= 2 or any(len(row) != width for row in rows):
        return 2
    if all(_NUMBER.fullmatch(cell) for row in rows for cell in row[1:]):
        return width
    raise ShardError(
        f"the line {' '.join(rows[0])!r:.80} could hold {width} columns, or a key and a text. "
        "Separate the columns with tabs",
        name,
    )

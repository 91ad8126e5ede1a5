"""Opens table files, and holds the limits and the types that all their readers share."""

import importlib
import importlib.util
import io
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from pyshard._base.errors import ShardError
from pyshard._base.strings import text_encoding

CHUNK_ROWS = 1 << 16  # The number of rows that are converted at a time.
# A file may expand to this many times its size, plus the allowance.
MAX_EXPANSION = 200
_EXPANSION_ALLOWANCE = 1 << 30
_SCAN_BYTES = 1 << 20

ColumnName: TypeAlias = str | int  # An integer is a position, counted from 0.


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
    format: str = ""  # Set for "json" and "jsonl", whose columns may hold values of several types.


class Lookup(NamedTuple):
    """The two columns that a `Column` reads. A CSV's header and a JSON's rows are found by them."""

    key: ColumnName
    value: ColumnName


class TableFile(NamedTuple):
    name: str  # The name to show in messages.
    data: Any  # A local path. For Parquet, it may also be an open file.
    size: int
    format: str  # "parquet", "arrow", "jsonl", "json", "txt" or "csv", which includes TSV.
    compression: str | None = None

    def open_bytes(self) -> Any:
        return pa.input_stream(self.data, self.compression)

    def open_text(self, errors: str = "strict") -> io.TextIOWrapper:
        raw = self.open_bytes() if self.compression else io.FileIO(self.data)
        stream = io.BufferedReader(raw)
        return io.TextIOWrapper(stream, text_encoding(stream.peek(4)), errors, newline="")

    def check_expansion(self, size: int) -> None:
        """Raise if `size`, the number of bytes that the file decodes to, is over the limit."""
        if size > _EXPANSION_ALLOWANCE + MAX_EXPANSION * self.size:
            raise ShardError(
                f"this table of {self.size:,} bytes expands to more than the limit, which is "
                f"{MAX_EXPANSION} times its size plus {_EXPANSION_ALLOWANCE >> 30} GiB. If you "
                "expect that, read it yourself and pass the pyarrow Table or the DataFrame",
                self.name,
            )

    def check_text(self, max_line_bytes: int | None) -> int:
        """Check a text file against the limits without parsing it, and return its expanded size."""
        total = line = 0
        with self.open_bytes() if self.compression else io.FileIO(self.data) as stream:
            while block := stream.read(_SCAN_BYTES):
                self.check_expansion(total := total + len(block))
                ends = [end for end in (b"\n", b"\r") if end in block]
                line += min(map(block.find, ends), default=len(block))
                if max_line_bytes and line > max_line_bytes:
                    raise self.long_row_error(max_line_bytes)
                if ends:
                    line = len(block) - 1 - max(map(block.rfind, ends))
        return total

    def long_row_error(self, limit: int, detail: str = "") -> ShardError:
        cause = f"a row is longer than the limit of {limit >> 20} MiB{detail}"
        return ShardError(f"{cause}; store the table as Parquet", self.name)


def find_column(column: ColumnName, columns: Sequence[Any], name: str, advice: str = "") -> int:
    """Return the position of a column among a table's `columns`, or raise if it has no single one.

    `name` is the table's name, and `advice` is added to the error for an unknown column name.
    """
    if columns.count(column) > 1:
        raise ShardError(f"the table has two columns named {column!r}; rename one", name)
    if column in columns:
        return columns.index(column)
    if isinstance(column, int):
        if column < len(columns):
            return column
        cause = f"the table has no column {column}. It has {len(columns)}, which count from 0"
        raise ShardError(cause, name)
    raise ShardError(
        f"the table has no column {column!r}. Its columns are {list(columns)!s:.500}. Give Column "
        "the name of the value column as its second argument, and the name of the key column as "
        f"key={advice}",
        name,
    )

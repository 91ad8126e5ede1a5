"""Gives a table's column one type, and stores it as an Arrow file that processes can map."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyshard._base.errors import ShardError
from pyshard._storage.tables.formats import Chunk

_NULL_SPELLINGS = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_INTEGER = r"^[+-]?\d+$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)$"
_NUMBER_IN_ANY_FORM = r"^\PL*\pN\PL*$"
_DATE_OR_TIME = r"\d[-/:]\d"


class MappedColumn(NamedTuple):
    column: Any  # A ChunkedArray.
    doubt: str  # If not empty, the reason to think that this text was meant to be numbers.


def write_values(read: Callable[[], Iterator[Chunk]], column: str, file: BinaryIO) -> None:
    """Write the chunks that `read` yields. Start again if a later chunk needs a wider type."""
    chunks = read()
    first = list(itertools.islice(chunks, 1))
    schema = pa.schema({"value": pa.null()})
    schema = _write_as(schema, first, column, io.BytesIO()) or schema
    rest: Iterable[Chunk] = itertools.chain(first, chunks)
    while (schema := _write_as(schema, rest, column, file)) is not None:
        file.seek(0)
        file.truncate()
        rest = read()
    pa.default_memory_pool().release_unused()


def map_values(path: Path) -> MappedColumn:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    return MappedColumn(table[0], json.loads((table.schema.metadata or {}).get(b"doubt", b'""')))


def _to_numpy(array: Any) -> Any:
    """Convert numbers or booleans to numpy, or return None. Nulls get arbitrary values.

    Arrow's own conversion would import pandas, which takes 30 MB and a third of a second.
    """
    if pa.types.is_boolean(array.type):
        return np.asarray(_to_numpy(array.cast(pa.uint8())), np.bool_)
    kinds = {"i": pa.types.is_signed_integer, "u": pa.types.is_integer, "f": pa.types.is_floating}
    if (kind := next((kind for kind, test in kinds.items() if test(array.type)), None)) is None:
        return None
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    data = array.buffers()[1] or b""
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def column_numbers(column: Any) -> Any:
    """A whole column of numbers or booleans as one numpy array, or None for any other column."""
    parts = [_to_numpy(chunk) for chunk in column.chunks]
    return np.concatenate(parts) if parts and parts[0] is not None else None


def cell_values(column: Any, rows: list[int], *, as_arrays: bool) -> list[Any]:
    """The values in `rows`, with None for a negative row. Lists of floats can become arrays."""
    as_arrays = as_arrays and pa.types.is_floating(getattr(column.type, "value_type", pa.null()))

    def convert(cell: Any) -> Any:
        is_array = as_arrays and cell.is_valid and not cell.values.null_count
        return np.array(_to_numpy(cell.values)) if is_array else cell.as_py()

    return [None if row < 0 else convert(column[row]) for row in rows]


def _write_as(schema: Any, chunks: Iterable[Chunk], column: str, file: BinaryIO) -> Any:
    """Write the chunks with `schema`. Returns None on success, or else a wider schema to try."""
    kind = schema[0].type
    with pa.ipc.new_file(file, schema) as writer:
        for name, array, delimiter in chunks:
            if delimiter and kind != pa.large_string():
                array = _parse_cells(array, delimiter)
            try:
                if array.null_count == len(array):
                    array = pa.nulls(len(array), kind)
                elif (wider := _wider(kind, array.type, bool(delimiter))) != kind:
                    stray = delimiter and array.type == pa.large_string() and _stray_text(array)
                    doubt = f"column {column!r} looks like numbers, but {stray!r:.60} is not one"
                    metadata = {"doubt": json.dumps(f"{name}: {doubt}")} if stray else None
                    return pa.schema({"value": wider}, metadata)
                writer.write_batch(pa.record_batch([array.cast(kind)], schema=schema))
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise ShardError(
                    f"column {column!r} holds {array.type} here, which conflicts with {kind} "
                    f"elsewhere in the table; give it one type ({error})",
                    name,
                ) from error
    return None


def _wider(kind: Any, other: Any, is_delimited: bool) -> Any:
    if kind in (pa.null(), other):
        return other
    if pa.uint64() in (kind, other) and all(map(pa.types.is_integer, (kind, other))):
        return pa.uint64()  # Hashes need all 64 bits.
    if is_delimited and {pa.large_string(), pa.bool_()} & {kind, other}:
        return pa.large_string()
    schemas = [pa.schema({"value": each}) for each in (kind, other)]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type


def _parse_cells(cells: Any, delimiter: str) -> Any:
    """Convert CSV cells to numbers or booleans, if all are. Identifiers like 007 stay text."""
    trimmed = _trim(cells)
    if trimmed.null_count == len(cells):
        return trimmed
    if _any_match(trimmed, r"^0\d+$"):
        return cells
    # Files that use semicolons as the delimiter may use a decimal comma.
    if delimiter == ";" and not _any_match(trimmed, r"\."):
        trimmed = pc.replace_substring(trimmed, ",", ".")
    if has_long_integers := _any_match(trimmed, r"^[+-]?\d{16,}$"):  # A float might round them.
        trimmed = pc.if_else(pc.equal(pc.utf8_lower(trimmed), "nan"), None, trimmed)
    if pc.all(pc.match_substring_regex(trimmed, _INTEGER)).as_py():
        trimmed, kinds = pc.utf8_ltrim(trimmed, "+"), [pa.int64(), pa.uint64()]
    else:
        kinds = [] if has_long_integers else [pa.float64(), pa.bool_()]
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            return trimmed.cast(kind)
    return cells


def _stray_text(cells: Any) -> str:
    """The first cell that is not a number, if most cells look like numbers. Otherwise ""."""
    cells = _trim(cells).drop_null()
    are_numbers = pc.match_substring_regex(cells, _NUMBER)
    numeric = pc.or_(are_numbers, pc.match_substring_regex(cells, _NUMBER_IN_ANY_FORM))
    numeric = pc.and_not(numeric, pc.match_substring_regex(cells, _DATE_OR_TIME))
    text = cells.filter(pc.invert(are_numbers))
    return str(text[0].as_py()) if len(text) and 2 * pc.sum(numeric).as_py() > len(cells) else ""


def _trim(cells: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, pa.array(_NULL_SPELLINGS, cells.type)), None, trimmed)


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())

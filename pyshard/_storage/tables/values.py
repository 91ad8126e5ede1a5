"""A table's column as one Arrow file in the cache, which processes map."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from pyshard._base.errors import ShardError, warn
from pyshard._storage.tables.source import TableSource

_NO_NUMBER = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_WHOLE_NUMBER = r"^[+-]?\d+$"
_NUMBER_AS_TYPED = r"^\s*[+-]?\d[\d.,]*([eE][+-]?\d+)?\s*$"


def write_values(source: TableSource, column: str, file: BinaryIO) -> None:
    """It starts again whenever a later part of the column needs a wider type."""
    kind: Any = None
    while (wider := _write_as(kind, source, column, file)) is not None:
        kind = wider
        file.seek(0)
        file.truncate()
    pa.default_memory_pool().release_unused()


def map_values(path: Path) -> Any:
    """A ChunkedArray."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all().column(0)


def _write_as(kind: Any, source: TableSource, column: str, file: BinaryIO) -> Any:
    """Returns the type to try next, or None once it is done."""
    schema = pa.schema({"value": kind or pa.null()})
    with pa.ipc.new_file(file, schema) as writer:
        for name, array in _arrays(source, column, kind):
            try:
                if array.null_count == len(array):
                    array = pa.nulls(len(array), schema[0].type)
                elif (wider := _wider(kind, array.type, source.is_delimited)) != kind:
                    return wider
                writer.write_batch(pa.record_batch([array.cast(schema[0].type)], schema=schema))
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise ShardError(
                    f"column {column!r} holds {array.type} here, which does not go with {kind} "
                    f"elsewhere in the table; give it one type ({error})",
                    name,
                ) from error
    return None


def _wider(kind: Any, other: Any, is_delimited: bool) -> Any:
    if kind is None or kind == other:
        return other
    if {kind, other} == {pa.int64(), pa.uint64()}:  # Such as hashes.
        return pa.uint64()
    if is_delimited and {pa.large_string(), pa.bool_()} & {kind, other}:
        return pa.large_string()
    schemas = [pa.schema({"value": each}) for each in (kind, other)]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type


def _arrays(source: TableSource, column: str, kind: Any) -> Iterator[tuple[str, Any]]:
    has_warned = False
    for name, array in source.read(column):
        if not source.is_delimited or array.type != pa.large_string():
            yield name, array
        elif kind != pa.large_string():
            yield name, _typed(array)
        else:
            has_warned = has_warned or _warn_if_mostly_numbers(array, column, name)
            yield name, array


def _typed(cells: Any) -> Any:
    """Cells of text as numbers or truth values, if all are."""
    trimmed = pc.utf8_trim_whitespace(cells)
    trimmed = pc.if_else(pc.is_in(trimmed, pa.array(_NO_NUMBER, trimmed.type)), None, trimmed)
    if trimmed.null_count == len(cells):
        return trimmed
    is_whole = pc.all(pc.match_substring_regex(trimmed, _WHOLE_NUMBER)).as_py()
    for kind in (pa.int64(), pa.uint64()) if is_whole else (pa.float64(), pa.bool_()):
        try:
            return (pc.utf8_ltrim(trimmed, "+") if is_whole else trimmed).cast(kind)
        except pa.ArrowInvalid:
            continue
    return cells


def _warn_if_mostly_numbers(cells: Any, column: str, name: str) -> bool:
    cells = cells.drop_null()
    looks_like = pc.match_substring_regex(cells, _NUMBER_AS_TYPED)
    if 2 * (pc.sum(looks_like).as_py() or 0) <= len(cells):
        return False
    odd = cells.filter(pc.or_(pc.invert(looks_like), pc.match_substring(cells, ",")))
    if len(odd):
        warn(
            f"{name}: column {column!r} is read as text, because {odd[0].as_py()!r:.60} is no "
            "number. Numbers need a decimal point, and no other marks"
        )
    return len(odd) > 0

"""A table's column as one Arrow file in the cache, which processes map."""

import io
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyshard._base.errors import ShardError
from pyshard._storage.tables import cells
from pyshard._storage.tables.formats import Part
from pyshard._storage.tables.source import TableSource


class Mapped(NamedTuple):
    column: Any  # A ChunkedArray.
    doubt: str  # Why a column of text may have been meant as numbers, or empty.


def write_values(source: TableSource, column: str, file: BinaryIO) -> None:
    """It starts again whenever a later part of the column needs a wider type."""
    parts = source.read(column)
    first = list(itertools.islice(parts, 1))
    schema = pa.schema({"value": pa.null()})
    schema = _write_as(schema, first, column, io.BytesIO()) or schema
    rest: Iterable[Part] = itertools.chain(first, parts)
    while (schema := _write_as(schema, rest, column, file)) is not None:
        file.seek(0)
        file.truncate()
        rest = source.read(column)
    pa.default_memory_pool().release_unused()


def map_values(path: Path) -> Mapped:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    return Mapped(table.column(0), json.loads((table.schema.metadata or {}).get(b"doubt", b'""')))


def numbers_in(array: Any) -> NDArray[Any] | None:
    """Of an array of numbers or truth values. Nulls give any value.

    Arrow's own conversion would import pandas, which takes 30 MB and a third of a second.
    """
    if pa.types.is_boolean(array.type):
        return np.asarray(numbers_in(array.cast(pa.uint8())), np.bool_)
    kinds = {"i": pa.types.is_signed_integer, "u": pa.types.is_integer, "f": pa.types.is_floating}
    if (kind := next((kind for kind, test in kinds.items() if test(array.type)), None)) is None:
        return None
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    return np.frombuffer(
        array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize
    )


def _write_as(schema: Any, parts: Iterable[Part], column: str, file: BinaryIO) -> Any:
    """Returns the schema to try next, or None once it is done."""
    kind = schema[0].type
    with pa.ipc.new_file(file, schema) as writer:
        for name, array, delimiter in parts:
            if delimiter and kind != pa.large_string():
                array = cells.typed(array, delimiter)
            try:
                if array.null_count == len(array):
                    array = pa.nulls(len(array), kind)
                elif (wider := _wider(kind, array.type, bool(delimiter))) != kind:
                    odd = delimiter and array.type == pa.large_string() and cells.odd_one(array)
                    doubt = odd and (
                        f"{name}: column {column!r} looks like numbers, but {odd!r:.60} is not one"
                    )
                    return pa.schema({"value": wider}, {"doubt": json.dumps(doubt or "")})
                writer.write_batch(pa.record_batch([array.cast(kind)], schema=schema))
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise ShardError(
                    f"column {column!r} holds {array.type} here, which does not go with {kind} "
                    f"elsewhere in the table; give it one type ({error})",
                    name,
                ) from error
    return None


def _wider(kind: Any, other: Any, is_delimited: bool) -> Any:
    if kind in (pa.null(), other):
        return other
    if (
        pa.uint64() in (kind, other) and pa.types.is_integer(kind) and pa.types.is_integer(other)
    ):  # Such as hashes.
        return pa.uint64()
    if is_delimited and {pa.large_string(), pa.bool_()} & {kind, other}:
        return pa.large_string()
    schemas = [pa.schema({"value": each}) for each in (kind, other)]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type

"""Reads tables from JSON Lines, and from JSON documents in their usual layouts."""

import contextlib
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from pyshard._base.errors import ShardError
from pyshard._tabular import files
from pyshard._tabular.arrow_types import normalize
from pyshard._tabular.files import ColumnName, Lookup, TableFile, find_column, pa, pa_json, pc

_JSON_BLOCK_BYTES = 16 << 20
_JSON_SAMPLE_ROWS = 1000  # The number of rows from which a column's type is inferred.
_MAX_LINE_BYTES = 256 << 20
_MAX_DOCUMENT_BYTES = 2 << 30

_Row = dict[Any, Any]


def read_column(file: TableFile, column: ColumnName, lookup: Lookup) -> Iterator[Any]:
    """Yield one column of `lookup` as Arrow arrays. A .json file may also hold JSON Lines."""
    if file.format == "jsonl" or _has_lines(file):
        return _read_lines(file, column)
    if file.size > _MAX_DOCUMENT_BYTES or file.check_text(None) > _MAX_DOCUMENT_BYTES:
        raise ShardError(
            f"a JSON document is parsed whole, and this one is over the limit of "
            f"{_MAX_DOCUMENT_BYTES >> 30} GiB; store the table as JSON Lines or Parquet",
            file.name,
        )
    with file.open_text() as text:
        document = json.loads(text.read().strip() or "[]", object_pairs_hook=_keep_repeats)
    rows = _rows_of(document, lookup, file.name)
    return _convert(rows, rows[:_JSON_SAMPLE_ROWS], column, file.name)


def read_rows(file: TableFile) -> Generator[_Row, None, None]:
    """Yield the rows of a JSON Lines file. The cells of a row that is an array are numbered."""
    file.check_text(_MAX_LINE_BYTES)
    with file.open_text() as lines:
        for number, line in enumerate(lines, 1):
            try:
                row, detail = json.loads(line), ""
            except json.JSONDecodeError as error:
                row, detail = None, f" ({error.msg}: character {error.pos + 1})"
            if isinstance(row, dict):
                yield row
            elif isinstance(row, list) and row and not isinstance(row[0], (dict, list)):
                yield dict(enumerate(row))
            elif line.strip():
                raise ShardError(
                    f"line {number} is not a JSON object{detail}; write one object on each line. "
                    "If the whole file is one JSON document, end its name in .json",
                    file.name,
                )


def _has_lines(file: TableFile) -> bool:
    """Return True if a file's first line is a whole JSON value, and another line follows."""
    with file.open_text() as text:
        first = text.readline(_JSON_BLOCK_BYTES)
        first = first if first.strip() else text.readline(_JSON_BLOCK_BYTES)
        if text.read(_JSON_BLOCK_BYTES).strip():
            with contextlib.suppress(json.JSONDecodeError):
                json.loads(first)
                return True
    return False


class _ObjectWithRepeats(dict[str, Any]):
    """A JSON object in which a name occurs twice. As a table, it has a row for each occurrence."""

    pairs: list[tuple[str, Any]]


def _keep_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        members = _ObjectWithRepeats(members)
        members.pairs = pairs
    return members


def _rows_of(document: Any, lookup: Lookup, name: str) -> list[_Row]:
    """Find the rows in a JSON document, by the names of the two columns that are needed."""
    key, value = lookup
    if isinstance(document, list):
        if all(isinstance(row, (dict, list)) for row in document):
            return [row if isinstance(row, dict) else dict(enumerate(row)) for row in document]
        raise ShardError("the JSON array must hold an object or an array for each row", name)
    if not isinstance(document, dict):
        raise ShardError("a JSON table must be an array or an object", name)

    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))  # The "split" layout of pandas.
        cells = _rows_of(document["data"], lookup, name)
        rows = [dict(zip(names, row.values(), strict=True)) for row in cells]
        if "index" not in document:
            return rows
        return _with_keys(list(zip(document["index"], rows, strict=True)), names, key, name)
    if key in document or value in document:
        return _rows_of_columns(document, lookup, name)
    lists = {n: rows for n, rows in document.items() if _is_list_of_objects(rows)}
    matching = [n for n, rows in lists.items() if key in rows[0] and value in rows[0]]
    if len(matching) == 1:  # As in COCO, where the rows are under "annotations".
        return _rows_of(lists[matching[0]], lookup, name)
    may_be_by_key = len(document) > 1 and all(isinstance(v, list | None) for v in document.values())
    if matching or (lists and not may_be_by_key):
        found = {n: list(rows[0]) for n, rows in lists.items()}
        raise ShardError(
            f"{len(matching) or 'none'} of the lists in the JSON object have the columns {key!r} "
            f"and {value!r}. The lists and their columns are {found!s:.500}. Give Column two "
            "columns that only one list has, or load the rows yourself and pass a DataFrame",
            name,
        )
    # Each name is a key. If its value is not an object, that is the only column, under any name.
    pairs = getattr(document, "pairs", document.items())
    if isinstance(value, str) and any(isinstance(row, dict) for row in document.values()):
        named = [(n, row if isinstance(row, dict) else {value: row}) for n, row in pairs]
        columns = list(next(row for row in document.values() if isinstance(row, dict)))
        if not any(value in row for n, row in named if document[n] is not None) and value != key:
            advice = (
                ". If the JSON object has a member for each column instead of each row, as "
                f"DataFrame.to_json() writes it, choose among {list(document)[:20]!s:.500}"
            )
            find_column(value, [*columns, "key"], name, advice)
        return _with_keys(named, columns, key, name)
    return [{value: cell, key: row_name} for row_name, cell in pairs]


def _rows_of_columns(document: dict[str, Any], lookup: Lookup, name: str) -> list[_Row]:
    """Convert a JSON object whose names are columns. Each holds a list, an object or one cell."""
    columns = {column: document[column] for column in document if column in lookup}
    if all(isinstance(cells, dict) for cells in columns.values()):
        find_column(lookup.value, list(document), name)
        if lookup.key not in (*document, "key", "index"):
            find_column(lookup.key, list(document), name)
        labels = dict.fromkeys(itertools.chain(*columns.values()))
        rows = [(n, {column: cells.get(n) for column, cells in columns.items()}) for n in labels]
        return _with_keys(rows, list(document), lookup.key, name)
    for column in lookup:
        find_column(column, list(document), name)
    if not all(isinstance(cells, list) for cells in columns.values()):
        return [document]
    if len(set(map(len, columns.values()))) > 1:
        cause = f"the lists {list(columns)} differ in length; give each one cell for each row"
        raise ShardError(cause, name)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _with_keys(
    named_rows: list[tuple[Any, _Row]], columns: list[Any], key: ColumnName, name: str
) -> list[_Row]:
    """Let the rows' own names be the column "key" or "index", if the rows lack that column."""
    if key not in ("key", "index") or any(key in row for _, row in named_rows):
        return [row for _, row in named_rows]
    are_positions = all(str(row_name) == str(n) for n, (row_name, _) in enumerate(named_rows))
    if key == "key" and are_positions and len(columns) > 1:  # As a DataFrame's default index is.
        advice = '. If the rows\' numbers are the keys, pass key="index"'
        find_column(key, columns, name, advice)
    return [{**row, key: row_name} for row_name, row in named_rows]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _read_lines(file: TableFile, column: ColumnName) -> Iterator[Any]:
    """Yield one column of a JSONL file as Arrow arrays.

    pyarrow is given the type of the first rows, so that it skips other columns and does not infer
    dates. The json module takes over if pyarrow then refuses a NaN or a value of a wider type.
    """
    done = 0
    with contextlib.closing(read_rows(file)) as rows:
        first = list(itertools.islice(rows, _JSON_SAMPLE_ROWS))
        kind = _to_arrow([row.get(column) for row in first]).type
        is_simple = not re.search("null|json", str(kind))
        if len(first) == _JSON_SAMPLE_ROWS and is_simple and isinstance(column, str):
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
        yield from _convert(rest, first, column, file.name)


def _convert(
    rows: Iterable[_Row], first: list[_Row], column: ColumnName, name: str
) -> Iterator[Any]:
    """Yield a column of `rows` as Arrow arrays. `first` holds the first rows of the table."""
    values = (row.get(column, ...) for row in rows)
    has_column = not first or any(column in row for row in first)
    while chunk := list(itertools.islice(values, files.CHUNK_ROWS)):
        has_column = has_column or any(value is not ... for value in chunk)
        yield _to_arrow([None if value is ... else value for value in chunk])
    if not has_column:
        advice = ". The cells of arrays are numbered from 0" if 0 in first[0] else ""
        find_column(column, list(first[0]), name, advice)
        raise ShardError(f"the rows are JSON objects, so name one of {list(first[0])!s:.500}", name)


def _to_arrow(values: list[Any]) -> Any:
    """Convert JSON values to an Arrow array of their type, or else keep each as JSON text.

    Objects are always kept as text, because an Arrow struct would give each the members of all.
    """
    values = [_valid_unicode(v) if type(v) is str and not v.isascii() else v for v in values]
    kinds = set(map(type, values)) - {type(None)}
    if (len(kinds) <= 1 or kinds == {int, float}) and not _has_objects(values):
        is_uint64 = kinds == {int} and any(value and value >= 2**63 for value in values)
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return normalize(pa.array(values, pa.uint64() if is_uint64 else None))
    return as_json(values)


def as_json(values: list[Any]) -> Any:
    """Return an Arrow array that holds each value as JSON text."""
    texts = [None if value is None else json.dumps(value, default=str) for value in values]
    return json_type().wrap_array(pa.array(texts, pa.large_string()))


def json_type() -> Any:
    return pa.json_(pa.large_string())


def _has_objects(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    if list in kinds and any(_has_objects(value) for value in values if type(value) is list):
        return True
    return any(issubclass(kind, dict) for kind in kinds)


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, as in a truncated emoji, with U+FFFD. Arrow cannot store them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

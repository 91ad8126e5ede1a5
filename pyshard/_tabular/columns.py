"""Reads one column of a table, and stores it as an Arrow file that workers can memory-map."""

import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.context import get_spawning_popen
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._index.keys import index_chunks
from pyshard._storage import urls
from pyshard._storage.cache import digest
from pyshard._storage.file_types import read_head
from pyshard._storage.naming.patterns import Shards
from pyshard._storage.naming.resolver import resolve_files
from pyshard._storage.storage import RemoteFile, Storage, remote_version
from pyshard._storage.stores.local import map_paths, version_of
from pyshard._tabular import files, formats
from pyshard._tabular.arrow_types import normalize
from pyshard._tabular.cells import Doubt, convert_cells, infer_type
from pyshard._tabular.files import Chunk, ColumnName, Lookup, TableFile, find_column, pa, pc
from pyshard._tabular.json_tables import as_json, json_type

# A folder of shards also holds .json and .txt files that are not tables, so a folder gives neither.
_NAME_PATTERN = r"\.(parquet|pq|arrow|feather|ipc|(jsonl|ndjson|csv|tsv{})(\.(gz|bz2|zst))?)$"
# Hugging Face leaves the results of map() and shuffle() beside a dataset, as cache-HASH.arrow.
_NAME_IN_FOLDER = re.compile(r"(?<!cache-[0-9a-f]{16})" + _NAME_PATTERN.format(""), re.I)
_TABLE_NAME = re.compile(_NAME_PATTERN.format("|json|txt"))
_ALIASES = {"pq": "parquet", "feather": "arrow", "ipc": "arrow", "ndjson": "jsonl", "tsv": "csv"}
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_REMOTE_FILES_AT_ONCE = 8
_DOWNLOAD_BYTES = 16 << 20


class InMemory:
    """Holds columns of a pyarrow Table or a DataFrame that the user passed to `Column`.

    Stored pickles of `Column` name this class and its attributes, so do not rename them.
    """

    files: Sequence[str] = ()
    has_csv = False
    # The paths at which datasets try to cache the values, each with the name of its column.
    cache_files: Mapping[str, ColumnName] = {}

    def __init__(self, table: Any, columns: list[ColumnName]) -> None:
        self.name = f"the {type(table).__name__}"
        self._digests: dict[ColumnName, str] = {}
        self._columns: dict[ColumnName, Any] = {}
        is_pandas = hasattr(table, "iloc")
        if hasattr(table, "get_column") and set(columns) <= set(table.columns):
            table = table[list(dict.fromkeys(columns))]  # Arrow lacks some of the types of polars.
        table = table if is_pandas else pa.table(table)
        names = list(table.columns) if is_pandas else table.column_names
        levels = [name for name in table.index.names if name is not None] if is_pandas else []
        names += [name for name in levels if name not in names]
        for column in columns:
            position = find_column(column, names, self.name)
            try:
                if not is_pandas:
                    cells = table.column(position)
                elif position < len(table.columns):
                    cells = _from_pandas(table.iloc[:, position])
                else:
                    cells = _from_pandas(table.index.get_level_values(names[position]))
                self._columns[column] = pa.table({"value": cells})[0]
            except (pa.ArrowException, OverflowError) as error:
                cause = f"the values of column {column!r} must be of one type ({error})"
                raise ShardError(cause, self.name) from error

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. For a spawned worker, omit columns that are cached."""
        files = self.cache_files if get_spawning_popen() else {}
        uncached = {column for path, column in files.items() if not os.path.exists(path)}
        left_out = set(files.values()) - uncached
        columns = {name: cells for name, cells in self._columns.items() if name not in left_out}
        return {**vars(self), "_columns": columns, "cache_files": {}}

    def identity(self, column: ColumnName, lookup: Lookup) -> str:
        """Hash a table column's values. The hash is recomputed, since they can change in place."""
        if column in self._columns:
            content = hashlib.sha256()
            for _, array, *_ in self.read(column, lookup):
                batch = pa.record_batch([array], [str(column)])
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch)
                content.update(sink.getvalue())
            self._digests[column] = content.hexdigest()
        return self._digests[column]

    def read(self, column: ColumnName, lookup: Lookup) -> Iterator[Chunk]:
        if column not in self._columns:
            raise ShardError(
                f"column {column!r} was deleted from pyshard's cache folder, and spawned workers "
                "have no other copy of it; keep that folder while loading, or give Column a file",
                self.name,
            )
        for chunk in self._columns[column].chunks:
            for first in range(0, len(chunk), files.CHUNK_ROWS):
                yield Chunk(self.name, normalize(chunk.slice(first, files.CHUNK_ROWS)))


def _from_pandas(cells: Any) -> Any:
    """Convert a Series or an Index to Arrow, which takes no cell with several dimensions itself."""
    if cells.dtype == object and any(getattr(cell, "ndim", 0) > 1 for cell in cells):
        cells = cells.map(lambda cell: cell.tolist() if hasattr(cell, "ndim") else cell)
    return pa.array(cells.copy())


class InFiles:
    """Reads the columns of a table whose rows are stored in one or more local or remote files."""

    def __init__(self, names: Shards, storage: Storage) -> None:
        self._storage = storage
        self.files = resolve_files(names, storage, _NAME_IN_FOLDER, "table")
        self.name = self.files[0] + (f" and {len(self.files) - 1:,} more" if self.files[1:] else "")
        self._formats = {name: self._format_of(name) for name in self.files}
        # The value of a Parquet partition, which is in a folder's name, is parsed as a CSV's cell.
        self.has_csv = any(f in ("csv", "txt") or "=" in n for n, (f, _) in self._formats.items())
        remote = list(filter(urls.is_url, self.files))
        self._remote = {
            name: RemoteFile(name, info.size, remote_version(info))
            for name, info in zip(remote, storage.info(remote) if remote else (), strict=True)
        }
        if unsized := [name for name, file in self._remote.items() if file.size < 0]:
            cause = "the server does not report the table's size; download the table first"
            raise ShardError(cause, unsized[0])
        local = [name for name in self.files if name not in self._remote]
        self._local = dict(zip(local, map_paths(version_of, local), strict=True))
        self._identity = digest(self._local.get(n) or self._remote[n] for n in self.files)

    def identity(self, column: ColumnName, lookup: Lookup) -> str:
        # A JSON document may hold several lists of rows, and both columns decide which is read.
        has_json = any(format == "json" for format, _ in self._formats.values())
        return digest([self._identity, repr(column), repr(lookup) if has_json else ""])

    def read(self, column: ColumnName, lookup: Lookup) -> Iterator[Chunk]:
        """Yield a table's `column` in chunks, file by file, while later remote files download."""
        ahead: deque[Future[Iterator[Chunk]]] = deque()
        remote = iter([name for name in self.files if name in self._remote])
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(_REMOTE_FILES_AT_ONCE)
            stack.callback(pool.shutdown, cancel_futures=True)
            stop = stack.enter_context(self._storage.interruptible())
            for name in self.files:
                while len(ahead) < _REMOTE_FILES_AT_ONCE and (url := next(remote, None)):
                    ahead.append(pool.submit(_prefetch, self._read_file(url, column, lookup, stop)))
                if name in self._remote:
                    yield from ahead.popleft().result()
                    continue
                yield from self._read_file(name, column, lookup, stop)
                if version_of(name) != self._local[name]:
                    raise ShardError("the table changed while in use; open the dataset again", name)

    def _format_of(self, name: str) -> tuple[str, str | None]:
        """Return a table file's format and compression, according to its extension."""
        path = urls.path_of(self._storage.url_of(name)) if urls.is_url(name) else name
        if name.startswith(urls.PIPE):
            raise ShardError("a table cannot be read from a pipe: command; save it to a file", name)
        if not (found := _TABLE_NAME.search(path.lower())):
            raise ShardError(
                "a table's name must end in .parquet, .arrow, .jsonl, .json, .csv, .tsv or .txt, "
                "which .gz, .bz2 or .zst may follow for text. Unpack another kind of archive, "
                "or read the file yourself and pass the pyarrow Table or the DataFrame",
                name,
            )
        extension = found[2] or found[1]
        return _ALIASES.get(extension, extension), _CODECS.get(found[4])

    def _read_file(
        self, name: str, column: ColumnName, lookup: Lookup, stop: Any
    ) -> Iterator[Chunk]:
        size = os.path.getsize(name) if name in self._local else self._remote[name].size
        file = TableFile(name, name, size, *self._formats[name])
        if name in self._local:
            if read_head(name).startswith(b"version https://git-lfs"):
                raise ShardError(
                    "this is a Git LFS pointer; run `git lfs pull` to get the table", name
                )
            yield from formats.read_column(file, column, lookup)
            return
        remote = _open_remote(self._storage, self._remote[name], stop)
        if file.format == "parquet":  # Only the requested column is downloaded.
            yield from formats.read_column(file._replace(data=remote), column, lookup)
            return
        with tempfile.NamedTemporaryFile() as copy:  # pyarrow reads these on its own threads.
            if file.compression:
                copy.write(self._storage.download(name, stop))
            else:
                shutil.copyfileobj(remote, copy, _DOWNLOAD_BYTES)
            copy.flush()
            yield from formats.read_column(file._replace(data=copy.name), column, lookup)


def _prefetch(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read a table file's first chunk now, to start its download, and return all its chunks."""
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def _open_remote(storage: Storage, file: RemoteFile, stop: Any) -> Any:
    """Return a seekable file object that downloads only the byte ranges that are read."""
    from fsspec.spec import AbstractBufferedFile  # Importing fsspec is slow.

    class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
        def _fetch_range(self, start: int, end: int) -> bytes:
            return bytes(storage.read(file, start, min(end, file.size), stop))

    return RangeReader(None, "", cache_type="none", size=file.size)


class MappedColumn(NamedTuple):
    column: Any  # A ChunkedArray.
    doubt: Doubt | None  # Set if CSV cells were left as text although they look like numbers.


def write_values(
    read: Callable[[], Iterator[Chunk]], column: ColumnName, file: BinaryIO, *, parse_csv: bool
) -> None:
    """Write the chunks of a table column to an Arrow file, converted to one common type.

    If a later chunk needs a wider type, such as a float after integers, `read` is called again and
    `file` is rewritten. If `parse_csv` is true, the column is first read once more, to find out
    whether its CSV cells are numbers or booleans.
    """
    csv_type, doubt = pa.large_string(), None
    if parse_csv:
        csv_type, doubt = infer_type(chunk for chunk in read() if chunk.delimiter)

    def read_converted() -> Iterator[Chunk]:
        for chunk in read():
            array = convert_cells(chunk.array, csv_type) if chunk.delimiter else chunk.array
            yield chunk._replace(array=array)

    chunks = read_converted()
    first = list(itertools.islice(chunks, 1))
    schema = pa.schema({"value": pa.null()}, {"doubt": json.dumps(doubt)})
    schema = _write_as(schema, first, column, io.BytesIO()) or schema
    rest: Iterable[Chunk] = itertools.chain(first, chunks)
    while (schema := _write_as(schema, rest, column, file)) is not None:
        file.seek(0)
        file.truncate()
        rest = read_converted()
    pa.default_memory_pool().release_unused()


def load_values(content: memoryview) -> MappedColumn:
    """Return the column in an Arrow file that `write_values` wrote, without copying the bytes."""
    table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
    doubt = json.loads(table.schema.metadata[b"doubt"])
    return MappedColumn(table[0], doubt and Doubt(*doubt))


def _to_numpy(array: Any) -> Any:
    """Convert an Arrow array of numbers or booleans to numpy. Returns None for any other type.

    Nulls get arbitrary values. Arrow's own conversion would import pandas, which takes 30 MB and a
    third of a second.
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
    """Return a column of numbers or booleans as one numpy array, or None for any other column."""
    parts = [_to_numpy(chunk) for chunk in column.chunks]
    return np.concatenate(parts) if parts and parts[0] is not None else None


def cell_values(column: Any, rows: list[int], *, as_arrays: bool) -> list[Any]:
    """Return a column's values in the given rows, with None for a negative row number.

    If `as_arrays` is true, lists of floats, such as embeddings, become numpy arrays, and decimals
    become floats.
    """
    is_json = column.type == json_type()
    is_decimal = as_arrays and pa.types.is_decimal(column.type)
    as_arrays = as_arrays and pa.types.is_floating(getattr(column.type, "value_type", pa.null()))

    def convert(cell: Any) -> Any:
        if is_json and cell.is_valid:
            return json.loads(cell.as_py())
        if is_decimal and cell.is_valid:
            return float(cell.as_py())
        is_array = as_arrays and cell.is_valid and not cell.values.null_count
        return np.array(_to_numpy(cell.values)) if is_array else cell.as_py()

    return [None if row < 0 else convert(column[row]) for row in rows]


def cells_differ(column: Any, rows: Ints, others: Ints) -> NDArray[np.bool_]:
    """Compare a column's values in pairs of rows. Two nulls are equal, and so are two NaNs."""
    starts = np.cumsum([0, *map(len, column.chunks)])

    def take(wanted: Ints) -> Any:  # `column.take` would first copy the whole column.
        order = np.argsort(wanted)
        groups = np.split(wanted[order], np.searchsorted(wanted[order], starts[1:-1]))
        parts = zip(column.chunks, groups, starts, strict=False)
        taken = pa.concat_arrays([chunk.take(at - start) for chunk, at, start in parts if len(at)])
        return taken.take(np.argsort(order))

    def text_of(cell: Any) -> str:
        if cell.is_valid and cell.type == json_type():
            return json.dumps(json.loads(cell.as_py()), sort_keys=True)
        return repr(cell.as_py())

    differs = np.ones(len(rows), np.bool_)
    for chunk in index_chunks(len(rows)):
        first, second = take(rows[chunk]), take(others[chunk])
        # Arrow cannot compare nested values, so the loop below compares all of those.
        with contextlib.suppress(pa.ArrowNotImplementedError):
            differs[chunk] = _to_numpy(pc.not_equal(first, second).fill_null(True))
        for n in np.flatnonzero(differs[chunk]).tolist():
            differs[chunk[n]] = text_of(first[n]) != text_of(second[n])
    return differs


def _write_as(schema: Any, chunks: Iterable[Chunk], column: ColumnName, file: BinaryIO) -> Any:
    """Write the chunks of a table column to an Arrow file with `schema`, and return None.

    If a chunk needs a wider type, this stops and returns the schema to try next.
    """
    kind = schema[0].type
    with pa.ipc.new_file(file, schema) as writer:
        for name, array, _, format in chunks:
            try:
                if array.null_count == len(array):
                    array = pa.nulls(len(array), kind)
                elif kind == json_type() != array.type:
                    array = as_json(array.to_pylist())
                elif (wider := _common_type(kind, array.type)) != kind:
                    return pa.schema({"value": wider}, schema.metadata)
                writer.write_batch(pa.record_batch([array.cast(kind)], schema=schema))
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                if format.startswith("json") and kind != json_type():
                    return pa.schema({"value": json_type()}, schema.metadata)
                raise ShardError(
                    f"column {column!r} has the type {array.type} here, but {kind} elsewhere in "
                    f"the table ({error}); convert the column to one type",
                    name,
                ) from error
    return None


def _common_type(kind: Any, other: Any) -> Any:
    if kind in (pa.null(), other) or other == json_type():
        return other
    if pa.uint64() in (kind, other) and all(map(pa.types.is_integer, (kind, other))):
        return pa.uint64()  # Hashes need all 64 bits.
    schemas = [pa.schema({"value": each}) for each in (kind, other)]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type

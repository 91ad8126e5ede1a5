"""The two sources of a table's columns: an object in memory, and local or remote files."""

import contextlib
import hashlib
import io
import itertools
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.context import get_spawning_popen
from typing import Any

import pyarrow as pa

from pyshard._base.errors import ShardError
from pyshard._storage.cache import digest
from pyshard._storage.files import for_each, version_of
from pyshard._storage.patterns import Shards, files_named
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import RemoteShard, Storage, remote_version
from pyshard._storage.tables import formats
from pyshard._storage.tables.formats import Chunk

_NAME = re.compile(
    r"\.(parquet|pq|arrow|feather|ipc|(jsonl|ndjson|csv|tsv)(\.(gz|bz2|zst))?)$", re.I
)
_ALIASES = {"pq": "parquet", "feather": "arrow", "ipc": "arrow", "ndjson": "jsonl", "tsv": "csv"}
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_REMOTE_FILES_AT_ONCE = 8
_DOWNLOAD_BYTES = 16 << 20


class InMemory:
    """Columns of a pyarrow Table or a DataFrame. Stored pickles of `Column` name this class."""

    files: Sequence[str] = ()

    def __init__(self, table: Any, columns: list[str]) -> None:
        self.name = f"the {type(table).__name__}"
        self._digests: dict[str, str] = {}
        self._columns: dict[str, Any] = {}
        self.is_cached: set[str] = set()  # Columns that workers can map from the cache.
        is_pandas = hasattr(table, "iloc")
        table = table if is_pandas else pa.table(table)
        names = [*table.columns, *table.index.names] if is_pandas else table.column_names
        for column in columns:
            formats.require_column(column, [name for name in names if name is not None], self.name)
            is_index = is_pandas and column not in table.columns
            cells = table.index.get_level_values(column) if is_index else table[column]
            try:
                array = pa.array(cells.copy()) if is_pandas else cells
                self._columns[column] = pa.table({column: array})[0]
            except (pa.ArrowException, OverflowError) as error:
                cause = f"the values of column {column!r} must be of one type ({error})"
                raise ShardError(cause, self.name) from error

    def __getstate__(self) -> dict[str, Any]:
        left_out = self.is_cached if get_spawning_popen() else ()
        columns = {name: cells for name, cells in self._columns.items() if name not in left_out}
        return {**vars(self), "_columns": columns}

    def identity(self, column: str) -> str:
        """Hash the column on every call, because it may share memory with a numpy array."""
        if column in self._columns:
            content = hashlib.sha256()
            for _, array, _ in self.read(column, column):
                batch = pa.record_batch([array], [column])
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch)
                content.update(sink.getvalue())
            self._digests[column] = content.hexdigest()
        return self._digests[column]

    def read(self, column: str, other: str) -> Iterator[Chunk]:
        if column not in self._columns:
            raise ShardError(
                "its values are no longer in the cache, and spawned workers get no other copy; "
                "keep the cache, or give the table as a file",
                self.name,
            )
        for chunk in self._columns[column].chunks:
            for first in range(0, len(chunk), formats.ROWS):
                yield Chunk(self.name, formats.normalize(chunk.slice(first, formats.ROWS)))


class InFiles:
    """One table that is stored in one or more files."""

    def __init__(self, names: Shards, storage: Storage) -> None:
        self._storage = storage
        self.files = files_named(names, storage, _NAME, "table")
        self.name = self.files[0] + (f" and {len(self.files) - 1:,} more" if self.files[1:] else "")
        self._formats = {name: self._format_of(name) for name in self.files}
        remote = list(filter(urls.is_url, self.files))
        self._remote = {
            name: RemoteShard(name, info.size, remote_version(info))
            for name, info in zip(remote, storage.info(remote) if remote else (), strict=True)
        }
        if unsized := [name for name, file in self._remote.items() if file.size < 0]:
            raise ShardError("its server does not report the table's size; download it", unsized[0])
        local = [name for name in self.files if name not in self._remote]
        self._local = dict(zip(local, for_each(version_of, local), strict=True))
        self._identity = digest(self._local.get(n) or self._remote[n] for n in self.files)

    def identity(self, column: str) -> str:
        return digest([self._identity, repr(column)])

    def read(self, column: str, other: str) -> Iterator[Chunk]:
        """Yield the column in order, prefetching remote files. `other` helps to find a header."""
        ahead: deque[Future[Iterator[Chunk]]] = deque()
        remote = iter([name for name in self.files if name in self._remote])
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(_REMOTE_FILES_AT_ONCE)
            stack.callback(pool.shutdown, cancel_futures=True)
            stop = stack.enter_context(self._storage.interruptible())
            for name in self.files:
                while len(ahead) < _REMOTE_FILES_AT_ONCE and (url := next(remote, None)):
                    ahead.append(pool.submit(_prefetch, self._read_file(url, column, other, stop)))
                if name in self._remote:
                    yield from ahead.popleft().result()
                    continue
                yield from self._read_file(name, column, other, stop)
                if version_of(name) != self._local[name]:
                    raise ShardError("the table changed while in use; open the dataset again", name)

    def _format_of(self, name: str) -> tuple[str, str | None]:
        """The file's format and compression, according to its extension."""
        path = urls.path_of(self._storage.url_of(name)) if urls.is_url(name) else name
        if name.startswith(urls.PIPE):
            raise ShardError("a table cannot come from a command; save it to a file", name)
        if not (found := _NAME.search(re.sub(r"\.json(?=(\.\w+)?$)", ".jsonl", path).lower())):
            raise ShardError(
                "a table's name must end in .parquet, .arrow, .jsonl, .csv or .tsv; rename it, or "
                "read it yourself and pass the pyarrow Table or the DataFrame",
                name,
            )
        extension = found[2] or found[1]
        return _ALIASES.get(extension, extension), _CODECS.get(found[4])

    def _read_file(self, name: str, column: str, other: str, stop: Any) -> Iterator[Chunk]:
        file = formats.TableFile(name, name, *self._formats[name])
        if name in self._local:
            yield from formats.read_column(file, column, other)
            return
        remote = _RemoteFile(self._storage, self._remote[name], stop)
        if file.format == "parquet":  # Only the requested column is downloaded.
            yield from formats.read_column(file._replace(data=remote), column, other)
            return
        with tempfile.NamedTemporaryFile() as copy:  # pyarrow reads these on its own threads.
            if file.compression:
                copy.write(self._storage.download(name, stop))
            else:
                shutil.copyfileobj(remote, copy, _DOWNLOAD_BYTES)
            copy.flush()
            yield from formats.read_column(file._replace(data=copy.name), column, other)


def _prefetch(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read the first chunk now. For a small file, that is the whole column."""
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage, shard: RemoteShard, stop: Any) -> None:
        self._storage, self._shard, self._stop = storage, shard, stop
        self._position = 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._shard.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        begin = self._position
        self._position = self._shard.size if size < 0 else min(begin + size, self._shard.size)
        if begin >= self._position:
            return b""
        return bytes(self._storage.read(self._shard, begin, self._position, self._stop))

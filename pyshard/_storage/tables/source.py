"""Where a table is: in files, on a disk or a server, or in memory."""

import contextlib
import hashlib
import importlib.util
import io
import itertools
import re
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from pyshard._base.errors import ShardError
from pyshard._storage.cache import digest
from pyshard._storage.files import for_each, version_of
from pyshard._storage.patterns import Shards, files_named
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import RemoteShard, Storage, remote_version

if TYPE_CHECKING:
    from pyshard._storage.tables.formats import Part

_NAME = re.compile(
    r"\.(parquet|pq|arrow|feather|ipc|(jsonl|ndjson|csv|tsv)(\.(gz|bz2|zst))?)$", re.I
)
_REMOTE_FILES_AT_ONCE = 8
_DOWNLOAD_BYTES = 16 << 20


def require_pyarrow() -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise ImportError(
            "tables are read by pyarrow, which is pyshard's `tables` extra: pip install pyarrow"
        )


class TableSource(ABC):
    name: str  # For messages.
    files: Sequence[str] = ()

    @abstractmethod
    def identity(self, column: str) -> str:
        """It changes whenever that column may have."""

    @abstractmethod
    def read(self, column: str) -> Iterator["Part"]:
        """In order."""


class InMemory(TableSource):
    def __init__(self, table: Any, columns: list[str]) -> None:
        """It keeps only those columns of a pyarrow Table, a DataFrame or the like."""
        import pyarrow as pa

        from pyshard._storage.tables.formats import require_column

        self.name = f"the {type(table).__name__}"
        self._digests: dict[str, str] = {}
        self._columns: dict[str, Any] = {}
        self.is_cached: set[str] = set()  # The columns that a worker need not be sent.
        is_pandas = hasattr(table, "iloc")
        table = table if is_pandas else pa.table(table)
        names = [*table.columns, *table.index.names] if is_pandas else table.column_names
        for column in columns:
            require_column(column, [name for name in names if name is not None], self.name)
            if is_pandas:
                has_it = column in table.columns
                cells = (table[column] if has_it else table.index.get_level_values(column)).copy()
                try:
                    self._columns[column] = pa.table({column: pa.array(cells)})[column]
                except (pa.ArrowException, OverflowError) as error:
                    cause = f"the values of column {column!r} must be of one type ({error})"
                    raise ShardError(cause, self.name) from error
            else:
                self._columns[column] = table[column]

    def __getstate__(self) -> dict[str, Any]:
        left_out = self.is_cached if get_spawning_popen() else ()
        columns = {name: cells for name, cells in self._columns.items() if name not in left_out}
        return {**vars(self), "_columns": columns}

    def identity(self, column: str) -> str:
        """It is worked out anew, since Arrow may share its memory with a numpy array."""
        import pyarrow as pa

        if column in self._columns:
            content = hashlib.sha256()
            for _, array, _ in self.read(column):
                batch = pa.record_batch([array], [column])
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch)
                content.update(sink.getvalue())
            self._digests[column] = content.hexdigest()
        return self._digests[column]

    def read(self, column: str) -> Iterator["Part"]:
        from pyshard._storage.tables import formats

        if column not in self._columns:
            raise ShardError(
                "its values are no longer in the cache, and a spawned process is not sent them; "
                "keep the cache, or give the table as a file",
                self.name,
            )
        for chunk in self._columns[column].chunks:
            for first in range(0, len(chunk), formats.ROWS):
                yield formats.Part(self.name, formats.plain(chunk.slice(first, formats.ROWS)))


class InFiles(TableSource):
    def __init__(self, names: Shards, storage: Storage) -> None:
        self._storage = storage
        self.files = files_named(names, storage, _NAME, "table")
        self.name = self.files[0] + (f" and {len(self.files) - 1:,} more" if self.files[1:] else "")
        self._kinds = {name: self._kind_of(name) for name in self.files}
        far = list(filter(urls.is_url, self.files))
        self._remote = {
            name: RemoteShard(name, info.size, remote_version(info))
            for name, info in zip(far, storage.info(far) if far else (), strict=True)
        }
        if unsized := [name for name, file in self._remote.items() if file.size < 0]:
            raise ShardError("its server does not tell the table's size; download it", unsized[0])
        near = [name for name in self.files if name not in self._remote]
        self._local = dict(zip(near, for_each(version_of, near), strict=True))
        self._identity = digest(self._local.get(n) or self._remote[n] for n in self.files)

    def identity(self, column: str) -> str:
        return digest([self._identity, repr(column)])

    def read(self, column: str) -> Iterator["Part"]:
        ahead: deque[Future[Iterator[Any]]] = deque()
        far = iter([name for name in self.files if name in self._remote])
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(_REMOTE_FILES_AT_ONCE)
            stack.callback(pool.shutdown, cancel_futures=True)
            stop = stack.enter_context(self._storage.interruptible())
            for name in self.files:
                while len(ahead) < _REMOTE_FILES_AT_ONCE and (following := next(far, None)):
                    remote = _RemoteFile(self._storage, self._remote[following], stop)
                    ahead.append(pool.submit(_begun, self._read_remote(following, remote, column)))
                is_local = name in self._local
                yield from self._read_local(name, column) if is_local else ahead.popleft().result()

    def _kind_of(self, name: str) -> tuple[str, str | None]:
        """Its format, and its compression."""
        path = urls.path_of(self._storage.url_of(name)) if urls.is_url(name) else name
        if name.startswith(urls.PIPE):
            raise ShardError("a table cannot come from a command; save it to a file", name)
        if not (found := _NAME.search(re.sub(r"\.json(?=(\.\w+)?$)", ".jsonl", path))):
            raise ShardError(
                "a table's name must end in .parquet, .arrow, .jsonl, .csv or .tsv; rename it, or "
                "read it yourself and pass the pyarrow Table or the DataFrame",
                name,
            )
        return (found[2] or found[1]).lower(), found[4] and found[4].lower()

    def _read_local(self, name: str, column: str) -> Iterator[Any]:
        from pyshard._storage.tables.formats import read_column

        yield from read_column(name, name, *self._kinds[name], column)
        if version_of(name) != self._local[name]:
            raise ShardError(
                "the table has changed since it was opened; open the dataset again", name
            )

    def _read_remote(self, name: str, file: "_RemoteFile", column: str) -> Iterator[Any]:
        """Of Parquet, only that column is downloaded."""
        from pyshard._storage.tables.formats import read_column

        kind, compression = self._kinds[name]
        if kind in ("parquet", "pq"):
            yield from read_column(file, name, kind, None, column)
            return
        with tempfile.NamedTemporaryFile() as copy:  # pyarrow reads these on threads of its own.
            if compression:
                copy.write(self._storage.download(name, file.stop))
            while not compression and (part := file.read(_DOWNLOAD_BYTES)):
                copy.write(part)
            copy.flush()
            yield from read_column(copy.name, name, kind, compression, column)


def _begun(parts: Iterator[Any]) -> Iterator[Any]:
    """With its first part read, which is all of a small file."""
    return itertools.chain(list(itertools.islice(parts, 1)), parts)


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage, shard: RemoteShard, stop: Any) -> None:
        self._storage, self._shard, self.stop = storage, shard, stop
        self._at = 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._shard.size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        begin = self._at
        self._at = self._shard.size if size < 0 else min(begin + size, self._shard.size)
        if begin >= self._at:
            return b""
        return bytes(self._storage.read(self._shard, begin, self._at, self.stop))

"""`Storage`, through which a dataset lists, reads and caches its local and remote files."""

import atexit
import contextlib
import functools
import io
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pyshard._base.errors import (
    CancelledError,
    MissingShardsError,
    ReadError,
    ShardError,
    ShardNotFoundError,
    warn,
)
from pyshard._storage import urls
from pyshard._storage.cache import Cache, digest
from pyshard._storage.disk_cache.ledger import Ledger
from pyshard._storage.disk_cache.ranges import Needs, RangeCache
from pyshard._storage.disk_cache.unpacked import DEFAULT_LIMIT_GB, RemoteUnpacker, TarWriter
from pyshard._storage.file_types import COMPLETE, DAMAGE, TAR_HEADER_BYTES, TRUNCATED, decompress
from pyshard._storage.options import Options
from pyshard._storage.stores.command import CommandStore, Launch, Launches, Run
from pyshard._storage.stores.local import LocalStore
from pyshard._storage.stores.store import (
    UNKNOWN_SIZE,
    Content,
    FileInfo,
    Listing,
    RangesUnsupportedError,
    RequestError,
    RetryPolicy,
    Span,
    Stop,
    Store,
)
from pyshard._storage.threads import Threads, wait_for_running_calls

T = TypeVar("T")

_LOCAL_STORE = LocalStore()
_MAX_MISSING_FILES = 100
_MAX_SMALL_FILE_BYTES = 256 << 20
_CHANGED = (
    "the shard has changed since it was indexed; open the dataset again or, if its index was "
    "published, run `pyshard index --out` again"
)


class RemoteFile(NamedTuple):
    """Identifies one version of one remote file."""

    name: str
    size: int  # For a shard, its uncompressed size, or 0 until a scan has found that out.
    version: int  # The result of `remote_version`, or 0 for a shard of a published index.


def remote_version(info: FileInfo) -> int:
    """Hash a remote file's size and version tag to a positive integer that an index can store."""
    return int(digest(info)[:15], 16) + 1


class Storage:
    """Finds and reads the files of one dataset, wherever they are.

    Files are referred to by the names that `register` returns, which contain no secrets. A pickled
    or forked copy remembers the files' URLs and versions, and opens its own connections.
    """

    def __init__(self, options: Mapping[str, Any] | None, cache: Cache) -> None:
        self.options = Options.parse(options)
        self.cache = cache
        self.scanned: Counter[str] = Counter()  # The bytes that scans have "read" and "skipped".
        self._urls: dict[str, str] = {}  # The URL of each name that differs from its URL.
        self._info: dict[str, FileInfo] = {}
        self._runs: dict[str, Run] = {}  # By command.
        self._launch_caches: dict[Path, Cache] = {}
        self._first_versions: dict[str, int] = {}  # For shards whose index was published.
        self._created, self._creator_pid = time.time(), os.getpid()
        self._process_state: _ProcessState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process_state": None, "_first_versions": dict(self._first_versions)}

    def afresh(self) -> "Storage":
        """Return a copy of this `Storage` that has forgotten the files' sizes and versions.

        The copy reuses the output of the `pipe:` commands that this object has run.
        """
        other = Storage(None, self.cache)
        other.options, other._runs = self.options, self._runs
        return other

    @property
    def _state(self) -> "_ProcessState":
        if self._process_state is None or self._process_state.pid != os.getpid():
            self._process_state = _ProcessState(self.options, self.cache, self._runs, self._created)
            self._process_state.retries.had_contact = self._creator_pid != os.getpid()
        return self._process_state

    @property
    def threads(self) -> Threads:
        return self._state.threads

    @staticmethod
    @contextlib.contextmanager
    def interruptible() -> Iterator[Stop]:
        """Yield a cancellation flag for reads and downloads, and set it when the block ends."""
        stop = Stop()
        try:
            yield stop
        finally:
            stop.set()

    # Names

    def register(self, url: str) -> str:
        """Remember a URL or a `pipe:` command, and return a name for it that has no secrets.

        A local path is its own name. `url_of` converts a name back.
        """
        name = urls.name_of(url) if urls.is_url(url) else url
        if name != url and self._urls.setdefault(name, url) != url:
            raise ShardError(
                "two URLs differ only in a password, a token or a signature, so they cannot be "
                "distinguished; use one URL for each file, or add a parameter such as &n=2",
                name,
            )
        return name

    def url_of(self, name: str) -> str:
        # The name of a command must never be run in place of a registered command.
        return self._urls[name] if name.startswith(urls.PIPE) else self._urls.get(name, name)

    def store_for(self, url: str) -> Store:
        """Return the object that can read a local path, a URL or a `pipe:` command."""
        if not urls.is_url(url):
            return _LOCAL_STORE
        state = self._state
        if url.startswith(urls.PIPE):
            return state.commands
        if state.hub.handles(url):
            return state.hub
        return state.http if urls.is_http(url) else state.cloud

    def is_packed(self, name: str) -> bool:
        """Return True if a shard is compressed or a `pipe:` command, with no random access."""
        return urls.is_sequential(self._urls.get(name, name))

    def came_whole(self, name: str) -> bool:
        """Return True if this process has downloaded the whole shard into the disk cache."""
        return name in self._state.downloaded

    def index_cache(self, name: str) -> Cache:
        """Return the cache in which a shard's index is stored.

        If the output of a `pipe:` command is deleted when the job ends, its index is deleted too.
        """
        if launch := self._launch_of(name):
            return self._launch_caches.setdefault(launch.folder, Cache(launch.folder))
        return self.cache

    def _launch_of(self, name: str) -> Launch | None:
        """Return the current job if `name` is a `pipe:` command whose output is deleted with it."""
        is_command = name.startswith(urls.PIPE)
        return self._state.commands.run_of(self.url_of(name)).launch if is_command else None

    # Methods that the main thread can call, and that Ctrl-C interrupts

    def list_folder(self, url: str) -> list[str] | None:
        """Return the sorted contents of a folder, or None if `url` is not a folder."""
        files = self._call(url, functools.partial(self.store_for(url).list, url))
        return None if files is None else self._remember(files)

    def glob(self, pattern: str) -> list[str]:
        """Return the sorted paths or URLs that match a pattern."""
        store = self.store_for(pattern)
        return self._remember(self._call(pattern, functools.partial(store.glob, pattern)))

    def info(self, names: Iterable[str]) -> list[FileInfo]:
        """Return each file's size and version tag, such as its ETag, as first looked up."""
        names = list(names)
        with self.interruptible() as stop:
            requests: dict[str, Future[FileInfo]] = {}
            for name in dict.fromkeys(name for name in names if name not in self._info):
                url = self.url_of(name)
                if (store := self.store_for(url)).uses_network:
                    requests[name] = self.threads.submit(store.stat, url, stop)
                else:
                    self._info[name] = store.stat(url, stop)
            missing = []
            for name, future in requests.items():
                try:
                    self._info[name] = future.result()
                except ShardNotFoundError as error:
                    if len(names) == 1:
                        raise
                    missing.append(error)
                    if len(missing) == _MAX_MISSING_FILES and self._info.keys().isdisjoint(
                        requests
                    ):
                        raise missing[0] from None  # The whole pattern is probably wrong.
        if missing:
            raise MissingShardsError.of(missing, len(names))
        return [self._info[name] for name in names]

    def read_small_file(self, name: str) -> bytes:
        """Return a file's bytes. The last remote file is kept in memory for a second read.

        They are decompressed, because a server sends a file with Content-Encoding as it is stored.
        """

        def download(stop: Stop) -> bytes:
            content = io.BytesIO()

            def append(chunk: bytes) -> None:
                if content.tell() + len(chunk) > _MAX_SMALL_FILE_BYTES:
                    raise ShardError(
                        f"this file is over the limit of {_MAX_SMALL_FILE_BYTES >> 20} MiB, after "
                        "any decompression, for a list of shards or a pyshard-index.json; check "
                        "that it is the right file, or divide it into several",
                        name,
                    )
                content.write(chunk)

            with self.stream(name, stop) as file:
                if damage := DAMAGE[decompress(name, file.chunks, append)]:
                    raise ShardError(f"{damage}; store it again", name)
            return content.getvalue()

        if not urls.is_url(name):
            return self._call(name, download)
        if self._state.last_small_file[0] != name:
            self._state.last_small_file = name, self._call(name, download)
        return self._state.last_small_file[1]

    def head_of(self, shard: RemoteFile) -> bytes:
        """Return the first 512 bytes of a remote shard, after any decompression."""
        spans = [(0, min(TAR_HEADER_BYTES, shard.size))] if shard.size else []
        return self._call(shard.name, lambda stop: b"".join(self.read_each(shard, spans, stop)))

    def _call(self, url: str, function: Callable[[Stop], T]) -> T:
        """Run a function. For a remote file it runs on a thread, so that Ctrl-C is not delayed."""
        with self.interruptible() as stop:
            return (
                self.threads.submit(function, stop).result() if urls.is_url(url) else function(stop)
            )

    def _remember(self, files: Listing) -> list[str]:
        self._info.update((name, info) for name, info in files.items() if info)
        return sorted(files)

    # Methods that block until they finish or `stop` is set

    def stream(self, name: str, stop: Stop) -> contextlib.AbstractContextManager[Content]:
        """Stream the bytes of any file or command as they are, without an index or a cache."""
        url = self.url_of(name)
        return self.store_for(url).read(url, stop)

    def download(self, name: str, stop: Stop) -> bytes:
        """Return the whole content of a file, without using the disk cache."""
        with self.stream(name, stop) as content:
            return b"".join(content.chunks)

    def read(self, file: RemoteFile, begin: int, end: int, stop: Stop) -> Any:
        """Return the bytes of a remote file from `begin` to `end`, as `read_each` does for many."""
        [data] = self.read_each(file, [(begin, end)], stop)
        return data

    def read_each(
        self, file: RemoteFile, spans: Iterable[Span], stop: Stop, needs: Needs | None = None
    ) -> Iterator[Any]:
        """Yield the bytes of each range of a remote file. Raise if the file has changed.

        If `disk_cache_gb` is set, ranges come from the disk cache where possible, and a part for
        which `needs(start, stop)` is False may be filled with zeros. A file that cannot be read in
        ranges is first downloaded and decompressed into the disk cache, and the offsets then refer
        to its decompressed bytes.
        """
        if stop.is_set():
            raise CancelledError
        has_ranges, whole = not self.is_packed(file.name), None
        with contextlib.ExitStack() as stack:
            for begin, end in spans:
                if has_ranges:
                    try:
                        yield self._read_range(file, begin, end, stop, needs)
                        continue
                    except RangesUnsupportedError:
                        has_ranges = False
                whole = whole or stack.enter_context(self.open_whole(file, stop)[0])
                yield read_at(whole, begin, end)

    def open_whole(self, shard: RemoteFile, stop: Stop) -> tuple[FileIO, str]:
        """Open a shard's uncompressed copy in the disk cache, after downloading it if needed.

        Also returns a description of any error in decompressing it.
        """
        state = self._state
        state.retries.had_contact = True  # The shard has been found, so a failure is an outage.

        def download(writer: TarWriter) -> str:
            state.warn_if_downloaded(shard.name)
            attempt = functools.partial(self._download_tar, shard, writer, stop)
            outcome = state.retries.retry(shard.name, attempt, stop)
            state.downloaded.add(shard.name)
            return outcome

        key = self._cache_key(shard, stop)
        file, damage = state.unpacker.open(shard.name, key, shard.size, download, stop)
        if not shard.size or os.fstat(file.fileno()).st_size == shard.size:
            return file, damage
        file.close()
        if not shard.name.startswith(urls.PIPE):
            raise ReadError(_CHANGED, shard.name)
        fix = "open the dataset again"
        if not self._launch_of(shard.name):
            fix = (
                "remove disk_cache_gb from storage_options, edit the command (adding a comment is "
                f"enough), or delete {self.cache.folder}"
            )
        raise ReadError(f"the command's output has changed since it was indexed; {fix}", shard.name)

    def _read_range(
        self, file: RemoteFile, begin: int, end: int, stop: Stop, needs: Needs | None
    ) -> Any:
        state, url = self._state, self.url_of(file.name)
        state.retries.had_contact = True  # The file has been found, so a failure is an outage.

        def download(begin: int, end: int) -> Any:
            with self.store_for(url).read(url, stop, (begin, end)) as (info, chunks):
                [data] = chunks
            self._check_version(file, info, stop)
            if len(data) != end - begin:
                cause = f"the server sent {len(data):,} bytes for a range of {end - begin:,} bytes"
                raise ReadError(cause, file.name)
            return data

        if self.options.disk_cache_gb is None:
            return download(begin, end)
        return state.ranges.read(self._cache_key(file, stop), begin, end, download, needs)

    def _download_tar(self, shard: RemoteFile, writer: TarWriter, stop: Stop) -> str:
        with self.stream(shard.name, stop) as (info, chunks):
            has_length = info.size != UNKNOWN_SIZE
            if not has_length:  # The response to a range request may still report the size.
                info = info._replace(size=self._stat(shard.name, stop).size)
            self._check_version(shard, info, stop)
            outcome = writer.write(chunks)
        if not has_length:  # Such a response looks complete wherever the connection was lost.
            has_end = outcome != TRUNCATED and not any(writer.tail(2 * TAR_HEADER_BYTES))
            if not (has_end if info.size == UNKNOWN_SIZE else writer.input_bytes == info.size):
                raise RequestError(None, "the download ended before the end of the tar")
        if shard.name.startswith(urls.PIPE) and outcome == COMPLETE:
            # Without --fail, curl prints a server's error page and reports success.
            head = writer.head(TAR_HEADER_BYTES)
            if len(head) < TAR_HEADER_BYTES or b"\0" not in head:
                raise ReadError(
                    "the command succeeded, but its output is not a tar; run it yourself to see "
                    "what it prints",
                    shard.name,
                )
        return outcome

    def _stat(self, name: str, stop: Stop) -> FileInfo:
        url = self.url_of(name)
        return self.store_for(url).stat(url, stop)

    def _cache_key(self, file: RemoteFile, stop: Stop) -> str:
        """Return the name under which the disk cache stores this version of a remote file."""
        if not file.version and file.name not in self._first_versions:
            with self._state.stat_locks.setdefault(file.name, threading.Lock()):
                if file.name not in self._first_versions:
                    self._check_version(file, self._stat(file.name, stop), stop)
        key = digest([file.name, file.version or self._first_versions[file.name]])
        return f"{key}-{launch.name}" if (launch := self._launch_of(file.name)) else key

    def _check_version(self, file: RemoteFile, info: FileInfo, stop: Stop) -> None:
        """Raise an error if a response comes from another version of the file than expected."""
        version, aliases = remote_version(info), self._state.version_aliases
        if not file.version:  # A published index stores no versions, so the first one seen counts.
            first = self._first_versions.setdefault(file.name, version)
            if info.size not in (file.size, UNKNOWN_SIZE) or version != first:
                raise ReadError(_CHANGED, file.name)
        elif version != file.version and (file, version) not in aliases:
            # Some services report one ETag in a listing, and a different one with the bytes.
            url = self.url_of(file.name)
            listed = self.store_for(url).listed_info(url, stop)
            if not listed or listed.size != info.size or remote_version(listed) != file.version:
                raise ReadError(_CHANGED, file.name)
            aliases.add((file, version))


class _ProcessState:
    """The network clients, threads and disk caches of a `Storage`. Each process creates its own."""

    def __init__(self, options: Options, cache: Cache, runs: dict[str, Run], start: float) -> None:
        # These are imported here, so that local datasets never load an HTTP client.
        from pyshard._storage.stores.cloud import CloudStore
        from pyshard._storage.stores.http import HttpClient, HttpStore
        from pyshard._storage.stores.hub import HubStore

        self.pid = os.getpid()
        self.threads = Threads(options.connections)

        folder = Path(options.disk_cache_dir or cache.folder) / "remote-v1"
        ledger = Ledger(folder, int((options.disk_cache_gb or DEFAULT_LIMIT_GB) * 1e9))
        self.ranges = RangeCache(ledger, start)
        self.unpacker = RemoteUnpacker(ledger)

        self.retries, client = RetryPolicy(options.timeout_seconds), HttpClient(options)
        self.http = HttpStore(options, self.retries, client)
        self.hub = HubStore(options, self.retries, client)
        self.cloud = CloudStore(options, self.retries)
        self.commands = CommandStore(options, runs, Launches(folder, self.unpacker.delete_outputs))

        self.stat_locks: dict[str, threading.Lock] = {}
        self.version_aliases: set[tuple[RemoteFile, int]] = set()
        self.downloaded: set[str] = set()
        self.last_small_file = "", b""
        self._has_warned = False

    def warn_if_downloaded(self, name: str) -> None:
        if name in self.downloaded and not self._has_warned:
            self._has_warned = True
            warn(
                f"{name}: this shard is being downloaded again, because the disk cache is too "
                "small for all shards. With shuffling, each shard is then downloaded many times "
                "per epoch. Increase disk_cache_gb in storage_options, or put uncompressed tars "
                "on a server that supports range requests"
            )


def read_at(file: FileIO, begin: int, end: int) -> bytes:
    """Read a range of an open file, without moving its position."""
    parts = []
    while begin < end and (part := os.pread(file.fileno(), end - begin, begin)):
        parts.append(part)
        begin += len(part)
    return b"".join(parts)


@atexit.register
def _cancel_calls() -> None:
    """Cancel all running calls at exit, and give them one second to clean up."""
    Stop.set_all()
    wait_for_running_calls(1)

"""A dataset's remote shards: their names, their versions, and their bytes."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from pyshard._base.errors import (
    CancelledError,
    MissingShardsError,
    ShardError,
    ShardNotFoundError,
    warn,
)
from pyshard._storage import compression
from pyshard._storage.cache import digest
from pyshard._storage.remote import launches, pipes, urls
from pyshard._storage.remote.ledger import Ledger
from pyshard._storage.remote.options import Options
from pyshard._storage.remote.range_cache import Needs, RangeCache
from pyshard._storage.remote.replies import UNKNOWN_SIZE, ObjectInfo, RequestError
from pyshard._storage.remote.threads import Stop, Threads
from pyshard._storage.remote.whole_cache import Sink, WholeCache

DEFAULT_WHOLE_GB = 100.0
_TAR_HEADER_BYTES = 512
_MOST_MISSING = 100
_CHANGED = (
    "the shard has changed since it was indexed; open the dataset again or, if its index was "
    "published, run `pyshard index` again"
)


class RemoteShard(NamedTuple):
    """One version of one remote shard."""

    name: str
    size: int  # Of its plain tar. 0 before a packed one has been scanned.
    version: int  # 0 if its index was published.


def remote_version(info: ObjectInfo) -> int:
    return int(digest(info)[:15], 16) + 1


class Storage:
    """Pickled or forked, it keeps what it knows, and makes new connections."""

    def __init__(self, options: Mapping[str, Any] | None, cache: Path) -> None:
        self.options = Options.parse(options)
        self.cache = cache
        self._urls: dict[str, str] = {}  # By name, where they differ from that.
        self._info: dict[str, ObjectInfo] = {}
        self._runs: dict[str, pipes.Run] = {}  # By the command's name.
        self._first_versions: dict[str, int] = {}  # Of shards whose index was published.
        self._opened, self._opener = time.time(), os.getpid()
        self.scanned = Counter[
            str
        ]()  # The bytes of plain tars that scans have "read" and "skipped".
        self._own: _Connections | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_own": None, "_first_versions": dict(self._first_versions)}

    def afresh(self) -> "Storage":
        """With the same options, and the same runs of commands, but no file's version."""
        other = Storage(None, self.cache)
        other.options, other._runs = self.options, self._runs
        return other

    @property
    def _connections(self) -> "_Connections":
        if self._own is None or self._own.pid != os.getpid():
            self._own = _Connections(self.options, self.cache, self._opened)
            self._own.objects.retries.is_known = self._opener != os.getpid()
        return self._own

    @property
    def _reading(self) -> "_Connections":
        """The host of a shard that has been found is not misspelt, so an outage is waited out."""
        own = self._connections
        own.objects.retries.is_known = True
        return own

    @property
    def threads(self) -> Threads:
        return self._connections.threads

    def register(self, url: str) -> str:
        """Return its name. Only a command that was registered can run."""
        name = urls.name_of(url)
        if name != url and self._urls.setdefault(name, url) != url:
            raise ShardError(
                "two URLs differ only in a password, a token or a signature, so they can't be "
                "told apart; give each file one URL, or add a parameter such as &n=2",
                name,
            )
        return name

    def _run_of(self, name: str) -> pipes.Run:
        if name not in self._runs:
            is_kept = self.options.disk_cache_gb is not None
            launch = None if is_kept else launches.join(self._connections.ledger)
            self._runs[name] = pipes.run_for(self._urls[name], launch)
        return self._runs[name]

    def _launch_of(self, name: str) -> launches.Launch | None:
        """The launch that owns this shard's cached bytes, if they do not outlive it."""
        return self._run_of(name).launch if name.startswith(urls.PIPE) else None

    def index_cache(self, name: str) -> Path:
        """The cache folder for this shard's index."""
        launch = self._launch_of(name)
        return launch.folder if launch else self.cache

    def url_of(self, name: str) -> str:
        return self._urls.get(name, name)

    def is_packed(self, name: str) -> bool:
        return urls.is_packed(self.url_of(name))

    def came_whole(self, name: str) -> bool:
        return name in self._connections.downloaded

    def files_in(self, url: str, recursive: bool) -> list[str]:
        """Sorted."""
        with self.interruptible() as stop:
            objects = self._connections.objects
            found = self.threads.submit(objects.files_in, url, recursive, stop).result()
        self._info.update((name, info) for name, info in found.items() if info)
        return sorted(found)

    def info(self, names: Iterable[str]) -> list[ObjectInfo]:
        """As they were when they were first asked for."""
        names = list(names)
        ask = self._connections.objects.info
        with self.interruptible() as stop:
            asked = {
                name: self.threads.submit(ask, self.url_of(name), stop)
                for name in dict.fromkeys(names)
                if name not in self._info and not name.startswith(urls.PIPE)
            }
            missing = []
            for name, future in asked.items():
                try:
                    self._info[name] = future.result()
                except ShardNotFoundError as error:
                    if len(names) == 1:
                        raise
                    missing.append(error)
                    if len(missing) == _MOST_MISSING and not any(map(self._info.get, asked)):
                        raise missing[0] from None  # The pattern is wrong, and not just a gap.
        if missing:
            raise MissingShardsError.of(missing, len(names))
        return [self._info.get(name) or ObjectInfo(0, self._run_of(name).tag) for name in names]

    @staticmethod
    @contextlib.contextmanager
    def interruptible() -> Iterator[Stop]:
        """It stops the calls that were given it, however the block ends."""
        stop = Stop()
        try:
            yield stop
        finally:
            stop.set()

    def small_file(self, name: str) -> bytes:
        """The latest one is remembered, because a manifest is read twice in a row."""
        own = self._connections
        if own.small_file[0] != name:
            with self.interruptible() as stop:
                own.small_file = name, self.threads.submit(self.download, name, stop).result()
        return own.small_file[1]

    def download(self, name: str, stop: Stop) -> bytes:
        objects = self._connections.objects
        return objects.read_whole(self.url_of(name), lambda _, c: b"".join(_until(stop, c)), stop)

    def read(
        self, shard: RemoteShard, begin: int, end: int, stop: Stop, needs: Needs | None = None
    ) -> Any:
        """A buffer with these bytes of a shard that is not packed, or with all that are needed."""
        own, url = self._reading, self.url_of(shard.name)

        def download(begin: int, end: int) -> Any:
            if (found := own.objects.read(url, begin, end, stop)) is None:
                return None
            self._check(shard, found[0], stop)
            if len(found[1]) != end - begin:
                raise ShardError("the server sent other bytes than were asked for", shard.name)
            return found[1]

        if self.options.disk_cache_gb is None:
            data = download(begin, end)
        else:
            data = own.ranges.read(self._key(shard, stop), begin, end, download, needs)
        if data is not None:
            return data
        with self.open_whole(shard, stop)[0] as file:
            return read_at(file, begin, end)

    def head_of(self, shard: RemoteShard) -> bytes:
        ranges = [(0, min(_TAR_HEADER_BYTES, shard.size))] if shard.size else []
        with self.interruptible() as stop:
            return self.threads.submit(b"".join, self.read_each(shard, ranges, stop)).result()

    def read_each(
        self,
        shard: RemoteShard,
        ranges: list[tuple[int, int]],
        stop: Stop,
        needs: Needs | None = None,
    ) -> Iterator[Any]:
        if stop.is_set():
            raise CancelledError
        if not self.is_packed(shard.name):
            yield from (self.read(shard, begin, end, stop, needs) for begin, end in ranges)
            return
        with self.open_whole(shard, stop)[0] as file:
            yield from (read_at(file, begin, end) for begin, end in ranges)

    def open_whole(self, shard: RemoteShard, stop: Stop) -> tuple[FileIO, str]:
        """The plain tar in the disk cache, and what went wrong in unpacking it."""
        own, url = self._reading, self.url_of(shard.name)

        def store(sink: Sink, chunks: Iterator[bytes]) -> str:
            sink.restart()
            suffix = compression.unpack_stream(shard.name, _until(stop, chunks), sink.write)
            if suffix == compression.CORRUPT:
                sink.restart()
            return suffix

        def download(sink: Sink) -> str:
            def consume(info: ObjectInfo, chunks: Iterator[bytes]) -> str:
                if info.size != UNKNOWN_SIZE:
                    self._check(shard, info, stop)
                    return store(sink, chunks)
                # Such a reply looks whole wherever it is cut. That to a range may tell the size.
                info, sizes = info._replace(size=own.objects.info(url, stop).size), []
                self._check(shard, info, stop)
                suffix = store(sink, (sizes.append(len(c)) or c for c in chunks))  # type: ignore[func-returns-value]
                has_end = suffix != compression.CUT and not any(sink.tail(2 * _TAR_HEADER_BYTES))
                if not (has_end if info.size == UNKNOWN_SIZE else sum(sizes) == info.size):
                    raise RequestError(None, "a reply without a length ended before its tar did")
                return suffix

            if not url.startswith(urls.PIPE):
                return own.objects.read_whole(url, consume, stop)
            command, run = self._urls[shard.name], self._run_of(shard.name)
            with contextlib.closing(
                pipes.output_of(command, run, self.options.timeout_seconds, stop)
            ) as out:
                suffix = store(sink, out)
            # Such as the error page that curl, without --fail, reports as a success.
            head = sink.head(_TAR_HEADER_BYTES)
            if suffix == compression.WHOLE and (len(head) < _TAR_HEADER_BYTES or b"\0" not in head):
                raise ShardError("the command succeeded, but its output is no tar", shard.name)
            return suffix

        def download_once(sink: Sink) -> str:
            own.note_download(shard.name)
            suffix = download(sink)
            own.downloaded.add(shard.name)
            return suffix

        key = self._key(shard, stop)
        file, damage = own.whole.open(shard.name, key, shard.size, download_once, stop)
        if shard.size and os.fstat(file.fileno()).st_size != shard.size:
            file.close()
            if not url.startswith(urls.PIPE):
                raise ShardError(_CHANGED, shard.name)
            raise ShardError(
                "the command's output has changed since it was indexed; open the dataset again"
                if self._launch_of(shard.name)
                else "the command's output has changed since it was indexed; leave disk_cache_gb "
                f"out, change the command, if only by a comment, or delete {self.cache}",
                shard.name,
            )
        return file, damage

    def _key(self, shard: RemoteShard, stop: Stop) -> str:
        """Its name in the disk cache. A published index can't tell new bytes from old ones."""
        own, versions = self._connections, self._first_versions
        if not shard.version and shard.name not in versions:
            with own.asking.setdefault(shard.name, threading.Lock()):
                if shard.name not in versions:
                    self._check(shard, own.objects.info(self.url_of(shard.name), stop), stop)
        key = digest([shard.name, shard.version or versions[shard.name]])
        return f"{key}-{launch.name}" if (launch := self._launch_of(shard.name)) else key

    def _check(self, shard: RemoteShard, info: ObjectInfo, stop: Stop) -> None:
        """A published index has no versions, so there the first one that is seen counts."""
        version, own = remote_version(info), self._connections
        if not shard.version:
            first = self._first_versions.setdefault(shard.name, version)
            same = info.size in (shard.size, UNKNOWN_SIZE) and version == first
        elif not (same := shard.version == version or (shard, version) in own.other_versions):
            # Some services give one ETag in a listing, and another with the bytes.
            listed = own.objects.listed(self.url_of(shard.name), stop)
            if same := bool(
                listed and listed.size == info.size and remote_version(listed) == shard.version
            ):
                own.other_versions.add((shard, version))
        if not same:
            raise ShardError(_CHANGED, shard.name)


class _Connections:
    """What belongs to one process."""

    def __init__(self, options: Options, cache: Path, opened: float) -> None:
        from pyshard._storage.remote.objects import Objects  # Local shards need no HTTP client.

        self.pid = os.getpid()
        self.objects = Objects(options)
        self.threads = Threads(options.connections)
        self.asking: dict[str, threading.Lock] = {}  # For a shard's version.
        self.other_versions: set[tuple[RemoteShard, int]] = set()
        self.downloaded: set[str] = set()
        self.small_file = "", b""
        self._warned = False
        folder = Path(options.disk_cache_dir or cache) / "remote-v1"
        self.ledger = Ledger(folder, int((options.disk_cache_gb or DEFAULT_WHOLE_GB) * 1e9))
        self.ranges = RangeCache(self.ledger, opened)
        self.whole = WholeCache(self.ledger)

    def note_download(self, name: str) -> None:
        if name in self.downloaded and not self._warned:
            self._warned = True
            warn(
                f"{name}: it is downloaded again, because the disk cache is too small for all "
                "shards. A shuffle then downloads each many times an epoch; raise disk_cache_gb "
                "in storage_options, or serve plain tars with ranges"
            )


def read_at(file: FileIO, begin: int, end: int) -> bytes:
    parts = []
    while begin < end and (part := os.pread(file.fileno(), end - begin, begin)):
        parts.append(part)
        begin += len(part)
    return b"".join(parts)


def _until(stop: Stop, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if stop.is_set():
            raise CancelledError
        yield chunk

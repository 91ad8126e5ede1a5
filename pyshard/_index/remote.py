"""Indexes remote shards, and downloads the index files that were published with them."""

import contextlib
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from pyshard import _core
from pyshard._base.errors import (
    CancelledError,
    DataError,
    ShardError,
    ShardNotFoundError,
    logger,
    warn,
)
from pyshard._base.progress import Progress, Show
from pyshard._index.catalog import (
    SEGMENT_SUFFIX,
    Catalog,
    Entry,
    native_index,
    open_cached,
    store_segment,
)
from pyshard._storage import urls
from pyshard._storage.cache import Cache, digest
from pyshard._storage.file_types import decompressor_for
from pyshard._storage.naming.parts import advice_for_part
from pyshard._storage.storage import RemoteFile, Storage, read_at, remote_version
from pyshard._storage.stores.local import Version
from pyshard._storage.stores.store import UNKNOWN_SIZE, Stop

_MIN_READ_BYTES = 32 << 10
_MAX_READ_BYTES = 8 << 20
_LARGE_MEMBER_BYTES = 512 << 10  # Downloading less takes about as long as one more request.
_MAX_PARALLEL_FILES = 16

_Read = Callable[[int, int], Any]  # Returns a buffer with the bytes between two offsets.


def remote_entries(names: list[str], storage: Storage, show: Show) -> dict[str, Entry]:
    """Return the location of each remote shard's index, and scan the shards that have none."""
    names_by_cache = defaultdict(list)
    for name in names:
        names_by_cache[storage.index_cache(name)].append(name)
    entries: dict[str, Entry] = {}
    for cache, group in names_by_cache.items():
        entries |= _entries_in(cache, group, storage, show)
    return entries


def _entries_in(cache: Cache, names: list[str], storage: Storage, show: Show) -> dict[str, Entry]:
    shards = [
        Version(name, max(info.size, 0), remote_version(info), 0)
        for name, info in zip(names, storage.info(names), strict=True)
    ]
    catalog = Catalog(cache, shards)
    if missing := catalog.missing(dict.fromkeys(shards)):
        warn(_scan_warning(missing, is_permanent=cache == storage.cache))
    threads = min(storage.options.connections, _MAX_PARALLEL_FILES)
    with storage.interruptible() as stop:
        catalog.complete(threads, show, lambda group: _RemoteScanJob(group, storage, stop))
    if missing and (skipped := storage.scanned["skipped"]):
        logger.info("the scan read %d bytes, and skipped %d", storage.scanned["read"], skipped)
    return {shard.path: catalog.entry(shard) for shard in shards}


def _scan_warning(shards: list[Version], is_permanent: bool) -> str:
    """Describe what it costs to scan these shards, and how to avoid the scan."""
    if not is_permanent:
        return (
            f"{len(shards):,} remote shards have no index, so their pipe: commands run now, and "
            "again in each launch. If their output never changes, set disk_cache_gb in "
            "storage_options to keep it"
        )
    has_commands = any(shard.path.startswith(urls.PIPE) for shard in shards)
    commands = ", plus the whole output of each pipe: command" if has_commands else ""
    return (
        f"{len(shards):,} remote shards have no index, so scanning them reads up to "
        f"{sum(shard.size for shard in shards):,} bytes{commands}. The result is cached. To avoid "
        "this scan on each machine, publish an index with `pyshard index --out` and open its "
        "pyshard-index.json"
    )


class _RemoteScanJob:
    """Reads the tar headers of remote shards on background threads, to produce one index file."""

    def __init__(self, shards: Sequence[Version], storage: Storage, stop: Stop) -> None:
        self._storage, self._stop = storage, stop
        self._sizes = {shard.path: shard.size for shard in shards}
        self._positions = dict.fromkeys(self._sizes, 0)
        self._downloaded = Counter[str]()
        self._futures = [storage.threads.submit(self._scan, shard) for shard in shards]

    def wait(self, timeout_ms: int, /) -> bool:
        done, running = wait(self._futures, timeout_ms / 1000, FIRST_EXCEPTION)
        for future in filter(done.__contains__, self._futures):
            future.result()
        return not running

    def bytes_done(self) -> int:
        return sum(self._positions.values())

    def segment(self) -> bytes:
        for name, size in self._downloaded.items():
            size = self._sizes[name] if self._storage.came_whole(name) else size
            self._storage.scanned.update(read=size, skipped=max(self._sizes[name] - size, 0))
        entries = [Entry(_core.Segment.of(future.result()), 0) for future in self._futures]
        return native_index(entries, self._sizes, self._sizes).encode(None)

    def _scan(self, version: Version) -> bytes:
        name, size, modified, _ = version
        with contextlib.ExitStack() as stack:
            if self._storage.is_packed(name) or self._storage.info([name])[0].size == UNKNOWN_SIZE:
                file, damage = self._storage.open_whole(RemoteFile(name, 0, modified), self._stop)
                stack.enter_context(file)
                size = os.fstat(file.fileno()).st_size
                read: _Read = functools.partial(read_at, file)
            else:
                read, damage = self._buffered_reader(RemoteFile(name, size, modified)), ""
            try:
                segment = _core.scan_source(os.fsencode(name), size, modified, 0, damage, read)
            except DataError as error:
                raise ShardError(error.cause, name) from None
        self._positions[name] = version.size
        return segment

    def _buffered_reader(self, shard: RemoteFile) -> _Read:
        """Return a `read(begin, end)` function for a remote tar that downloads ahead of its reads.

        Reading the tar headers then takes few requests. The requests grow, and start small again
        whenever the reader skips a large file in the tar.
        """
        start, buffer, read_size, previous_end = 0, memoryview(b""), 0, 0

        def read(begin: int, end: int) -> memoryview:
            nonlocal start, buffer, read_size, previous_end
            if begin < start or end > start + len(buffer):
                if self._stop.is_set():
                    raise CancelledError
                skips = begin - previous_end >= _LARGE_MEMBER_BYTES
                grown = min(4 * read_size, _MAX_READ_BYTES)
                read_size = _MIN_READ_BYTES if skips or not read_size else grown
                # Requests without gaps between them fill the disk cache for the first epoch.
                start = begin if skips else min(begin, start + len(buffer))
                stop = min(max(end, begin + read_size), shard.size)
                buffer = memoryview(self._storage.read(shard, start, stop, self._stop))
                self._positions[shard.name] = stop
                self._downloaded[shard.name] += len(buffer)
                if start == 0 and decompressor_for(bytes(buffer[:16])):
                    raise ShardError(
                        advice_for_part(shard.name)
                        or "the shard is compressed, but its name has no compression suffix such "
                        "as .tar.gz. Rename it, or read it with a pipe: command",
                        shard.name,
                    )
            previous_end = end
            return buffer[begin - start : end - start]

        return read


def download_segments(
    names: Sequence[str], storage: Storage, show: Show
) -> list[_core.Segment | ShardError]:
    """Open remote index files from the cache, and first download those that are not cached.

    The files are named after their content, so a cached copy is never outdated. If a file is
    damaged or missing on the server, the returned list has an exception in its place.
    """
    folder = f"published-v{_core.INDEX_VERSION}"
    keys = {name: f"{folder}/{digest([name])}{SEGMENT_SUFFIX}" for name in names}
    segments: dict[str, _core.Segment | ShardError] = {}

    def is_cached(name: str) -> bool:
        storage.cache.use(keys[name])
        with contextlib.suppress(ShardError):
            segments[name] = open_cached(storage.cache, keys[name])
        return name in segments

    def download(name: str) -> None:
        try:
            segments[name] = store_segment(storage.cache, keys[name], storage.download(name, stop))
        except (DataError, ShardNotFoundError) as error:
            segments[name] = error

    with (
        Progress("Downloading the index", len(keys), " files", show) as bar,
        storage.interruptible() as stop,
    ):
        storage.cache.share_work(
            {key: name for name, key in keys.items()},
            is_cached,
            download,
            threads=min(storage.options.connections, _MAX_PARALLEL_FILES),
            poll=lambda: bar.set(len(segments)),
            cancel=stop.set,
        )
    return [segments[name] for name in names]

"""Scans remote shards, and copies published indexes into the cache."""

import contextlib
import functools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from pathlib import Path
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
from pyshard._index import build
from pyshard._index.catalog import Catalog, Entry, native_index
from pyshard._storage import compression
from pyshard._storage.cache import digest, temporary_beside
from pyshard._storage.claims import Claims
from pyshard._storage.files import Version
from pyshard._storage.remote import urls
from pyshard._storage.remote.replies import UNKNOWN_SIZE
from pyshard._storage.remote.storage import RemoteShard, Storage, read_at, remote_version
from pyshard._storage.remote.threads import Stop

_FIRST_BYTES = 32 << 10
_MOST_BYTES = 8 << 20
_LARGE_MEMBER_BYTES = 512 << 10  # Fetching less takes about as long as one more request.
_MOST_SCANS = 16

Read = Callable[[int, int], Any]  # From a begin and an end to a buffer.


def entries_of(names: list[str], storage: Storage, show: Show) -> dict[str, Entry]:
    """Find or make the entry of each shard."""
    by_cache = defaultdict(list)
    for name in names:
        by_cache[storage.index_cache(name)].append(name)
    entries: dict[str, Entry] = {}
    for cache, group in by_cache.items():
        entries |= _entries_in(cache, group, storage, show)
    return entries


def _entries_in(cache: Path, names: list[str], storage: Storage, show: Show) -> dict[str, Entry]:
    info = storage.info(names)
    shards = [
        Version(n, max(f.size, 0), remote_version(f), 0) for n, f in zip(names, info, strict=True)
    ]
    catalog = Catalog(cache, shards)
    if catalog.missing(shards):
        catalog.refresh()
    if missing := catalog.missing(dict.fromkeys(shards)):
        warn(_cost_of_scan(missing, is_kept=cache == storage.cache))
    scans = min(storage.options.connections, _MOST_SCANS)
    with storage.interruptible() as stop:
        build.complete(catalog, shards, scans, show, lambda some: _Scan(some, storage, stop))
    if missing and (skipped := storage.scanned["skipped"]):
        logger.info("the scan read %d bytes, and skipped %d", storage.scanned["read"], skipped)
    return {shard.path: catalog.entry(shard) for shard in shards}


def _cost_of_scan(shards: list[Version], is_kept: bool) -> str:
    if not is_kept:
        return (
            f"{len(shards):,} remote shards have no index, so their commands run now, and again in "
            "each launch. If their output never changes, set disk_cache_gb in storage_options"
        )
    commands = any(shard.path.startswith(urls.PIPE) for shard in shards)
    return (
        f"{len(shards):,} remote shards have no index, so scanning them reads up to "
        f"{sum(shard.size for shard in shards):,} bytes"
        f"{' and all that the commands send' * commands}. The result is cached; a manifest "
        "from `pyshard index --out` would spare each machine the scan"
    )


class _Scan:
    """Takes the place of a ScanJob."""

    def __init__(self, shards: Sequence[Version], storage: Storage, stop: Stop) -> None:
        self._storage, self._stop = storage, stop
        self._done = {shard.path: 0 for shard in shards}
        self._sizes = {shard.path: shard.size for shard in shards}
        self._read = Counter[str]()
        self._futures = [storage.threads.submit(self._scan, shard) for shard in shards]

    def wait(self, timeout_ms: int, /) -> bool:
        done, running = wait(self._futures, timeout_ms / 1000, FIRST_EXCEPTION)
        for future in filter(done.__contains__, self._futures):
            future.result()
        return not running

    def bytes_done(self) -> int:
        return sum(self._done.values())

    def segment(self) -> bytes:
        for name, size in self._read.items():
            size = self._sizes[name] if self._storage.came_whole(name) else size
            self._storage.scanned.update(read=size, skipped=max(self._sizes[name] - size, 0))
        entries = [Entry(_core.Segment.of(future.result()), 0) for future in self._futures]
        return native_index(entries, self._done, self._done).encode(None)

    def _scan(self, version: Version) -> bytes:
        name, size, modified, _ = version
        with contextlib.ExitStack() as stack:
            if self._storage.is_packed(name) or self._storage.info([name])[0].size == UNKNOWN_SIZE:
                file, damage = self._storage.open_whole(RemoteShard(name, 0, modified), self._stop)
                stack.enter_context(file)
                size = os.fstat(file.fileno()).st_size
                read: Read = functools.partial(read_at, file)
            else:
                read, damage = self._reader(RemoteShard(name, size, modified)), ""
            try:
                segment = _core.scan_source(os.fsencode(name), size, modified, 0, damage, read)
            except DataError as error:
                raise ShardError(error.cause, name) from None
        self._done[name] = version.size
        return segment

    def _reader(self, shard: RemoteShard) -> Read:
        """Serves a scan's small reads from ones that grow, until it skips a large member."""
        start, held, wanted, asked = 0, memoryview(b""), 0, 0

        def read(begin: int, end: int) -> memoryview:
            nonlocal start, held, wanted, asked
            if begin < start or end > start + len(held):
                if self._stop.is_set():
                    raise CancelledError
                is_long = begin - asked >= _LARGE_MEMBER_BYTES
                wanted = _FIRST_BYTES if is_long or not wanted else min(4 * wanted, _MOST_BYTES)
                # Those that leave no gap fill the disk cache for the first epoch.
                first = begin if is_long else min(begin, start + len(held))
                last = min(max(end, begin + wanted), shard.size)
                start, held = first, memoryview(self._storage.read(shard, first, last, self._stop))
                self._done[shard.name] = last
                self._read[shard.name] += len(held)
                if first == 0 and compression.opener_for(bytes(held[:16])):
                    raise ShardError(
                        "it is compressed, and its name doesn't say so; rename it, or give it as "
                        "a pipe: command",
                        shard.name,
                    )
            asked = end
            return held[begin - start : end - start]

        return read


def copy_segments(
    names: Sequence[str], storage: Storage, show: Show
) -> list[_core.Segment | ShardError]:
    """Open a remote manifest's segments, which are named by their content and so never change."""
    folder = storage.cache / f"published-v{_core.INDEX_VERSION}"
    paths = [folder / f"{digest([name])}.idx" for name in names]
    opened: dict[int, _core.Segment | ShardError] = {}
    running: dict[int, Future[_core.Segment]] = {}
    with (
        Progress("Copying the index", len(names), " files", show) as bar,
        Claims(folder) as claims,
        storage.interruptible() as stop,
    ):
        while len(opened) < len(names):
            for number, path in enumerate(paths):
                if number in opened or number in running:
                    continue
                with contextlib.suppress(ShardError):  # A damaged copy removes itself.
                    opened[number] = _core.Segment.open(os.fsencode(path), True)
                    continue
                if len(running) < _MOST_SCANS and claims.take(path.name):
                    running[number] = storage.threads.submit(
                        _copy, storage, names[number], path, stop
                    )
            if running:
                wait(running.values(), 0.1, FIRST_COMPLETED)
            elif len(opened) < len(names):
                time.sleep(0.05)
            for number in [number for number, future in running.items() if future.done()]:
                try:
                    opened[number] = running.pop(number).result()
                except (DataError, ShardNotFoundError) as error:
                    opened[number] = error
                claims.release(paths[number].name)
                bar.set(len(opened))
            claims.keep_alive()
    return [opened[number] for number in range(len(names))]


def _copy(storage: Storage, name: str, path: Path, stop: Stop) -> _core.Segment:
    content = storage.download(name, stop)
    try:
        with temporary_beside(path) as temporary:
            temporary.write_bytes(content)
            os.replace(temporary, path)
    except OSError as error:
        warn(
            f"the index cannot be stored in {path.parent} ({error.strerror}), so it lives in "
            "memory and each process downloads it anew; set cache_dir= or PYSHARD_CACHE_DIR"
        )
        return _core.Segment.of(content)
    return _core.Segment.open(os.fsencode(path), True)

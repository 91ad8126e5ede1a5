"""Finds each shard's index in the cache, and builds the missing ones by reading tar headers.

A shard's index records where its samples are. The indexes of a group of shards are stored in one
immutable file, called a segment, which is named after a hash of its content.
docs/reference/formats.md describes the format.
"""

import contextlib
import hashlib
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from pyshard import _core
from pyshard._base.errors import CancelledError, ShardError
from pyshard._base.progress import Progress, Show
from pyshard._storage.cache import Cache, digest, remove, write_atomically
from pyshard._storage.stores.local import Version
from pyshard._storage.urls import is_url

T = TypeVar("T")

SEGMENT_SUFFIX = ".idx"
_FOLDER = f"index-v{_core.INDEX_VERSION}"
_MAX_GROUPS = 256
_MIN_GROUP_SIZE = 16
_MAX_SEGMENTS_PER_GROUP = 4
_MAX_OPEN_SEGMENTS = 2048
_MARK_USED_SECONDS = 24 * 3600
_UNUSED_SECONDS = 7 * 24 * 3600

# The shard paths in each segment, so that a process with many datasets reads each segment once.
_paths_by_segment: dict[str, frozenset[str]] = {}


class Entry(NamedTuple):
    """The location of one shard's index: an index file, and the shard's position in that file."""

    segment: _core.Segment
    number: int


class ScanJob(Protocol):
    """Reads the tar headers of some shards in the background, and produces one index file."""

    def wait(self, timeout_ms: int, /) -> bool: ...
    def bytes_done(self) -> int: ...
    def segment(self) -> bytes: ...


StartScan = Callable[[list[Version]], ScanJob]


class Catalog:
    """Finds the cached index file (segment) that lists the samples of each given shard.

    Nodes that share a cache may have different copies of the shards at the same paths. So a
    segment that describes other versions of these shards is removed only after a week in which
    nobody has used it. A file's modification time records its last use, to within a day.
    """

    def __init__(self, cache: Cache, shards: Sequence[Version]) -> None:
        self._cache = cache
        self._shards = {shard.path: shard for shard in shards}
        self._locations: dict[str, tuple[str, int]] = {}  # A segment's name, and a position in it.
        self._seen: set[str] = set()
        self._open: dict[str, _core.Segment] = {}
        # The hint file lists the segments that these shards used last time, which avoids opening
        # those of other datasets. Each version of the shards has its own hint.
        times = sum(shard.modified + shard.changed for shard in shards)
        self._hint = cache.path(f"{_FOLDER}/hints/{digest(self._shards)}/{digest([times])}.json")
        self._hinted = self._read_hinted(self._hint)
        if self.missing(shards):
            self._read_new_segments()

    def missing(self, shards: Iterable[Version]) -> list[Version]:
        """Return the shards that have no cached index yet."""
        return [shard for shard in shards if shard.path not in self._locations]

    def entry(self, shard: Version) -> Entry:
        name, number = self._locations[shard.path]
        return Entry(self._open.get(name) or open_cached(self._cache, f"{_FOLDER}/{name}"), number)

    def complete(self, threads: int, show: Show, start: StartScan | None = None) -> None:
        """Index the shards that have no cached index, and merge many small index files into one.

        Args:
            start: Starts a scan of remote shards. By default, the shards are local files.
        """
        groups = grouped(list(self._shards.values()))
        if incomplete := [group for group in groups if self.missing(group)]:
            self._scan(incomplete, threads, show, start)
        for group in groups:
            if len(self._segments_of(group)) > _MAX_SEGMENTS_PER_GROUP:
                paths = [shard.path for shard in group]
                self._add(native_index(map(self.entry, group), paths, paths).encode(None))
        self._record_use()

    def _scan(
        self, groups: list[Sequence[Version]], threads: int, show: Show, start: StartScan | None
    ) -> None:
        """Scan the shards that have no index, and divide that work with other processes."""
        tasks = {f"{_FOLDER}/{digest(itertools.chain(*group))}": group for group in groups}
        missing = self.missing(itertools.chain(*groups))
        bytes_left = {key: _total_size(self.missing(group)) for key, group in tasks.items()}
        total = _total_size(missing)
        running: dict[str, ScanJob] = {}
        adding, cancelled = threading.Lock(), threading.Event()
        pool = _core.ThreadPool(min(threads, len(missing)))

        def start_local(shards: list[Version]) -> ScanJob:
            job = _core.ScanJob([os.fsencode(shard.path) for shard in shards])
            pool.submit(job)
            return job

        def is_indexed(key: str) -> bool:
            self._read_new_segments()
            shards = self.missing(tasks[key])
            bytes_left[key] = _total_size(shards)
            return not shards

        def scan(key: str) -> None:
            if shards := self.missing(tasks[key]):
                job = running[key] = (start or start_local)(shards)
                while not job.wait(100):
                    if cancelled.is_set():
                        raise CancelledError
                with adding:
                    self._add(job.segment())
                del running[key]
            bytes_left[key] = 0

        def update_bar() -> None:
            in_progress = sum(job.bytes_done() for job in running.copy().values())
            bar.set(min(total - sum(bytes_left.values()) + in_progress, total))

        with Progress("Indexing", total, "B", show) as bar, contextlib.closing(pool):
            self._cache.share_work(
                {key: key for key in tasks},
                is_indexed,
                scan,
                # Claim only enough groups to keep the scanning threads busy when one group ends.
                threads=1 + math.ceil(threads * len(groups) / len(missing)),
                poll=update_bar,
                cancel=cancelled.set,
            )

    def _add(self, content: bytes) -> None:
        """Store a new index file in the cache, and record which shards it covers."""
        name = segment_name(content)
        self._seen.add(name)
        self._open[name] = segment = store_segment(self._cache, f"{_FOLDER}/{name}", content)
        for number, (path, *_) in enumerate(segment.shards()):
            self._locations[path] = (name, number)

    def _segments_of(self, shards: Iterable[Version]) -> set[str]:
        return {self._locations[shard.path][0] for shard in shards}

    def _record_use(self) -> None:
        """Record which index files these shards use, and delete outdated ones that nobody uses."""
        names = sorted(self._segments_of(self._shards.values()))
        for name in names:
            self._cache.keep(f"{_FOLDER}/{name}")
        if names == self._hinted and not _is_older(self._hint, _MARK_USED_SECONDS):
            return
        with contextlib.suppress(OSError):
            write_atomically(self._hint, json.dumps(names).encode(), durable=False)
            for name in names:
                with contextlib.suppress(OSError):
                    os.utime(self._cache.path(f"{_FOLDER}/{name}"))
            for hint in self._hint.parent.glob("*.json"):
                if _is_older(hint, _UNUSED_SECONDS):
                    self._read_hinted(hint)  # This removes those of its segments that are outdated.
                    remove(hint)

    def _read_hinted(self, hint: Path) -> list[str]:
        """Read the index files that an earlier run listed in the file `hint`. Return the list."""
        try:
            names = [os.path.basename(name) for name in json.loads(hint.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
        for name in names:
            self._read_segment(name)
        return names

    def _read_new_segments(self) -> None:
        """Read the index files that are new in the cache since the last call, largest first."""
        folder, sizes = self._cache.path(_FOLDER), {}
        with contextlib.suppress(OSError):
            for name in set(os.listdir(folder)) - self._seen:
                paths = _paths_by_segment.get(name)
                if paths and self._shards.keys().isdisjoint(paths):
                    self._seen.add(name)
                elif name.endswith(SEGMENT_SUFFIX):
                    with contextlib.suppress(OSError):
                        sizes[name] = os.stat(folder / name).st_size
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            self._read_segment(name)

    def _read_segment(self, name: str) -> None:
        key = f"{_FOLDER}/{name}"
        try:
            segment = open_cached(self._cache, key)
        except ShardError:
            return  # The segment is missing or damaged, so its shards will be scanned again.
        self._seen.add(name)
        stored = segment.shards()
        _paths_by_segment[name] = frozenset(version[0] for version in stored)
        outdated = 0
        for number, version in enumerate(stored):
            if (shard := self._shards.get(version[0])) is None:
                continue
            if not _is_same_version(shard, version):
                outdated += 1
            elif shard.path not in self._locations:
                self._locations[shard.path] = (name, number)
                if len(self._open) < _MAX_OPEN_SEGMENTS:
                    self._open[name] = segment
        if outdated == len(stored) and _is_older(self._cache.path(key), _UNUSED_SECONDS):
            self._cache.remove(key)


def grouped(shards: Sequence[T]) -> list[Sequence[T]]:
    """Split shards into groups. Each group is indexed by one process, into one index file."""
    size = max(_MIN_GROUP_SIZE, math.ceil(len(shards) / _MAX_GROUPS))
    return [shards[start : start + size] for start in range(0, len(shards), size)]


def native_index(
    entries: Iterable[Entry],
    names: Iterable[str],
    paths: Iterable[str],
    seek_files: Sequence[_core.SeekFile] = (),
) -> _core.Index:
    """Combine the indexes of single shards into one C++ object that locates their samples."""
    shards = zip(entries, map(os.fsencode, names), map(os.fsencode, paths), strict=True)
    return _core.Index(((*entry, name, path) for entry, name, path in shards), seek_files)


def segment_name(content: bytes) -> str:
    """Return the file name for an index file, which is a hash of its content.

    Only the first bytes are hashed, because they include a hash of the whole file.
    """
    return hashlib.blake2b(content[:4096], digest_size=12).hexdigest() + SEGMENT_SUFFIX


def open_cached(cache: Cache, key: str) -> _core.Segment:
    """Open a cached index file. It is deleted if it is found to be damaged, now or later."""
    return _core.Segment.open(os.fsencode(cache.path(key)), True)


def store_segment(cache: Cache, key: str, content: bytes) -> _core.Segment:
    """Store an index file in the cache and open it, or keep it in memory if that fails."""
    folder, _, name = key.rpartition("/")

    def write(file: BinaryIO) -> str:
        file.write(content)
        return name

    try:
        cache.put_file(folder, write, lambda path: path.read_bytes() != content, durable=False)
    except OSError as error:
        cache.warn_unwritable(error)
    else:
        with contextlib.suppress(ShardError):  # NFS may still hide another node's file.
            return open_cached(cache, key)
    return _core.Segment.of(content)


def _is_same_version(shard: Version, stored: tuple[str, int, int, int]) -> bool:
    # The size of a remote shard is not compared, because a compressed one has its unpacked size.
    return shard == stored or (
        shard.changed == 0 and shard[2:] == stored[2:] and is_url(shard.path)
    )


def _is_older(path: Path, seconds: float) -> bool:
    try:
        return time.time() - path.stat().st_mtime > seconds
    except OSError:
        return False


def _total_size(shards: Iterable[Version]) -> int:
    return sum(shard.size for shard in shards)

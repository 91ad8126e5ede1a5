"""Builds, stores and opens seek tables, which let a JPEG's decoder skip to a crop.

A seek file has a section for each of several shards, under a key that identifies the shard's
version. docs/reference/formats.md describes the format.
"""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from pyshard import _core
from pyshard._base.errors import DataError, ShardError, logger, warn
from pyshard._base.progress import Progress, Show
from pyshard._index.catalog import grouped
from pyshard._storage.cache import Cache, digest

SEEK_FOLDER = f"seek-v{_core.SEEK_VERSION}"
SEEK_SUFFIX = ".seek"


class NoSeekTablesError(ShardError):
    """JPEG seek tables, which only speed up cropping, cannot be built or stored."""


class SeekTables:
    """Finds and builds the cached tables with which the JPEG decoder skips to a crop.

    Args:
        shards: The numbers of the shards that need tables. The default is all shards.
    """

    def __init__(
        self, index: _core.Index, cache: Cache, shards: Iterable[int] | None = None
    ) -> None:
        self._index, self._cache = index, cache
        self._keys = index.seek_keys(False)
        shards = range(len(self._keys)) if shards is None else shards
        self.jpeg_bytes = {shard: index.jpeg_bytes(shard) for shard in shards}
        self._wanted = {self._keys[shard] for shard in self.jpeg_bytes}
        self._found: dict[int, tuple[_core.SeekFile, int]] = {}  # A file and a section, by key.
        self._seen: set[str] = set()
        self._read_new_files()

    def files(self) -> list[_core.SeekFile]:
        return list({file for file, _ in self._found.values()})

    def section(self, shard: int) -> bytes:
        """Return one shard's JPEG seek tables, which speed up cropping, as the bytes to store."""
        file, number = self._found[self._keys[shard]]
        return file.section(number)

    def size(self) -> int:
        """Return the total size in bytes of the JPEG seek tables of all shards."""
        sections = map(self._found.__getitem__, self._keys)
        return sum(file.section_size(number) for file, number in sections)

    def complete(self, threads: int, show: Show) -> None:
        """Build the missing JPEG seek tables, dividing the work with other processes."""
        shards = range(len(self._keys))
        groups = [group for group in grouped(shards) if self._missing(group)]
        if total := self._bytes_left(shards):
            logger.info("building seek tables for %.1f GB of JPEGs", total / 1e9)

        def is_stored(group: Sequence[int]) -> bool:
            if self._read_new_files():
                bar.set(total - self._bytes_left(shards))
            return not self._missing(group)

        def build(group: Sequence[int]) -> None:
            done = total - self._bytes_left(shards)
            sections = self._build(self._missing(group), pool, lambda size: bar.set(done + size))
            path = self._cache.put_file(
                SEEK_FOLDER, lambda file: write_seek_file(file, sections), _is_damaged
            )
            try:
                self._add(f"{SEEK_FOLDER}/{path.name}", open_seek_file(path))
            except ShardError as error:
                raise NoSeekTablesError(
                    f"the file of JPEG seek tables that was just written cannot be opened: {error}"
                ) from error
            bar.set(total - self._bytes_left(shards))

        tasks = {f"{SEEK_FOLDER}/{digest(self._keys[n] for n in group)}": group for group in groups}
        pool = _core.ThreadPool(threads)
        with Progress("Seek tables", total, "B", show) as bar, contextlib.closing(pool):
            try:
                self._cache.share_work(tasks, is_stored, build)
            except OSError as error:
                if isinstance(error, ShardError):
                    raise
                raise NoSeekTablesError(
                    f"seek tables cannot be stored in {self._cache.path(SEEK_FOLDER)} "
                    f"({error.strerror}). Set cache_dir=, --cache-dir or PYSHARD_CACHE_DIR to a "
                    "writable folder with free space"
                ) from error

    def _missing(self, shards: Iterable[int]) -> list[int]:
        return [n for n in shards if n in self.jpeg_bytes and self._keys[n] not in self._found]

    def _bytes_left(self, shards: Iterable[int]) -> int:
        return sum(self.jpeg_bytes[shard] for shard in self._missing(shards))

    def _build(
        self, shards: list[int], pool: _core.ThreadPool, report: Callable[[int], None]
    ) -> Iterator[tuple[int, bytes]]:
        """Build each shard's JPEG seek tables, and yield them with an ID of the shard's version.

        `report` is called with the number of JPEG bytes that have been read so far.
        """
        done = 0
        jobs: deque[_core.SeekJob] = deque()
        for position, shard in enumerate(shards):
            # The threads continue with the next shard while this shard's section is written.
            for upcoming in shards[position + len(jobs) : position + 2]:
                jobs.append(_core.SeekJob(self._index, upcoming))
                pool.submit(jobs[-1])
            while not jobs[0].wait(100):
                report(done + jobs[0].bytes_done())
            report(done := done + self.jpeg_bytes[shard])
            yield self._keys[shard], jobs.popleft().section()

    def _read_new_files(self) -> bool:
        """Read any new files of JPEG seek tables in the cache. Return True if there were some."""
        files = cached_seek_files(self._cache, self._seen)
        for key, file in files.items():
            self._add(key, file)
        return bool(files)

    def _add(self, cache_key: str, file: _core.SeekFile) -> None:
        """Use the JPEG seek tables in a cached file, or delete the file if any are damaged."""
        numbers = {key: n for n, key in enumerate(file.keys()) if key in self._wanted}
        if all(map(file.is_intact, numbers.values())):
            self._seen.add(cache_key)
            self._found.update((key, (file, number)) for key, number in numbers.items())
        else:
            self._cache.remove(cache_key)


def write_seek_file(file: BinaryIO, sections: Iterable[tuple[int, bytes]]) -> str:
    """Write (shard ID, JPEG seek tables) pairs to `file`, and return a name based on their hash."""
    encoder = _core.SeekFileEncoder()
    file.write(encoder.head())
    for key, section in sections:
        file.write(section)
        encoder.add(key, section)
    file.write(tail := encoder.tail())
    return hashlib.blake2b(tail, digest_size=12).hexdigest() + SEEK_SUFFIX


def open_seek_file(path: Path | str) -> _core.SeekFile:
    return _core.SeekFile(os.fsencode(path))


def cached_seek_files(cache: Cache, skip: Container[str] = ()) -> dict[str, _core.SeekFile]:
    """Open the cached files of JPEG seek tables, by cache key, and delete malformed ones."""
    files = {}
    for key in cache.keys_in(SEEK_FOLDER):
        if key.endswith(SEEK_SUFFIX) and key not in skip:
            try:
                files[key] = open_seek_file(cache.path(key))
            except DataError as error:
                warn_unusable(f"{cache.path(key)}: {error.cause}")
                cache.remove(key)
            except ShardError:
                continue
    return files


def remove_if_damaged(cache: Cache, seek_key: int) -> None:
    """Delete each cached file with damaged JPEG seek tables for the shard with ID `seek_key`."""
    for key, file in cached_seek_files(cache).items():
        if seek_key in (keys := file.keys()) and not file.is_intact(keys.index(seek_key)):
            cache.remove(key)


def warn_unusable(cause: str) -> None:
    warn(
        f"{cause}. Seek tables only speed up the cropping of JPEGs, so the images are the same "
        f"without them. To rebuild the tables, delete the {SEEK_FOLDER} folder in the cache, and "
        "then pass seek_tables=True or run `pyshard index --seek`"
    )


def _is_damaged(path: Path) -> bool:
    try:
        file = open_seek_file(path)
    except DataError:
        return True
    return not all(map(file.is_intact, range(len(file.keys()))))

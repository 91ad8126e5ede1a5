"""Downloads the published seek tables of remote shards, one shard's section at a time.

A seek table lets the JPEG decoder skip to a crop. A seek file has a section of tables per shard.

The cached copy of a seek file starts as a sparse file that has only the header and the directory.
Every process maps it, and so sees a section as soon as any process has filled it in. The decoder
ignores a section until its first word is nonzero, so that word is written last.

The range cache cannot replace these copies, because the decoder needs the header, the sections and
the directory in one mapping. A separate file for each shard would exceed the limit on mappings.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

from pyshard import _core
from pyshard._base.errors import CancelledError, DataError, ShardError, describe, warn
from pyshard._index.seek import SEEK_FOLDER, SEEK_SUFFIX, open_seek_file
from pyshard._storage.cache import digest, flush_to_disk
from pyshard._storage.storage import RemoteFile, Storage, remote_version
from pyshard._storage.stores.store import Stop
from pyshard._storage.threads import Threads

_FOLDER = f"{SEEK_FOLDER}/remote"
_CHUNK_BYTES = 8 << 20
_WORD_BYTES = 4
_THREADS = 2  # These are separate from the storage's threads, so samples never wait for tables.


class RemoteSection(NamedTuple):
    """Where one shard's JPEG seek tables, which speed up cropping, are in a remote file."""

    url: str
    number: int
    sections_in_file: int


class RemoteSeekTables:
    """Downloads JPEG seek tables, which speed up cropping, on this process's background threads.

    An image is decoded without its table until the table has arrived.

    Args:
        sections: The location of each shard's tables, by the shard's number.
    """

    def __init__(
        self, index: _core.Index, sections: dict[int, RemoteSection], storage: Storage
    ) -> None:
        self._downloader = _Downloader(index, storage)
        self._sections = sections
        self._requested: set[int] = set()
        self._threads = Threads(_THREADS)
        self.pid = os.getpid()

    def download(self, shards: Iterable[int]) -> None:
        """Start downloading the JPEG seek tables of these shards, unless that has already begun."""
        if new := [n for n in shards if n not in self._requested and n in self._sections]:
            self._requested.update(new)
            sections = [self._sections[shard] for shard in new]
            self._threads.submit(self._downloader.download, sections, self._downloader.is_filled)

    def repair(self, shard: int) -> None:
        """Start downloading a shard's JPEG seek tables again if their cached copy is damaged."""
        if section := self._sections.get(shard):
            self._threads.submit(self._downloader.download, [section], self._downloader.is_intact)

    def attach(self, shards: Iterable[int]) -> None:
        """Open these shards' JPEG seek tables, which another process is downloading."""
        for url in {section.url for section in filter(None, map(self._sections.get, shards))}:
            self._downloader.try_open(url)

    def __del__(self) -> None:
        self._downloader.stop.set()


class _Downloader:
    """Downloads JPEG seek tables on background threads, on behalf of a `RemoteSeekTables`.

    It must not refer to that object, which could then not be garbage-collected.
    """

    def __init__(self, index: _core.Index, storage: Storage) -> None:
        self.stop = Stop()
        self._index, self._storage, self._cache = index, storage, storage.cache
        self._copies: dict[str, _core.SeekFile] = {}
        self._failed: set[str] = set()

    def try_open(self, url: str) -> bool:
        """Open the cached copy of a remote file of JPEG seek tables, or else return False."""
        with contextlib.suppress(ShardError):
            self._open(url)
        return url in self._copies

    def is_filled(self, section: RemoteSection) -> bool:
        begin, end = self._byte_range(section)
        with open(self._cache.path(_key(section.url)), "rb", buffering=0) as copy:
            return begin == end or any(os.pread(copy.fileno(), _WORD_BYTES, begin))

    def is_intact(self, section: RemoteSection) -> bool:
        return self._open(section.url).is_intact(section.number)

    def download(
        self, sections: list[RemoteSection], is_stored: Callable[[RemoteSection], bool]
    ) -> None:
        """Download the missing JPEG seek tables, dividing the work with other processes."""

        def is_done(section: RemoteSection) -> bool:
            try:
                return section.url in self._failed or is_stored(section)
            except (OSError, ShardError):
                return False

        def run(section: RemoteSection) -> None:
            try:
                self._create_copy(section)
                if not is_stored(section):
                    self._fill(section)
            except (OSError, ShardError) as error:
                self._give_up(section.url, error)

        with contextlib.suppress(CancelledError):
            self._check_stop()
            tasks = {f"{_FOLDER}/{digest([s.url])}-{s.number}": s for s in sections}
            self._cache.share_work(tasks, is_done, run, poll=self._check_stop)

    def _check_stop(self) -> None:
        if self.stop.is_set():
            raise CancelledError

    def _give_up(self, url: str, error: Exception) -> None:
        is_first = not self._failed
        self._failed.add(url)
        if isinstance(error, DataError):
            self._cache.remove(_key(url))
        if is_first:
            warn(
                f"The file of JPEG seek tables {url} cannot be downloaded to "
                f"{self._cache.path(_FOLDER)} ({describe(error)}). These tables only speed up "
                "cropping, so the images are the same without them"
            )

    def _open(self, url: str) -> _core.SeekFile:
        if url not in self._copies:
            self._cache.use(_key(url))
            self._copies[url] = open_seek_file(self._cache.path(_key(url)))
            self._index.attach([self._copies[url]])
        return self._copies[url]

    def _remote(self, url: str) -> RemoteFile:
        [info] = self._storage.info([url])
        return RemoteFile(url, info.size, remote_version(info))

    def _create_copy(self, section: RemoteSection) -> None:
        """Create the cached copy of a remote file of JPEG seek tables, unless it exists.

        Only the file's header and directory are downloaded. Each shard's tables are filled in
        later.
        """
        url = section.url

        def write(copy: BinaryIO) -> str:
            remote = self._remote(url)
            head, tail = _core.SeekFileEncoder.end_sizes(section.sections_in_file)
            if remote.size < head + tail:
                raise DataError("the file is truncated")
            for begin, end in (0, head), (remote.size - tail, remote.size):
                copy.seek(begin)
                copy.write(self._storage.read(remote, begin, end, self.stop))
            return os.path.basename(_key(url))

        def create(url: str) -> None:
            self._cache.put_file(_FOLDER, write, lambda _: not self.try_open(url), durable=False)

        task = {f"{_FOLDER}/{digest([url])}": url}
        self._cache.share_work(task, self.try_open, create, poll=self._check_stop)

    def _byte_range(self, section: RemoteSection) -> tuple[int, int]:
        file = self._open(section.url)
        sizes = list(map(file.section_size, range(len(file.keys()))))
        if len(sizes) != section.sections_in_file:
            raise DataError(
                "the file has a different number of shards than pyshard-index.json lists"
            )
        begin = _core.SeekFileEncoder.end_sizes(0)[0] + sum(sizes[: section.number])
        return begin, begin + sizes[section.number]

    def _fill(self, section: RemoteSection) -> None:
        begin, end = self._byte_range(section)
        remote, first_word = self._remote(section.url), b""
        with open(self._cache.path(_key(section.url)), "r+b") as copy:
            copy.seek(begin + _WORD_BYTES)
            for start in range(begin, end, _CHUNK_BYTES):
                stop = min(start + _CHUNK_BYTES, end)
                chunk = memoryview(self._storage.read(remote, start, stop, self.stop))
                if start == begin:
                    first_word, chunk = bytes(chunk[:_WORD_BYTES]), chunk[_WORD_BYTES:]
                copy.write(chunk)
            flush_to_disk(copy)
            os.pwrite(copy.fileno(), first_word, begin)
        if not self.is_intact(section):
            raise DataError("the downloaded JPEG seek tables are damaged")


def _key(url: str) -> str:
    """Return the cache key for a remote file of JPEG seek tables. Such a file never changes."""
    return f"{_FOLDER}/{digest([url])}{SEEK_SUFFIX}"

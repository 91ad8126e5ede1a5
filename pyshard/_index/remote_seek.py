"""Downloads the published seek tables of remote shards, a shard at a time.

The copy of a seek file starts as its two ends with a hole between. Every process maps it, and so
sees each section as soon as any of them has filled that in. A section counts once its first word
is there, which is written last.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pyshard import _core
from pyshard._base.errors import CancelledError, DataError, ShardError, describe, warn
from pyshard._index import seek_files
from pyshard._storage.cache import digest, remove, temporary_beside
from pyshard._storage.claims import Claims
from pyshard._storage.remote.storage import RemoteShard, Storage, remote_version
from pyshard._storage.remote.threads import Stop, Threads

_CHUNK_BYTES = 8 << 20
_WORD_BYTES = 4
_THREADS = 2  # Not the storage's, where samples would wait behind their tables.


class Place(NamedTuple):
    """Where a shard's section is."""

    file: str
    number: int
    sections: int


class RemoteSeekTables:
    """Works in the background, in one process. Until a table is there, its image goes without."""

    def __init__(self, index: _core.Index, places: dict[int, Place], storage: Storage) -> None:
        self._copier = _Copier(index, storage)
        self._places = places
        self._threads = Threads(_THREADS)
        self.pid = os.getpid()

    def download(self, shards: Iterable[int]) -> None:
        for place in filter(None, map(self._places.get, shards)):
            if place not in self._copier.asked:
                self._copier.asked.add(place)
                self._threads.submit(self._copier.copy, place)

    def attach(self, shards: Iterable[int]) -> None:
        """Use what another process downloads."""
        for file in {place.file for place in filter(None, map(self._places.get, shards))}:
            with contextlib.suppress(ShardError):
                self._copier.open(file)

    def __del__(self) -> None:
        self._copier.stop.set()


class _Copier:
    def __init__(self, index: _core.Index, storage: Storage) -> None:
        self.stop = Stop()
        self.asked: set[Place] = set()
        self._index, self._storage = index, storage
        self._folder = seek_files.folder_in(storage.cache) / "remote"
        self._claims = Claims(self._folder)
        self._opened: dict[str, _core.SeekFile] = {}
        self._given_up: set[str] = set()

    def open(self, file: str) -> _core.SeekFile:
        if file not in self._opened:
            self._opened[file] = _core.SeekFile(os.fsencode(self._path(file)))
            self._index.attach([self._opened[file]])
        return self._opened[file]

    def copy(self, place: Place) -> None:
        path = self._path(place.file)
        if self.stop.is_set() or place.file in self._given_up:
            return
        try:
            with self._claims.fresh() as claims:
                for _, is_mine in claims.in_turn({path.stem: path}, Path.exists):
                    if is_mine:
                        self._start_copy(place, path)
                self._fill(place, path, claims)
        except CancelledError:
            pass
        except (OSError, ShardError) as error:
            is_first = not self._given_up
            self._given_up.add(place.file)
            if isinstance(error, DataError):
                remove(path)
            if is_first:
                warn(
                    f"{place.file} cannot be copied to {self._folder} ({describe(error)}). Images "
                    "are decoded without those seek tables, which is only slower"
                )

    def _path(self, file: str) -> Path:
        """A seek file is named by its content, so it never changes."""
        return self._folder / (digest([file]) + seek_files.SUFFIX)

    def _remote(self, file: str) -> RemoteShard:
        [info] = self._storage.info([file])
        return RemoteShard(file, info.size, remote_version(info))

    def _start_copy(self, place: Place, path: Path) -> None:
        remote = self._remote(place.file)
        head, tail = _core.SeekFileEncoder.end_sizes(place.sections)
        if remote.size < head + tail:
            raise DataError("it is cut short")
        with temporary_beside(path) as temporary:
            with open(temporary, "wb") as copy:
                for begin, end in (0, head), (remote.size - tail, remote.size):
                    copy.seek(begin)
                    copy.write(self._storage.read(remote, begin, end, self.stop))
            os.replace(temporary, path)

    def _fill(self, place: Place, path: Path, claims: Claims) -> None:
        file = self.open(place.file)
        sizes = list(map(file.section_size, range(len(file.keys()))))
        if len(sizes) != place.sections:
            raise DataError("it has other shards than the manifest lists")
        begin = _core.SeekFileEncoder.end_sizes(0)[0] + sum(sizes[: place.number])
        end = begin + sizes[place.number]
        with open(path, "r+b") as copy:
            copy.seek(begin)
            if begin == end or any(copy.read(_WORD_BYTES)):
                return
            if not claims.take(f"{path.stem}-{place.number}"):
                self.asked.discard(place)  # Its holder may not live to finish.
                return
            remote, first_word = self._remote(place.file), b""
            for start in range(begin, end, _CHUNK_BYTES):
                stop = min(start + _CHUNK_BYTES, end)
                chunk = memoryview(self._storage.read(remote, start, stop, self.stop))
                if start == begin:
                    first_word, chunk = bytes(chunk[:_WORD_BYTES]), chunk[_WORD_BYTES:]
                copy.write(chunk)
                claims.keep_alive()
            copy.flush()
            os.fsync(copy.fileno())
            os.pwrite(copy.fileno(), first_word, begin)
        if not file.is_intact(place.number):
            raise DataError("it is damaged")

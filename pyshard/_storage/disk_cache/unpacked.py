"""Stores uncompressed copies of shards that can only be read from the start, for random access.

Those are compressed shards, the output of `pipe:` commands, and files on servers that ignore range
requests. One process writes a shard's uncompressed copy with a `TarWriter`, while the others wait.
The first copy to be finished stays, and its suffix records how decompression ended.

Local and remote shards differ in how space is managed. Native code opens the copy of a local shard
by its path at any time, so that copy is never evicted, and a full cache is an error. The copy of a
remote shard is read through an open file and can be downloaded again, so it can be evicted.
"""

import contextlib
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from pyshard._base.errors import CancelledError, ReadError, ShardError
from pyshard._base.progress import Progress, Show
from pyshard._storage.cache import Cache, digest, remove
from pyshard._storage.disk_cache.ledger import Ledger
from pyshard._storage.file_types import CORRUPT, DAMAGE, decompress
from pyshard._storage.stores.local import LocalStore, Version
from pyshard._storage.stores.store import Stop
from pyshard._storage.temporaries import remove_abandoned

DEFAULT_LIMIT_GB = 100.0
_DAY_SECONDS = 24 * 3600
_MAX_UNUSED_SECONDS = 30 * _DAY_SECONDS
_MAX_SPARE_BYTES = 16 << 20  # A download of unknown size reserves up to this much in advance.
_POLL_SECONDS = 0.05


class TarWriter:
    """Decompresses one shard into a file, and calls `reserve(new_size)` before each write."""

    def __init__(self, name: str, file: BinaryIO, reserve: Callable[[int], None]) -> None:
        self._name, self._file, self._reserve = name, file, reserve
        self.input_bytes = 0

    def write(self, chunks: Iterator[bytes]) -> str:
        """Decompress the shard's `chunks` into the file, and return COMPLETE, TRUNCATED or CORRUPT.

        The file's position is left at the end of the usable bytes.
        """

        def counted() -> Iterator[bytes]:
            for chunk in chunks:
                self.input_bytes += len(chunk)
                yield chunk

        def append(chunk: bytes) -> None:
            self._reserve(self._file.tell() + len(chunk))
            self._file.write(chunk)

        self._file.seek(0)
        self.input_bytes = 0
        if (outcome := decompress(self._name, counted(), append)) == CORRUPT:
            self._file.seek(0)
        self._file.flush()
        return outcome

    def head(self, size: int) -> bytes:
        return os.pread(self._file.fileno(), min(size, self._file.tell()), 0)

    def tail(self, size: int) -> bytes:
        size = min(size, self._file.tell())
        return os.pread(self._file.fileno(), size, self._file.tell() - size)


def damage_of(unpacked_path: str) -> str:
    """Return what went wrong when a shard was decompressed, or an empty string if nothing did."""
    return DAMAGE[os.path.splitext(unpacked_path)[1]]


def _find(stem: Path) -> Path | None:
    return next(filter(os.path.exists, map(stem.with_suffix, DAMAGE)), None)


@contextlib.contextmanager
def _explain_write_errors(name: str, folder: Path, option: str) -> Iterator[None]:
    try:
        yield
    except ShardError:
        raise
    except OSError as error:
        raise ReadError(
            f"the shard cannot be unpacked into {folder} ({error}); set {option} to a writable "
            "folder with enough free space",
            name,
        ) from error


class LocalUnpacker:
    """Unpacks local compressed shards into the cache, which several nodes may share.

    Nodes can have different files at the same path, so one path can have several unpacked copies.
    Each host that reads a copy creates an empty marker file, VERSION.HOST-INODE.used, next to it.
    The marker is deleted when that host finds the shard rewritten, or after 30 days without use.
    A copy is deleted with its last marker.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache, self._folder = cache, cache.path("unpacked")
        self._host = digest([socket.gethostname(), os.getuid()])
        self._shards: list[Version] = []
        self._copies: dict[Version, Path] = {}
        self._writers: list[TarWriter] = []
        self._stop = Stop()
        self._allowance = 0.0  # The bytes that may be written before the folder is measured again.
        self._allowance_lock = threading.Lock()

    def unpack(self, shards: Sequence[Version], threads: int, show: Show) -> dict[str, str]:
        """Return the path of each shard's uncompressed copy, and create the missing copies."""
        self._shards = list(dict.fromkeys(shards))
        for shard in self._shards:
            self._cache.keep(f"{self._folder.name}/{digest([shard.path])}")
            with contextlib.suppress(OSError):  # The cache may be read-only.
                self._mark_used(shard)
        if missing := {digest(s): s for s in self._shards if not self._is_published(s)}:
            with Progress("Unpacking", sum(s.size for s in missing.values()), "B", show) as bar:
                self._cache.share_work(
                    missing,
                    self._is_published,
                    self._unpack_one,
                    threads=threads,
                    poll=lambda: bar.set(self._bytes_read()),
                    cancel=self._stop.set,
                    progress=self._bytes_read,
                )
        return {shard.path: str(self._copies[shard]) for shard in shards}

    def _stem(self, shard: Version) -> Path:
        return self._folder / digest([shard.path]) / digest(shard)

    def _is_published(self, shard: Version) -> bool:
        """Return True if a shard's uncompressed copy is finished and can be indexed.

        The copy's temporary hard link must be gone too, because removing that link changes the
        file's ctime, which the index records.
        """
        if path := _find(self._stem(shard)):
            self._copies[shard] = path
        return path is not None and path.stat().st_nlink <= 1

    def _bytes_read(self) -> int:
        return sum(writer.input_bytes for writer in self._writers)

    def _unpack_one(self, shard: Version) -> None:
        if shard in self._copies:
            return
        stem = self._stem(shard)

        def write(file: BinaryIO) -> str:
            writer = TarWriter(
                shard.path, file, lambda end: self._reserve(shard, end - file.tell())
            )
            self._writers.append(writer)
            with LocalStore().read(shard.path, self._stop) as content:
                outcome = writer.write(content.chunks)
            file.truncate()
            return stem.name + outcome

        with _explain_write_errors(shard.path, self._folder, "cache_dir= or PYSHARD_CACHE_DIR"):
            folder = str(stem.parent.relative_to(self._cache.folder))
            self._copies[shard] = self._cache.put_file(folder, write)

    def _mark_used(self, shard: Version) -> None:
        """Record that this host uses a shard's uncompressed copy, and delete unused older copies.

        This runs at most once a day for each version of the shard.
        """
        reader = f".{self._host}-{os.stat(shard.path).st_ino}.used"
        marker = self._stem(shard).with_suffix(reader)
        if marker.exists() and time.time() - marker.stat().st_mtime < _DAY_SECONDS:
            return
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        for files in self._other_versions(shard):
            markers = [path for path in files if path.suffix == ".used"]
            expired = [m for m in markers if m.name.endswith(reader) or _has_expired(m)]
            for path in files if expired == markers else expired:
                remove(path)

    def _remove_outdated(self, shard: Version) -> None:
        """Free space by deleting the uncompressed copies of a shard's earlier versions.

        A copy counts as an earlier version if this host has used it, or if it came from the same
        inode. That can delete a copy that another host still uses, because inode numbers and host
        names are not unique. So this is only done when the cache is full.
        """
        own = f".{self._host}-", f"-{os.stat(shard.path).st_ino}.used"
        for files in self._other_versions(shard):
            if any(part in path.name for path in files for part in own):
                for path in files:
                    remove(path)

    def _other_versions(self, shard: Version) -> list[list[Path]]:
        """Return a list of cached files for each other version of the shard at this path."""
        stem, files = self._stem(shard), defaultdict(list)
        for path in stem.parent.glob("[!.]*"):
            files[path.name.partition(".")[0]].append(path)
        return [paths for version, paths in files.items() if version != stem.name]

    def _reserve(self, shard: Version, size: int) -> None:
        """Raise if writing `size` more bytes would take the unpacked shards over their size limit.

        The cache folder is measured only now and then, and more often as it gets close to the
        limit.
        """
        if self._stop.is_set():
            raise CancelledError
        with self._allowance_lock:
            self._allowance -= size
            if self._allowance >= 0:
                return
            limit = _local_limit_bytes()
            if (room := limit - self._bytes_used() - size) < 0:
                for each in self._shards:
                    self._remove_outdated(each)
                room = limit - self._bytes_used() - size
            if room < 0:
                raise ShardError(
                    f"the unpacked shards in {self._folder} would exceed the limit of "
                    f"PYSHARD_UNPACK_LIMIT_GB={limit / 1e9:g}; increase that environment "
                    "variable, or empty that folder",
                    shard.path,
                )
            self._allowance = room / 16

    def _bytes_used(self) -> int:
        remove_abandoned(self._folder.glob("*/.*.part"))
        used = 0
        for path in self._folder.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                used += 0 if path.suffix == ".used" else path.stat().st_size
        return used


def _has_expired(marker: Path) -> bool:
    try:
        return time.time() - marker.stat().st_mtime > _MAX_UNUSED_SECONDS
    except FileNotFoundError:
        return True


def _local_limit_bytes() -> float:
    value = os.environ.get("PYSHARD_UNPACK_LIMIT_GB") or DEFAULT_LIMIT_GB
    try:
        return float(value) * 1e9
    except ValueError:
        raise ValueError(f"PYSHARD_UNPACK_LIMIT_GB must be a number, not {value!r}") from None


class _NoRoomError(Exception):
    """A download does not fit in the disk cache, because other running downloads fill it."""


class RemoteUnpacker:
    """Unpacks remote shards into the node's disk cache, and evicts the least recently used."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._folder = ledger, ledger.folder / "whole"
        self._claims, self._cache = Cache(ledger.folder), Cache(ledger.folder.parent)

    def open(
        self, name: str, key: str, size: int, download: Callable[[TarWriter], str], stop: Stop
    ) -> tuple[FileIO, str]:
        """Open a shard's uncompressed copy, and download it first if it is not cached.

        Args:
            size: The size of the uncompressed tar, or 0 if that is not known.
            download: Passes the shard's bytes to `TarWriter.write`, and returns its result.

        Returns:
            The file, which stays readable after eviction, and a description of any damage.
        """
        opened: tuple[FileIO, str] | None = None
        # A command that had to be run again could give other samples.
        self._cache.keep(f"{self._ledger.folder.name}/{self._folder.name}/{key}")

        def is_open(_: object) -> bool:
            nonlocal opened
            opened = opened or self._open_cached(key)
            return opened is not None

        def poll() -> None:
            if stop.is_set() and not opened:
                raise CancelledError

        def store(may_wait: bool) -> None:
            nonlocal opened
            try:
                opened = self._store(name, key, size, download, stop if may_wait else None)
            except _NoRoomError:  # If several downloads waited for room, they could deadlock.
                self._claims.share_work({"room": True}, is_open, store, poll=poll)

        with _explain_write_errors(name, self._ledger.folder, "disk_cache_dir in storage_options"):
            self._claims.share_work({key: False}, is_open, store, poll=poll)
        assert opened is not None
        return opened

    def delete_outputs(self, launch_name: str) -> None:
        """Delete the cached output of all `pipe:` commands that the given job has run."""
        self._ledger.delete(f"{self._folder.name}/*-{launch_name}*")

    def _open_cached(self, key: str) -> tuple[FileIO, str] | None:
        with contextlib.suppress(FileNotFoundError):
            if path := _find(self._folder / key):
                file = FileIO(path)
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                return file, DAMAGE[path.suffix]
        return None

    def _store(
        self,
        name: str,
        key: str,
        size: int,
        download: Callable[[TarWriter], str],
        wait: Stop | None,
    ) -> tuple[FileIO, str]:
        """Download a shard into the disk cache. If it is full, raise unless `wait` is given."""
        limit, reserved = self._ledger.max_bytes, 0

        def reserve(needed: int) -> None:
            nonlocal reserved
            if needed <= reserved:
                return
            if needed > limit:
                raise ReadError(
                    "the shard must be stored whole in the disk cache, but it is larger than "
                    f"disk_cache_gb={limit / 1e9:g}; increase that in storage_options",
                    name,
                )
            spare = 0 if needed == size else min(needed // 8, _MAX_SPARE_BYTES, limit - needed)
            while not self._ledger.reserve(part, needed + spare):
                if wait is None:
                    raise _NoRoomError
                if wait.wait(_POLL_SECONDS):
                    raise CancelledError
            reserved = needed + spare

        with self._ledger.new_part() as part:
            reserve(size)
            outcome = download(TarWriter(name, part, reserve))
            self._ledger.publish(part, self._folder / (key + outcome))
            return self._open_cached(key) or (FileIO(os.dup(part.fileno())), DAMAGE[outcome])

"""Keeps the downloads in a folder within a size limit, across all the processes of a node.

A download is written to a temporary file under parts/, which is called a part. The part is first
extended to the size that was reserved for it, and is moved to its final path when it is complete.

The locks are `flock` locks, which the system releases when a process is killed. They are taken on
files that hold data, which `filelock` does not support.
"""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from pyshard._storage.cache import link_or_rename

_SUBFOLDERS = "ranges", "whole"  # Each file or folder directly in these is evicted as a unit.
_RESCAN_SECONDS = 60.0


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Lock a file and yield its descriptor. Without `wait`, raise BlockingIOError if it is held."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Otherwise a forked child would keep the lock.
    finally:
        os.close(descriptor)


class Ledger:
    """Tracks the total size of a folder's files, and evicts the least recently used ones."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._used = 0  # This is only valid inside `_transaction`.
        self._newest_first: list[tuple[float, Path]] = []
        self._last_scan = float("-inf")

    @contextlib.contextmanager
    def new_part(self) -> Iterator[BinaryIO]:
        """Yield an empty temporary file for a download. Call `reserve` before writing to it.

        The file is removed when the block ends, unless `publish` has moved it.
        """
        for name in ("parts", *_SUBFOLDERS):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        path = self.folder / "parts" / uuid.uuid4().hex
        with contextlib.ExitStack() as stack:
            with self._transaction():  # Until it is locked, the part would look abandoned.
                stack.enter_context(locked(path))
            try:
                with open(path, "r+b") as part:
                    yield part
            finally:
                if path.exists():
                    with self._transaction():
                        self._remove(path)

    def reserve(self, part: BinaryIO, size: int, unused_since: float | None = None) -> bool:
        """Resize a download's temporary file, or return False if eviction cannot make room.

        With `unused_since`, only entries that were last used before that time are evicted.
        """
        if size > self.max_bytes:
            return False
        with self._transaction():
            growth = size - os.fstat(part.fileno()).st_size
            if growth > 0 and not self._make_room(growth, unused_since):
                return False
            os.ftruncate(part.fileno(), size)
            self._used += growth
            return True

    def publish(self, part: BinaryIO, path: Path) -> None:
        """Trim a download to the bytes written, and move it to `path` unless that exists."""
        part.flush()
        if part.tell() != os.fstat(part.fileno()).st_size:
            self.reserve(part, part.tell())
        os.fsync(part.fileno())
        with self._transaction():
            path.parent.mkdir(exist_ok=True)
            if link_or_rename(Path(part.name), path):
                Path(part.name).unlink(missing_ok=True)

    def delete(self, pattern: str) -> None:
        """Delete the cached files whose relative paths match a glob."""
        with self._transaction():
            for path in list(self.folder.glob(pattern)):
                self._remove(path)

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Delete some cached files, and the folders of ranges that are then empty."""
        with self._transaction():
            for path in paths:
                self._remove(path)
                if path.parent.parent != self.folder:
                    with contextlib.suppress(OSError):
                        path.parent.rmdir()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """Lock the file that records the cache's total size, and update that size after the block.

        If this process dies inside the block, the next process adds up the files' sizes again.
        """
        with locked(self.folder / "ledger") as ledger:
            total = os.pread(ledger, 32, 0).strip()
            os.pwrite(ledger, b"?", 0)
            self._used = int(total) if total.isdigit() else self._count()
            yield
            os.pwrite(ledger, b"%-31d\n" % self._used, 0)

    def _count(self) -> int:
        return sum(_size_of(self.folder / name) for name in ("parts", *_SUBFOLDERS))

    def _make_room(self, size: int, unused_since: float | None) -> bool:
        if self._used + size <= self.max_bytes:
            return True
        if unused_since is None or time.monotonic() - self._last_scan > _RESCAN_SECONDS:
            self._scan()
        while self._used + size > self.max_bytes and self._newest_first:
            last_use, path = self._newest_first[-1]
            if unused_since is not None and last_use >= unused_since:
                break
            self._newest_first.pop()
            with contextlib.suppress(FileNotFoundError):
                if unused_since is None or path.stat().st_mtime < unused_since:
                    self._remove(path)
        return self._used + size <= self.max_bytes

    def _scan(self) -> None:
        """Delete unfinished downloads of dead processes, and sort cached files by last use."""
        for part in (self.folder / "parts").iterdir():
            with contextlib.suppress(BlockingIOError), locked(part, wait=False):
                self._remove(part)
        entries = [entry for name in _SUBFOLDERS for entry in (self.folder / name).iterdir()]
        self._newest_first = sorted(((e.stat().st_mtime, e) for e in entries), reverse=True)
        if not entries:  # The user may have deleted them.
            self._used = self._count()
        self._last_scan = time.monotonic()

    def _remove(self, path: Path) -> None:
        self._used -= _size_of(path)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    try:
        return sum(map(_size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    except FileNotFoundError:
        return 0

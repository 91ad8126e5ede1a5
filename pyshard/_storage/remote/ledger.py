"""Keeps the files of a folder within a size limit, for all the processes of a node.

A file is written under parts/, where it already has the size that was granted to it, and then
renamed. Locks are flock's, which the system releases when a process is killed.
"""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

KINDS = ("ranges", "whole")  # Folders whose entries are evicted, each as one.
_LISTING_SECONDS = 60.0
_UNKNOWN = b"?"


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Yield the file's descriptor. Without `wait`, BlockingIOError says that another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it to a forked child.
    finally:
        os.close(descriptor)


class Ledger:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._used = 0  # Only under the lock.
        self._oldest_last: list[tuple[float, Path]] = []
        self._listed = float("-inf")

    @contextlib.contextmanager
    def part(self) -> Iterator["PartialFile"]:
        """A new file, which is removed unless it is kept."""
        for name in ("parts", *KINDS):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        path = self.folder / "parts" / uuid.uuid4().hex
        with contextlib.ExitStack() as stack:
            with self._account():  # Or it could be taken for a dead one before it is locked.
                part = PartialFile(self, path, stack.enter_context(locked(path)))
            try:
                yield part
            finally:
                if path.exists():
                    with self._account():
                        self._remove(path)

    def resize(self, descriptor: int, size: int, unused_since: float | None) -> bool:
        """Evicts what has not been used since then or, with None, whatever is oldest."""
        with self._account():
            growth = size - os.fstat(descriptor).st_size
            if growth > 0 and not self._make_room(growth, unused_since):
                return False
            os.ftruncate(descriptor, size)
            self._used += growth
            return True

    def rename(self, part: Path, path: Path) -> None:
        with self._account():
            path.parent.mkdir(exist_ok=True)
            self._remove(path)
            os.rename(part, path)

    def discard(self, pattern: str) -> None:
        """Delete the entries that match a glob."""
        with self._account():
            for path in list(self.folder.glob(pattern)):
                self._remove(path)

    @contextlib.contextmanager
    def _account(self) -> Iterator[None]:
        """The total is unknown meanwhile. If the process dies, the next one counts again."""
        with locked(self.folder / "ledger") as ledger:
            total = os.pread(ledger, 32, 0).strip()
            os.pwrite(ledger, _UNKNOWN, 0)
            self._used = int(total) if total.isdigit() else self._count()
            yield
            os.pwrite(ledger, b"%-31d\n" % self._used, 0)

    def _count(self) -> int:
        return sum(_size_of(self.folder / name) for name in ("parts", *KINDS))

    def _make_room(self, size: int, unused_since: float | None) -> bool:
        if self._used + size <= self.limit:
            return True
        if unused_since is None or time.monotonic() - self._listed > _LISTING_SECONDS:
            self._take_stock()
        while self._used + size > self.limit and self._oldest_last:
            used, path = self._oldest_last[-1]
            if unused_since is not None and used >= unused_since:
                break
            self._oldest_last.pop()
            with contextlib.suppress(FileNotFoundError):
                if unused_since is None or path.stat().st_mtime < unused_since:
                    self._remove(path)
        return self._used + size <= self.limit

    def _take_stock(self) -> None:
        for part in (self.folder / "parts").iterdir():
            with contextlib.suppress(BlockingIOError), locked(part, wait=False):
                self._remove(part)  # Its writer is dead.
        entries = [entry for kind in KINDS for entry in (self.folder / kind).iterdir()]
        self._oldest_last = sorted(((e.stat().st_mtime, e) for e in entries), reverse=True)
        if not entries:  # The user may have deleted them.
            self._used = self._count()
        self._listed = time.monotonic()

    def _remove(self, path: Path) -> None:
        self._used -= _size_of(path)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class PartialFile:
    def __init__(self, ledger: Ledger, path: Path, descriptor: int) -> None:
        self._ledger, self._path = ledger, path
        self.descriptor = descriptor
        self.granted = 0
        self.written = 0

    def grant(self, size: int, unused_since: float | None = None) -> bool:
        if size > self._ledger.limit or not self._ledger.resize(
            self.descriptor, size, unused_since
        ):
            return False
        self.granted = size
        return True

    def write(self, data: bytes | memoryview) -> None:
        """Within what was granted."""
        rest = memoryview(data)
        while rest:
            count = os.pwrite(self.descriptor, rest, self.written)
            self.written, rest = self.written + count, rest[count:]

    def keep(self, path: Path) -> None:
        if self.written != self.granted:
            self.grant(self.written)
        os.fsync(self.descriptor)
        self._ledger.rename(self._path, path)


def _size_of(path: Path) -> int:
    try:
        return sum(map(_size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    except FileNotFoundError:
        return 0

"""The signed URLs that the Hub has given, shared by the processes of one user on one node.

They are secrets while they last. So they lie in a private temporary folder, and not in the cache,
which people share and copy.
"""

import contextlib
import json
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pyshard._storage.remote.ledger import locked
from pyshard._storage.remote.replies import SILENT, RequestError

_KEPT_SECONDS = 2 * 3600  # The Hub signs for an hour.
_MOST_BYTES = 1 << 16


class Location(NamedTuple):
    url: str
    tag: str | None  # The Hub's, which does not depend on the server that has the bytes.
    commit: str | None
    time: float


class Locations:
    def __init__(self, silence_seconds: float) -> None:
        self._silence_seconds = silence_seconds
        self.own: dict[str, Location] = {}  # By the file's URL.
        self._turns: dict[str, threading.Lock] = {}
        self._folder = Path(tempfile.gettempdir(), f"pyshard-{os.getuid()}")
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir() if self._is_private() else ():
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink(missing_ok=True)

    def find(
        self,
        url: str,
        key: str,
        is_current: Callable[[Location], bool],
        resolve: Callable[[], Location],
    ) -> tuple[Location, bool]:
        """A current one, and whether `resolve` had to give it. One thread asks; the others wait."""
        lock = self._turns.setdefault(url, threading.Lock())
        with turn(lock, self._silence_seconds), self._file(key) as file:
            for location in filter(None, (self.own.get(url), _read(file))):
                if is_current(location):
                    self.own[url] = location
                    return location, False
            location = self.own[url] = resolve()
            if file is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(file, 0)
                    os.pwrite(file, json.dumps(location).encode(), 0)
            return location, True

    @contextlib.contextmanager
    def _file(self, key: str) -> Iterator[int | None]:
        """Without one, each process asks for itself."""
        with contextlib.ExitStack() as stack:
            file, deadline = None, time.monotonic() + self._silence_seconds
            with contextlib.suppress(OSError):
                while file is None and self._is_private() and time.monotonic() < deadline:
                    try:
                        file = stack.enter_context(locked(self._folder / key, wait=False))
                    except BlockingIOError:
                        time.sleep(0.01)
            yield file

    def _is_private(self) -> bool:
        self._folder.mkdir(0o700, exist_ok=True)
        status = self._folder.lstat()
        return status.st_uid == os.getuid() and status.st_mode & ~0o7700 == stat.S_IFDIR


@contextlib.contextmanager
def turn(lock: threading.Lock, seconds: float) -> Iterator[None]:
    """While the Hub is silent to one thread, the tries of those behind it run out too."""
    if not lock.acquire(timeout=seconds):
        raise RequestError(None, SILENT)
    try:
        yield
    finally:
        lock.release()


def _read(file: int | None) -> Location | None:
    try:
        return None if file is None else Location(*json.loads(os.pread(file, _MOST_BYTES, 0)))
    except (OSError, ValueError, TypeError):
        return None

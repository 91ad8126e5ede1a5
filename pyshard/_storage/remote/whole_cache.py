"""Plain tars on the local disk, of shards that can only be read from their start."""

import contextlib
import os
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from pyshard._base.errors import CancelledError, ShardError
from pyshard._storage.compression import DAMAGE
from pyshard._storage.remote.ledger import Ledger, PartialFile, locked
from pyshard._storage.remote.threads import Stop

_GROWTH_BYTES = 16 << 20
_PAUSE_SECONDS = 0.05


class _NoRoom(Exception):
    pass


class Sink:
    """Takes a shard's bytes, and gets them room as they come."""

    def __init__(self, part: PartialFile, make_room: Callable[[int], None]) -> None:
        self._part, self._make_room = part, make_room

    def restart(self) -> None:
        self._part.written = 0

    def head(self, size: int) -> bytes:
        return os.pread(self._part.descriptor, min(size, self._part.written), 0)

    def tail(self, size: int) -> bytes:
        size = min(size, self._part.written)
        return os.pread(self._part.descriptor, size, self._part.written - size)

    def write(self, chunk: bytes) -> None:
        if (size := self._part.written + len(chunk)) > self._part.granted:
            self._make_room(size)
        self._part.write(chunk)


# It writes a shard, and returns the suffix that tells how that ended.
Download = Callable[[Sink], str]


class WholeCache:
    """The least recently used shard makes room. One process downloads, and the others wait."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def find(self, key: str) -> tuple[FileIO, str] | None:
        """The open file, which outlives its eviction, and what is wrong with the shard."""
        for suffix, damage in DAMAGE.items():
            with contextlib.suppress(FileNotFoundError):
                file = FileIO(self._ledger.folder / "whole" / (key + suffix))
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                return file, damage
        return None

    def open(
        self, name: str, key: str, size: int, download: Download, stop: Stop
    ) -> tuple[FileIO, str]:
        """As `find`, after a download if need be. `size` is 0 where it is not known."""
        try:
            if found := self.find(key):
                return found
            with self._turn(key[:3], stop):
                if found := self.find(key):
                    return found
                with contextlib.suppress(_NoRoom):
                    return self._fill(name, key, size, download, None)
                # Unfinished downloads fill the cache. Only one of them may wait for room.
                with self._turn("room", stop):
                    return self._fill(name, key, size, download, stop)
        except ShardError:
            raise
        except OSError as error:
            raise ShardError(
                f"it cannot be stored in {self._ledger.folder} ({error}); set disk_cache_dir in "
                "storage_options to a folder with room",
                name,
            ) from error

    @contextlib.contextmanager
    def _turn(self, what: str, stop: Stop) -> Iterator[None]:
        path = self._ledger.folder / "locks" / what
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            while not _try_lock(stack, path):
                if stop.wait(_PAUSE_SECONDS):
                    raise CancelledError
            yield

    def _fill(
        self, name: str, key: str, size: int, download: Download, waiting: Stop | None
    ) -> tuple[FileIO, str]:
        limit = self._ledger.limit

        def make_room(needed: int) -> None:
            if needed > limit:
                raise ShardError(
                    f"it has to be stored whole, and is larger than disk_cache_gb={limit / 1e9:g}; "
                    "raise that in storage_options",
                    name,
                )
            spare = 0 if needed == size else min(needed // 8, _GROWTH_BYTES, limit - needed)
            while not part.grant(needed + spare):
                if waiting is None:
                    raise _NoRoom
                if waiting.wait(_PAUSE_SECONDS):
                    raise CancelledError

        with self._ledger.part() as part:
            make_room(size)
            suffix = download(Sink(part, make_room))
            part.keep(self._ledger.folder / "whole" / (key + suffix))
            return FileIO(os.dup(part.descriptor)), DAMAGE[suffix]


def _try_lock(stack: contextlib.ExitStack, path: Path) -> bool:
    try:
        stack.enter_context(locked(path, wait=False))
    except BlockingIOError:
        return False
    return True

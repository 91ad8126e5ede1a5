"""Caches byte ranges of remote files on the local disk, exactly as they were downloaded."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pyshard._base.errors import warn
from pyshard._storage.disk_cache.ledger import Ledger

_REGION_BYTES = 16 << 20  # Each region of a file has a folder for its ranges.
_IDLE_SECONDS = 600

Needs = Callable[[int, int], bool]  # Returns whether the caller needs any byte in a range.


class RangeCache:
    """A disk cache of downloaded byte ranges, which never evicts a range that this job has used.

    Each epoch reads everything once. If new ranges evicted this job's older ones, nearly every
    range would be gone before it was needed again.
    """

    def __init__(self, ledger: Ledger, job_start: float) -> None:
        self._ledger = ledger
        self._job_start = job_start
        self._is_writable = True

    def read(
        self,
        key: str,
        begin: int,
        end: int,
        download: Callable[[int, int], Any],
        needs: Needs | None,
    ) -> Any:
        """Return a byte range of a remote file, and download only the parts that are not cached.

        If `needs(start, stop)` is False for such a part, it is filled with zeros instead.
        """
        parts = []
        for start, stop, data in list(self._split(key, begin, end)):
            if data is None and needs is not None and not needs(start, stop):
                data = bytes(stop - start)
            if data is None:
                data = download(start, stop)
                self._store(key, start, memoryview(data))
            parts.append(data)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _folder(self, key: str, region: int) -> Path:
        return self._ledger.folder / "ranges" / f"{key}-{region}"

    def _split(self, key: str, begin: int, end: int) -> Iterator[tuple[int, int, bytes | None]]:
        """Split a byte range into (start, stop, data) parts. `data` is None if it is not cached."""
        for first, last, path in self._cached_ranges(key, begin, end):
            start, stop = max(first, begin), min(last, end)
            if start >= stop:
                continue
            data = b""
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), stop - start, start - first)
                if len(data) < stop - start:  # The file is damaged, so let a download replace it.
                    self._ledger.delete(os.path.relpath(path, self._ledger.folder))
            if len(data) < stop - start:  # It may also have been evicted just now.
                continue
            if begin < start:
                yield begin, start, None
            yield start, stop, data
            begin = stop
        if begin < end:
            yield begin, end, None

    def _cached_ranges(self, key: str, begin: int, end: int) -> list[tuple[int, int, str]]:
        found = []
        for region in _regions(begin, end):
            folder = self._folder(key, region)
            with contextlib.suppress(OSError):
                for name in os.listdir(folder):
                    first, _, last = name.partition("-")
                    if first.isdigit() and last.isdigit():
                        found.append((int(first), int(last), f"{folder}/{name}"))
                os.utime(folder)
        return sorted(found)

    def _store(self, key: str, begin: int, data: memoryview) -> None:
        unused_since = min(self._job_start, time.time() - _IDLE_SECONDS)
        end = begin + len(data)
        for region in _regions(begin, end) if self._is_writable else ():
            start = max(begin, region * _REGION_BYTES)
            stop = min(end, (region + 1) * _REGION_BYTES)
            try:
                with self._ledger.new_part() as part:
                    if self._ledger.reserve(part, stop - start, unused_since):
                        part.write(data[start - begin : stop - begin])
                        self._ledger.publish(part, self._folder(key, region) / f"{start}-{stop}")
            except OSError as error:
                if self._is_writable:
                    self._is_writable = False
                    warn(
                        f"downloads are no longer cached, because {self._ledger.folder} cannot be "
                        f"written ({error}); set disk_cache_dir in storage_options to a writable "
                        "folder with free space"
                    )
                return


def _regions(begin: int, end: int) -> range:
    return range(begin // _REGION_BYTES, (end - 1) // _REGION_BYTES + 1)

"""Ranges of remote shards, on the local disk, just as they were downloaded."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pyshard._base.errors import warn
from pyshard._storage.remote.ledger import Ledger

_REGION_BYTES = 16 << 20  # Of a shard, in one folder.
_IDLE_SECONDS = 600

Needs = Callable[[int, int], bool]  # Whether any bytes between a begin and an end matter.


class RangeCache:
    """When it is full, it evicts only what was idle before this run.

    Each epoch reads everything once, so replacing this run's ranges with one another would make
    nearly every read a miss.
    """

    def __init__(self, ledger: Ledger, opened: float) -> None:
        self._ledger = ledger
        self._opened = opened
        self._writable = True

    def read(
        self,
        key: str,
        begin: int,
        end: int,
        download: Callable[[int, int], Any],
        needs: Needs | None,
    ) -> Any:
        """Downloads only what is missing. None if `download` gives that."""
        parts = []
        for start, stop, data in list(self._cover(key, begin, end)):
            if data is None and needs is not None and not needs(start, stop):
                data = bytes(stop - start)
            if data is None:
                if (data := download(start, stop)) is None:
                    return None
                self._store(key, start, memoryview(data))
            parts.append(data)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _folder(self, key: str, region: int) -> Path:
        return self._ledger.folder / "ranges" / f"{key}-{region}"

    def _cover(self, key: str, begin: int, end: int) -> Iterator[tuple[int, int, bytes | None]]:
        """Consecutive ranges, with their bytes where the cache has them."""
        for first, last, path in self._stored(key, begin, end):
            start, stop = max(first, begin), min(last, end)
            if start >= stop:
                continue
            data = b""
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), stop - start, start - first)
            if len(data) < stop - start:  # Evicted just now.
                continue
            if begin < start:
                yield begin, start, None
            yield start, stop, data
            begin = stop
        if begin < end:
            yield begin, end, None

    def _stored(self, key: str, begin: int, end: int) -> list[tuple[int, int, str]]:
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
        unused_since = min(self._opened, time.time() - _IDLE_SECONDS)
        end = begin + len(data)
        for region in _regions(begin, end) if self._writable else ():
            start = max(begin, region * _REGION_BYTES)
            stop = min(end, (region + 1) * _REGION_BYTES)
            try:
                with self._ledger.part() as part:
                    if part.grant(stop - start, unused_since):
                        part.write(data[start - begin : stop - begin])
                        part.keep(self._folder(key, region) / f"{start}-{stop}")
            except OSError as error:
                if self._writable:
                    self._writable = False
                    warn(f"nothing more is cached in {self._ledger.folder}: {error}")
                return


def _regions(begin: int, end: int) -> range:
    return range(begin // _REGION_BYTES, (end - 1) // _REGION_BYTES + 1)

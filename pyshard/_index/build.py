"""Scans the shards that the cache does not know, sharing the work with other processes."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from pyshard import _core
from pyshard._base.progress import Progress, Show
from pyshard._index.catalog import Catalog, native_index
from pyshard._storage.cache import digest
from pyshard._storage.claims import Claims
from pyshard._storage.files import Version

T = TypeVar("T")

_GROUPS = 256
_SMALLEST_GROUP = 16
_MOST_SEGMENTS_A_GROUP = 4


def grouped(shards: Sequence[T]) -> list[Sequence[T]]:
    """Cut shards into the groups that are claimed, scanned and stored together."""
    size = max(_SMALLEST_GROUP, math.ceil(len(shards) / _GROUPS))
    return [shards[start : start + size] for start in range(0, len(shards), size)]


class Job(Protocol):
    def wait(self, timeout_ms: int, /) -> bool: ...
    def bytes_done(self) -> int: ...
    def segment(self) -> bytes: ...


Start = Callable[[list[Version]], Job]


class _Scan(NamedTuple):
    claim: str
    shards: list[Version]
    job: Job


def complete(
    catalog: Catalog,
    shards: Sequence[Version],
    threads: int,
    show: Show,
    start: Start | None = None,
) -> None:
    """Make `catalog` hold all of `shards`, in a bounded number of segments.

    `start` starts the scan of shards that are not local files.
    """
    groups = grouped(list(dict.fromkeys(shards)))
    if missing := catalog.missing(shard for group in groups for shard in group):
        with Progress("Indexing", sum(shard.size for shard in missing), "B", show) as progress:
            _scan(catalog, groups, threads, progress, start)
    for group in groups:
        if len(catalog.segments_of(group)) > _MOST_SEGMENTS_A_GROUP:
            paths = [shard.path for shard in group]
            catalog.add(native_index(map(catalog.entry, group), paths, paths).encode(None))
    catalog.save_manifest()


def _scan(
    catalog: Catalog,
    groups: list[Sequence[Version]],
    threads: int,
    bar: Progress,
    start: Start | None,
) -> None:
    waiting = deque(
        (digest(shard.path for shard in group), missing)
        for group in groups
        if (missing := catalog.missing(group))
    )
    running: deque[_Scan] = deque()
    pool = _core.ThreadPool(min(threads, sum(len(shards) for _, shards in waiting)))

    def start_here(shards: list[Version]) -> Job:
        job = _core.ScanJob([os.fsencode(shard.path) for shard in shards])
        pool.submit(job)
        return job

    done = 0
    with Claims(catalog.folder) as claims:
        try:
            while waiting or running:
                for _ in range(len(waiting)):
                    # Claim only enough to keep the threads busy past the oldest scan's end.
                    if running and sum(len(scan.shards) for scan in list(running)[1:]) >= threads:
                        break
                    claim, shards = waiting.popleft()
                    if not claims.take(claim):
                        waiting.append((claim, shards))
                        continue
                    catalog.refresh()
                    missing = catalog.missing(shards)
                    done += sum(shard.size for shard in shards) - sum(s.size for s in missing)
                    if not missing:
                        claims.release(claim)
                        continue
                    running.append(_Scan(claim, missing, (start or start_here)(missing)))
                if running and running[0].job.wait(100):
                    scan = running.popleft()
                    catalog.add(scan.job.segment())
                    claims.release(scan.claim)
                    done += sum(shard.size for shard in scan.shards)
                elif waiting and not running:
                    time.sleep(0.05)
                claims.keep_alive()
                bar.set(done + sum(scan.job.bytes_done() for scan in running))
        finally:
            pool.close()

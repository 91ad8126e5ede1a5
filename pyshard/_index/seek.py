"""Makes the seek tables that a cache lacks, sharing the work with other processes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pyshard import _core
from pyshard._base.errors import ShardError, logger
from pyshard._base.progress import Progress, Show
from pyshard._index import seek_files
from pyshard._index.build import grouped
from pyshard._storage.cache import digest, remove, remove_abandoned
from pyshard._storage.claims import Claims


class NoSeekTablesError(ShardError):
    """They can't be made here. The shards can be read all the same."""


class SeekTables:
    """Those of an index's shards in a cache: of all, or of `shards`."""

    def __init__(
        self, index: _core.Index, cache: Path, shards: Iterable[int] | None = None
    ) -> None:
        self._index = index
        self._cache = cache
        self._keys = index.seek_keys(False)
        self._found: dict[int, tuple[_core.SeekFile, int]] = {}
        self._seen: set[Path] = set()
        wanted = range(len(self._keys)) if shards is None else shards
        self.jpeg_bytes = {shard: index.jpeg_bytes(shard) for shard in wanted}
        self._refresh()
        self._total = self._bytes_left()

    def files(self) -> list[_core.SeekFile]:
        return list({file for file, _ in self._found.values()})

    def section(self, shard: int) -> bytes:
        file, number = self._found[self._keys[shard]]
        return file.section(number)

    def size(self) -> int:
        places = map(self._found.__getitem__, self._keys)
        return sum(file.section_size(number) for file, number in places)

    def complete(self, threads: int, show: Show) -> None:
        if "jpeg" not in _core.CODECS:
            raise NoSeekTablesError("seek tables need a pyshard that was built with libjpeg-turbo")
        groups = {digest(self._keys[n] for n in g): g for g in grouped(range(len(self._keys)))}
        groups = {claim: group for claim, group in groups.items() if self._missing(group)}
        if self._total:
            logger.info("making seek tables for %.1f GB of JPEGs", self._total / 1e9)
        pool = _core.ThreadPool(threads)
        folder = seek_files.folder_in(self._cache)
        remove_abandoned(folder.glob(".*.part"))
        with Progress("Seek tables", self._total, "B", show) as bar, Claims(folder) as claims:
            try:
                for group, is_mine in claims.in_turn(groups, self._has_all):
                    if is_mine:
                        seek_files.write(
                            folder, self._make(self._missing(group), pool, claims, bar)
                        )
                        self._refresh()
                    bar.set(self._total - self._bytes_left())
            except OSError as error:
                if isinstance(error, ShardError):
                    raise
                raise NoSeekTablesError(
                    f"seek tables cannot be stored in {folder} ({error.strerror}); set cache_dir=, "
                    "--cache-dir or PYSHARD_CACHE_DIR to a folder with room"
                ) from error
            finally:
                pool.close()

    def _has_all(self, shards: Sequence[int]) -> bool:
        if self._missing(shards):
            self._refresh()
        return not self._missing(shards)

    def _missing(self, shards: Sequence[int]) -> list[int]:
        return [n for n in shards if n in self.jpeg_bytes and self._keys[n] not in self._found]

    def _bytes_left(self) -> int:
        return sum(self.jpeg_bytes[shard] for shard in self._missing(range(len(self._keys))))

    def _make(
        self, shards: list[int], pool: _core.ThreadPool, claims: Claims, bar: Progress
    ) -> Iterator[tuple[int, bytes]]:
        done = self._total - self._bytes_left()
        jobs: deque[_core.SeekJob] = deque()
        for place, shard in enumerate(shards):
            # The threads go on with the next shard while this one's section is being written.
            for ahead in shards[place + len(jobs) : place + 2]:
                jobs.append(_core.SeekJob(self._index, ahead))
                pool.submit(jobs[-1])
            finished = False
            while not finished:
                finished = jobs[0].wait(100)
                claims.keep_alive()
                bar.set(done + jobs[0].bytes_done())
            done += self.jpeg_bytes[shard]
            yield self._keys[shard], jobs.popleft().section()

    def _refresh(self) -> None:
        """Take in new files. One with a damaged section goes, and its tables are made again."""
        wanted = {self._keys[shard] for shard in self.jpeg_bytes}
        for path, file in seek_files.cached(self._cache, self._seen).items():
            self._seen.add(path)
            numbers = {key: n for n, key in enumerate(file.keys()) if key in wanted}
            if all(map(file.is_intact, numbers.values())):
                self._found.update((key, (file, n)) for key, n in numbers.items())
            else:
                self._seen.remove(path)
                remove(path)

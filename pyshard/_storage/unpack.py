"""Compressed shards, which are unpacked once into the cache so that they can be read at random."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, BinaryIO

from pyshard._base.errors import CancelledError, ShardError
from pyshard._base.progress import Progress, Show
from pyshard._storage.cache import (
    digest,
    flush_to_disk,
    hold,
    remove,
    remove_abandoned,
    temporary_beside,
)
from pyshard._storage.claims import Claims
from pyshard._storage.compression import CORRUPT, DAMAGE, unpack_stream
from pyshard._storage.files import Version

DEFAULT_TOTAL_GB = 100.0


def damage_of(unpacked: str) -> str:
    return DAMAGE[os.path.splitext(unpacked)[1]]


class Unpacker:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "unpacked"
        self._read: dict[str, int] = {}
        self._allowance = 0.0  # What may be written before the folder is measured again.
        self._lock = threading.Lock()  # Guards it.
        self._cancelled = False

    def unpack(self, shards: Sequence[Version], threads: int, show: Show) -> dict[str, str]:
        """Map each compressed shard's path to that of its plain tar."""
        if waiting := [shard for shard in dict.fromkeys(shards) if not self._find(shard)]:
            with Progress("Unpacking", sum(shard.size for shard in waiting), "B", show) as bar:
                self._unpack_all(waiting, threads, bar)
        return {shard.path: str(self._find(shard)) for shard in shards}

    def _stem(self, shard: Version) -> Path:
        return self._folder / digest([shard.path]) / digest(shard)

    def _find(self, shard: Version) -> Path | None:
        return next(filter(os.path.exists, map(self._stem(shard).with_suffix, DAMAGE)), None)

    def _unpack_all(self, shards: list[Version], threads: int, bar: Progress) -> None:
        for shard in shards:  # Copies of a shard's earlier versions.
            for old in self._stem(shard).parent.glob("[!.]*"):
                if old.stem != self._stem(shard).name:
                    remove(old)
        with ThreadPoolExecutor(threads) as pool:
            pending = {pool.submit(self._unpack_once, shard) for shard in shards}
            try:
                while pending:
                    done, pending = wait(pending, 0.1, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    bar.set(sum(self._read.copy().values()))
            finally:
                self._cancelled = True

    def _unpack_once(self, shard: Version) -> None:
        with Claims(self._folder.parent) as claims:
            while not self._cancelled and not claims.take(digest(shard)):
                time.sleep(0.05)
            stem = self._stem(shard)
            if not self._cancelled and not self._find(shard):
                try:
                    with (
                        temporary_beside(stem) as temporary,
                        open(shard.path, "rb") as packed,
                        open(temporary, "wb") as out,
                    ):
                        hold(out)
                        suffix = self._copy(shard, packed, out, claims)
                        flush_to_disk(out)
                        os.replace(temporary, stem.with_suffix(suffix))
                except OSError as error:
                    raise ShardError(
                        f"it cannot be unpacked into {self._folder} ({error}); set cache_dir= or "
                        "PYSHARD_CACHE_DIR to a folder with room",
                        shard.path,
                    ) from error
        self._read[shard.path] = shard.size

    def _copy(self, shard: Version, packed: BinaryIO, out: IO[bytes], claims: Claims) -> str:
        def write(chunk: bytes) -> None:
            if self._cancelled:
                raise CancelledError
            self._take_room(shard, len(chunk))
            out.write(chunk)
            self._read[shard.path] = packed.tell()
            claims.keep_alive()

        suffix = unpack_stream(shard.path, iter(lambda: packed.read(1 << 16), b""), write)
        if suffix == CORRUPT:
            out.truncate(0)
        return suffix

    def _take_room(self, shard: Version, size: int) -> None:
        """Other processes write here too, so the folder is measured ever more often as it fills."""
        with self._lock:
            self._allowance -= size
            if self._allowance >= 0:
                return
            if (room := _total_limit() - self._bytes_used() - size) < 0:
                raise ShardError(
                    f"the unpacked shards in {self._folder} would pass the limit of "
                    f"PYSHARD_UNPACK_LIMIT_GB={_total_limit() / 1e9:g}; raise it, or empty that "
                    "folder",
                    shard.path,
                )
            self._allowance = room / 16

    def _bytes_used(self) -> int:
        remove_abandoned(self._folder.glob("*/.*.part"))
        used = 0
        for path in self._folder.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        return used


def _total_limit() -> float:
    value = os.environ.get("PYSHARD_UNPACK_LIMIT_GB") or DEFAULT_TOTAL_GB
    try:
        return float(value) * 1e9
    except ValueError:
        raise ValueError(f"PYSHARD_UNPACK_LIMIT_GB must be a number, not {value!r}") from None

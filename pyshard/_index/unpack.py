"""Compressed shards, which are unpacked once into the cache so that they can be read at random."""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any, BinaryIO

from pyshard._errors import CancelledError, ShardError
from pyshard._index.cache import (
    Claims,
    digest,
    flush_to_disk,
    hold,
    remove,
    remove_abandoned,
    temporary_beside,
)
from pyshard._index.catalog import Version
from pyshard._progress import Progress, Show

_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"

# How the unpacking ended is part of the file's name.
WHOLE, CUT, CORRUPT = ".tar", ".cut", ".corrupt"
DAMAGE = {
    WHOLE: "",
    CUT: "the compressed file is cut short",
    CORRUPT: "the compressed data is corrupt",
}

GROWTH_LIMIT = 500
GROWTH_FLOOR_BYTES = 1 << 30
DEFAULT_TOTAL_GB = 100.0


def opener_of(path: str) -> Callable[[BinaryIO], Any] | None:
    with open(path, "rb", buffering=0) as file:
        return opener_for(file.read(16), path)


def opener_for(head: bytes, name: str) -> Callable[[BinaryIO], Any] | None:
    """Tell the compression by content."""
    if head.startswith(_ZSTANDARD):
        raise ShardError("Zstandard is not supported; unpack the shard with `zstd -d`", name)
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)


def unpack_stream(name: str, chunks: Iterator[bytes], write: Callable[[bytes], object]) -> str:
    """Write the plain tar, whether or not it comes compressed. Returns how that ended."""
    head = b""
    while len(head) < 16 and (chunk := next(chunks, b"")):
        head += chunk
    source = _Chunks(itertools.chain([head], chunks))
    opener: Callable[[BinaryIO], Any] = opener_for(head, name) or (lambda plain: plain)
    written = 0
    with opener(io.BufferedReader(source, 1 << 20)) as stream:
        while True:
            try:
                chunk = stream.read1(1 << 20)
            except EOFError:
                return CUT
            except (OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None) or isinstance(error, ShardError):
                    raise
                deque(chunks, maxlen=0)  # A command that failed is the better explanation.
                return CORRUPT  # A wrong checksum does not say which bytes are right.
            if not chunk:
                deque(chunks, maxlen=0)  # A command reports its failure at the very end.
                return WHOLE
            write(chunk)
            if (written := written + len(chunk)) > max(
                GROWTH_FLOOR_BYTES, GROWTH_LIMIT * source.count
            ):
                raise ShardError(
                    f"it unpacks to over the limit of {GROWTH_LIMIT} times its size; "
                    "if that is right, unpack it yourself",
                    name,
                )


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self.count += size
        return size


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

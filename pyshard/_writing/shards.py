"""Writes tar shards. A shard appears complete or not at all, and never replaces another file.

The bytes of a tar depend only on the names and the contents of its members.
"""

import errno
import io
import itertools
import os
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pyshard._storage.cache import link_or_rename, remove
from pyshard._storage.temporaries import temporary_in

Members = Iterable[tuple[str, bytes | Path]]  # Each extension, with its bytes or a file to copy.

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 1 << 20
_PADDING = [bytes(-size % tarfile.BLOCKSIZE) for size in range(tarfile.BLOCKSIZE)]
# The header of a member without a name, size, time or owner, and the parts that all headers share.
_BLANK = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_BLANK_CHECKSUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])
_MODE, _TIME, _REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]


class RepeatedKeyError(ValueError):
    """Two samples in one shard have the same key."""


class _SourceFile(NamedTuple):
    path: Path
    size: int


class TarSample(NamedTuple):
    """One sample, ready to write to a tar: the header, content and padding of each of its files."""

    key: str
    parts: list[bytes | _SourceFile]
    size: int
    has_files: bool


def serialize_sample(key: str, members: Members) -> TarSample:
    """Lay out a sample's files for a tar. Contents that are given as paths are not read yet."""
    parts: list[bytes | _SourceFile] = []
    total, has_files = 0, False
    for extension, source in members:
        content: bytes | _SourceFile
        if isinstance(source, bytes):
            content, size = source, len(source)
        else:
            content, has_files = _SourceFile(source, size := source.stat().st_size), True
        header = _tar_header(f"{key}.{extension}", size)
        padding = _PADDING[size % tarfile.BLOCKSIZE]
        parts += header, content, padding
        total += len(header) + size + len(padding)
    return TarSample(key, parts, total, has_files)


def _tar_header(name: str, size: int) -> bytes:
    """Return a member's tar header. The tarfile module gives the same bytes, but is much slower."""
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    text, digits = name.encode(), b"%011o" % size
    checksum = _BLANK_CHECKSUM + sum(text) + sum(digits)
    return b"%b%b%b%b%06o%b" % (text.ljust(100, b"\0"), _MODE, digits, _TIME, checksum, _REST)


class TarBuilder:
    """Buffers the samples of one tar, and writes them by calling `write_at(data, offset)`.

    If that call is interrupted, the same bytes are written again at the same offset.
    """

    def __init__(self, write_at: Callable[[bytes, int], object]) -> None:
        self._write_at = write_at
        self.keys: dict[str, None] = {}
        self.size = 0
        # The unwritten parts and their offset. An interrupt cannot update just half of a tuple.
        self._buffer: tuple[list[bytes], int] = [], 0

    def add(self, sample: TarSample) -> None:
        if sample.key in self.keys:
            raise RepeatedKeyError(
                f"the key {sample.key!r} is in this shard already, and readers would merge the two "
                "samples; give each sample its own key"
            )
        self.keys[sample.key] = None
        self.size += sample.size
        if not sample.has_files:
            self._buffer[0].extend(sample.parts)  # type: ignore[arg-type]
        else:
            for part in sample.parts:
                self._buffer[0].append(part) if isinstance(part, bytes) else self._copy(part)
        if self.size - self._buffer[1] >= _CHUNK_BYTES:
            self._flush()

    def end(self) -> None:
        self._flush()
        self._write_at(_END_OF_ARCHIVE, self._buffer[1])

    def _flush(self) -> None:
        parts, offset = self._buffer
        self._write_at(data := b"".join(parts), offset)
        self._buffer = [], offset + len(data)

    def _copy(self, source: _SourceFile) -> None:
        with open(source.path, "rb") as file:
            left = source.size
            while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                self._buffer[0].append(chunk)
                if left := left - len(chunk):
                    self._flush()
            if left or file.read(1):
                raise OSError(f"{source.path} changed while it was being read; run pack again")


class ShardFile:
    """One shard that is being written. Its file has a hidden name until `publish` renames it.

    The file is unbuffered, so a forked child has no data to flush into it at exit. If the process
    is killed, the hidden file stays, so that readers of the folder report the loss.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = temporary_in(folder)
        self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        self.tar = TarBuilder(self._write_at)
        self.is_finishing = False
        self._published: Path | None = None

    def publish(self, paths: Iterator[Path]) -> Path:
        """Finish writing the shard, and rename it to the first of `paths` that does not exist yet.

        If this is interrupted, it is safe to call it again.
        """
        self.is_finishing = True
        if not self._is_published():
            self.tar.end()
            os.fsync(self._file.fileno())
            self._link_to_free_path(paths)
        self.discard()
        assert self._published is not None
        return self._published

    def discard(self) -> None:
        remove(self._path)
        self._file.close()

    def _link_to_free_path(self, paths: Iterator[Path]) -> None:
        for path in paths:
            self._published = path
            if link_or_rename(self._path, path):
                return
        cause = "another writer created this shard in the meantime; choose another name"
        raise FileExistsError(errno.EEXIST, cause, str(path))

    def _is_published(self) -> bool:
        return bool(self._published) and (not self._path.exists() or self._path.stat().st_nlink > 1)

    def _write_at(self, data: bytes, offset: int) -> None:
        self._file.seek(offset)
        _write_all(self._file, data)


def _write_all(file: io.FileIO, data: bytes) -> None:
    """Write all of the data to an unbuffered file, whose own `write` may stop early."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


class ShardSeries:
    """Writes samples into numbered shards, and starts a new shard whenever one is full.

    A sample that is larger than `max_bytes` gets a shard of its own.
    """

    def __init__(
        self, folder: Path, prefix: str, max_samples: int | None, max_bytes: float | None
    ) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._max_samples, self._max_bytes = max_samples, max_bytes
        self._names = (folder / f"{prefix}{number:05}.tar" for number in itertools.count())
        self._shard: ShardFile | None = None
        self.paths: list[Path] = []
        self.is_closed = False
        # The Writer's finaliser may take this lock, because by then nothing else can hold it.
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, sample: TarSample) -> None:
        if self._pid != os.getpid():
            raise ValueError(
                "this Writer was created in another process; create one in this process, with its "
                "own name="
            )
        with self._lock:
            if self.is_closed:
                raise ValueError("this Writer is closed; create a new one to write more samples")
            if (shard := self._shard) and (shard.is_finishing or self._is_full(shard.tar, sample)):
                self._finish(shard)
            shard = self._shard = self._shard or ShardFile(self._folder)
            try:
                shard.tar.add(sample)
            except OSError as error:
                raise self._abort(shard, error) from error
            if self._max_samples and len(shard.tar.keys) >= self._max_samples:
                self._finish(shard)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            self.is_closed = True
            if self._shard:
                self._finish(self._shard) if self._shard.tar.keys else self.discard()

    def discard(self) -> None:
        if self._shard:
            self._shard.discard()
        self._shard, self.is_closed = None, True

    def _is_full(self, tar: TarBuilder, sample: TarSample) -> bool:
        new_size = tar.size + sample.size + len(_END_OF_ARCHIVE)
        return bool(self._max_bytes and tar.size and new_size > self._max_bytes)

    def _finish(self, shard: ShardFile) -> None:
        try:
            self.paths, self._shard = [*self.paths, shard.publish(self._names)], None
        except OSError as error:
            raise self._abort(shard, error) from error

    def _abort(self, shard: ShardFile, error: OSError) -> OSError:
        """Delete the unfinished shard, and return an error that says which samples are lost."""
        shard.discard()
        self.discard()
        if not error.errno or error.filename:  # The error is about an input file.
            return error
        keys = shard.tar.keys
        return OSError(
            error.errno,
            f"{error.strerror}, so the last {len(keys):,} samples, starting at the key "
            f"{next(iter(keys))!r}, were not written; write them again to a disk with free space",
            str(self._folder),
        )

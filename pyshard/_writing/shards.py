"""Tar files that appear whole or not at all, and never in the place of another."""

import contextlib
import errno
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pyshard._storage.cache import remove, temporary_in
from pyshard._writing.tars import END, Sample, Tar

Compress = Callable[[Any], Any]  # Wraps a file.


class ShardFile:
    """It has a hidden name until `publish`. It buffers nothing that a forked child would write.

    If the process is killed, the hidden file stays, so that readers of the folder report the loss.
    """

    def __init__(self, folder: Path, compress: Compress | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = temporary_in(folder)
        self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        self._packer = compress and compress(_Whole(self._file))
        self.tar = Tar(self._put) if not self._packer else Tar(in_sequence(self._packer.write))
        self.is_ending = False
        self._published: Path | None = None

    def publish(self, paths: Iterator[Path]) -> Path:
        """Under the first of `paths` that is free. After an interrupt, call it again."""
        self.is_ending = True
        if not self._is_published():
            self.tar.end()
            if self._packer:
                self._packer.close()
            os.fsync(self._file.fileno())
            self._name(paths)
        self.discard()
        assert self._published is not None
        return self._published

    def discard(self) -> None:
        remove(self._path)
        self._file.close()

    def _name(self, paths: Iterator[Path]) -> None:
        for path in paths:
            self._published = path
            with contextlib.suppress(FileExistsError):
                return _rename_to_new(self._path, path)
        raise FileExistsError(errno.EEXIST, "another writer has made it meanwhile", str(path))

    def _is_published(self) -> bool:
        return bool(self._published) and (not self._path.exists() or self._path.stat().st_nlink > 1)

    def _put(self, data: bytes, offset: int) -> None:
        self._file.seek(offset)
        _Whole(self._file).write(data)


def in_sequence(write: Callable[[bytes], object]) -> Callable[[bytes, int], None]:
    """A stream cannot go back, so an interrupt in mid-write spoils it."""
    expected = 0

    def put(data: bytes, offset: int) -> None:
        nonlocal expected
        if offset != expected:
            raise OSError("an interrupt cut a write short, so this tar is lost; write it again")
        expected += len(data)
        write(data)

    return put


class _Whole:
    """An unbuffered file may take only a part."""

    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


def _rename_to_new(source: Path, path: Path) -> None:
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:  # Some file systems have no links.
        if os.path.lexists(path):
            raise FileExistsError from None
        os.rename(source, path)


class Shards:
    """Fills one shard after another. A sample of more than `most_bytes` gets one of its own."""

    def __init__(
        self, folder: Path, prefix: str, most_samples: int | None, most_bytes: float | None
    ) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._most_samples, self._most_bytes = most_samples, most_bytes
        self._names = (folder / f"{prefix}{number:05}.tar" for number in itertools.count())
        self._shard: ShardFile | None = None
        self.paths: list[Path] = []
        self.is_closed = False
        self._lock = threading.Lock()  # A finaliser takes it only once nothing else can.
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, sample: Sample) -> None:
        if self._pid != os.getpid():
            raise ValueError("this writer is another process's; make one here, with its own name")
        with self._lock:
            if self.is_closed:
                raise ValueError("this writer is closed; make a new one")
            if (shard := self._shard) and (shard.is_ending or self._is_full(shard.tar, sample)):
                self._finish(shard)
            shard = self._shard = self._shard or ShardFile(self._folder)
            try:
                shard.tar.add(sample)
            except OSError as error:
                raise self._failure(shard, error) from error
            if self._most_samples and len(shard.tar.keys) >= self._most_samples:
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

    def _is_full(self, tar: Tar, sample: Sample) -> bool:
        most = self._most_bytes
        return bool(most and tar.size and tar.size + sample.size + len(END) > most)

    def _finish(self, shard: ShardFile) -> None:
        try:
            self.paths, self._shard = [*self.paths, shard.publish(self._names)], None
        except OSError as error:
            raise self._failure(shard, error) from error

    def _failure(self, shard: ShardFile, error: OSError) -> OSError:
        shard.discard()
        self.discard()
        if not error.errno or error.filename:  # Of a source.
            return error
        keys = shard.tar.keys
        return OSError(
            error.errno,
            f"{error.strerror}, so the last {len(keys):,} samples, from {next(iter(keys))!r} on, "
            "are not written; write them again where there is room",
            str(self._folder),
        )

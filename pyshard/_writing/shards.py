"""Tar files that appear whole or not at all, and never in the place of another."""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pyshard._storage.cache import hold, remove_abandoned, temporary_beside
from pyshard._writing.tars import END, Sample, Tar

Compress = Callable[[Any], Any]  # Wraps a file.


class ShardFile:
    """It has a hidden name until `publish`. It buffers nothing that a forked child would write."""

    def __init__(self, folder: Path, compress: Compress | None = None) -> None:
        self._stack = contextlib.ExitStack()
        self._path = self._stack.enter_context(temporary_beside(folder / "shard"))
        self._file = self._stack.enter_context(open(self._path, "xb", buffering=0))  # noqa: SIM115
        hold(self._file)
        self._packer = compress and compress(_Whole(self._file))
        self.tar = Tar(self._put)

    def publish(self, paths: Iterator[Path]) -> Path:
        """Under the first of `paths` that is free."""
        with self._stack:
            self.tar.end()
            if self._packer:
                self._packer.close()
            os.fsync(self._file.fileno())
            for path in paths:
                with contextlib.suppress(FileExistsError):
                    _rename_to_new(self._path, path)
                    return path
        raise FileExistsError(errno.EEXIST, "another writer has made it meanwhile", str(path))

    def discard(self) -> None:
        self._stack.close()

    def _put(self, data: bytes, offset: int) -> None:
        if self._packer:
            self._packer.write(data)
            return
        self._file.seek(offset)
        _Whole(self._file).write(data)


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
        folder.mkdir(parents=True, exist_ok=True)
        remove_abandoned(folder.glob(".*.part"))

    def add(self, sample: Sample) -> None:
        if self.is_closed or self._pid != os.getpid():
            raise ValueError("this writer is closed, or is another process's; make a new one")
        if (shard := self._shard) and self._is_full(shard.tar, sample):
            self._finish(shard)
        shard = self._shard = self._shard or ShardFile(self._folder)
        try:
            shard.tar.add(sample)
        except OSError as error:
            raise self._failure(shard, error) from error
        if len(shard.tar.keys) == self._most_samples:
            self._finish(shard)

    def close(self) -> None:
        self.is_closed = True
        if self._shard and self._pid == os.getpid():
            self._finish(self._shard) if self._shard.tar.keys else self._shard.discard()

    def discard(self) -> None:
        if self._shard:
            self._shard.discard()
        self._shard, self.is_closed = None, True

    def _is_full(self, tar: Tar, sample: Sample) -> bool:
        most = self._most_bytes
        return bool(most and tar.size and tar.size + sample.size + len(END) > most)

    def _finish(self, shard: ShardFile) -> None:
        self._shard = None
        try:
            self.paths.append(shard.publish(self._names))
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

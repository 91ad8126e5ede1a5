"""Bytes that are read, or downloaded, before their samples are decoded. It imports no torch."""

import errno
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from pyshard import _core
from pyshard._base.errors import (
    CancelledError,
    OutOfMemoryError,
    ShardNotFoundError,
    TransientError,
    describe,
)
from pyshard._base.types import Ints
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.remote.storage import RemoteShard, Storage
from pyshard._storage.remote.threads import Stop

# How a failure crosses the native code, which raises the same kind again.
_CODES = {ShardNotFoundError: errno.ENOENT, TransientError: errno.EAGAIN, MemoryError: errno.ENOMEM}


class Readable(Protocol):
    """Shards, and the members to take from their samples."""

    index: ShardIndex

    @property
    def spec(self) -> _core.ReadSpec: ...


class Fetch:
    """The members that some samples of one reading need. Neighbours take one read.

    Reading stops when nothing refers to it any more.
    """

    def __init__(
        self,
        reading: Readable,
        samples: Ints,
        indices: Ints,
        memory: _core.BufferPool,
        sparing: bool = False,
    ) -> None:
        self._stop = Stop()
        self._index = reading.index
        self.seek_tables = (
            reading.index.remote_seek_tables() if reading.spec.uses_seek_tables() else None
        )
        try:
            self.native = _core.Fetch(reading.spec, samples, indices, memory, sparing)
        except MemoryError as error:
            cause = f"{error}, to read ahead; lower read_ahead_mb in storage_options"
            raise reading.index.error(int(samples[0]), cause, OutOfMemoryError) from None
        self.size = self.native.size()

    def start(self, readers: _core.ThreadPool | None = None) -> "Fetch":
        """Without `readers`, local shards are read by the caller, now."""
        index = self._index
        by_task: dict[Any, list[tuple[int, int, int]]] = {}
        shards: dict[int, tuple[RemoteShard, bool]] = {}
        pieces = self.native.remote_pieces()
        for piece, shard, begin, end in pieces:
            if shard not in shards:
                shards[shard] = index.remote(shard), index.storage.is_packed(index.names[shard])
            # A shard that is stored whole is read in one go, before it can be evicted.
            task = (shard, None if shards[shard][1] else piece)
            by_task.setdefault(task, []).append((piece, begin, end))
        download = _Download(index.storage, self.native, self._stop)
        for (shard, _), ranges in by_task.items():
            index.storage.threads.submit(download, shard, shards[shard][0], ranges)
        if self.seek_tables:
            self.seek_tables.download(shards)
        if len(pieces) < self.native.reads():
            if readers is None:
                self.native.work()
            else:
                readers.submit(self.native)
        return self

    def wait(self) -> None:
        while not self.native.wait_for_all(100):  # Python handles signals in between.
            pass

    def cancel(self) -> None:
        self._stop.set()
        self.native.cancel()

    def __del__(self) -> None:
        self._stop.set()


class _Download:
    """Fills the remote pieces of a fetch, from several threads."""

    def __init__(self, storage: Storage, fetch: _core.Fetch, stop: Stop) -> None:
        self._storage, self._fetch, self._stop = storage, fetch, stop
        # Set once a server is given up, or each read in the queue would wait out its own timeout.
        self._given_up: tuple[str, str] | None = None  # The shard and the cause.

    def __call__(self, number: int, shard: RemoteShard, ranges: list[tuple[int, int, int]]) -> None:
        fetch = self._fetch
        try:
            if self._given_up:
                name, cause = self._given_up
                raise TransientError(
                    cause if name == shard.name else f"given up after {name}: {cause}"
                )
            pairs = [(begin, end) for _, begin, end in ranges]
            needs = functools.partial(fetch.needs, number)
            pieces = self._storage.read_each(shard, pairs, self._stop, needs)
            for (piece, _, _), data in zip(ranges, pieces, strict=True):
                fetch.fill(piece, data)
        except CancelledError:
            fetch.cancel()
        except BaseException as error:  # Whatever it is, the decoding threads must hear of it.
            if isinstance(error, TransientError) and not self._given_up:
                self._given_up = shard.name, error.cause
            code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 0)
            for piece, _, _ in ranges:
                fetch.fail(piece, describe(error).encode(errors="backslashreplace"), code)


class PackedFetch(NamedTuple):
    """One batch's members of one reading, on their way to a worker process."""

    content: bytes
    failures: list[tuple[int, bytes, int]]

    @classmethod
    def pack(cls, reading: Readable, samples: Ints, sources: Sequence[Fetch]) -> "PackedFetch":
        for source in sources:
            source.wait()
        return cls(*_by_member(reading, samples).native.copy_out([s.native for s in sources]))

    def unpack(self, reading: Readable, samples: Ints) -> Fetch:
        fetch = _by_member(reading, samples)
        for failure in self.failures:
            fetch.native.fail(*failure)
        fetch.native.fill_all(self.content)
        if fetch.seek_tables:
            fetch.seek_tables.attach(shard for _, shard, _, _ in fetch.native.remote_pieces())
        return fetch


def on_demand(reading: Readable, samples: Ints, sparing: bool = False) -> Fetch:
    """For remote samples that nobody saw coming."""
    return Fetch(reading, samples, samples, _spare_memory, sparing).start()


def _by_member(reading: Readable, samples: Ints) -> Fetch:
    return Fetch(reading, samples, np.empty(0, np.int64), _spare_memory)


_spare_memory = _core.BufferPool(1)

Fetched: TypeAlias = Mapping[tuple[int, int], list[Fetch] | PackedFetch]  # By binding and reading.

"""Reads or downloads the bytes of samples before they are decoded.

Commands that do not need torch use this module, so it must not import torch.
"""

import errno
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import (
    CancelledError,
    OutOfMemoryError,
    ShardNotFoundError,
    TransientError,
    describe,
)
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.storage import RemoteFile, Storage
from pyshard._storage.stores.store import Stop

# A download error passes through the native code as an errno, and is raised again as the same type.
_ERRNO_BY_TYPE = {
    ShardNotFoundError: errno.ENOENT,
    TransientError: errno.EAGAIN,
    MemoryError: errno.ENOMEM,
}
_on_demand_buffers = _core.BufferPool(1)

# The number of a read within its fetch, and the byte offsets in the shard where it begins and ends.
_Read: TypeAlias = tuple[int, int, int]


class Readable(Protocol):
    """A set of indexed shards, together with which of each sample's files to read from them."""

    index: ShardIndex

    @property
    def spec(self) -> _core.ReadSpec: ...


class Fetch:
    """Loads the files of some samples from their tars into memory, merging neighbouring reads.

    Downloads stop when the last reference to this object is gone.

    Args:
        reading: The shards, and which of each sample's files to read.
        samples: The numbers of the samples in `reading.index`.
        indices: The positions of the same samples in their dataset. Neighbours in the dataset share
            a read, even if there is a gap between them. If empty, each file is read separately.
        memory: The pool that supplies the buffer.
        sparing: Merge only neighbours in the shard, so that no other sample's bytes are read.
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
            cause = f"{error} while reading ahead. Lower read_ahead_mb in storage_options."
            raise reading.index.error(int(samples[0]), cause, OutOfMemoryError) from None
        self.size = self.native.size()

    def start(self, readers: _core.ThreadPool | None = None) -> "Fetch":
        """Start downloading from remote shards, and reading local shards on the `readers` pool.

        Without a pool, the calling thread reads the local shards before this method returns.
        """
        index = self._index
        reads_by_task: dict[Any, list[_Read]] = {}
        shards: dict[int, tuple[RemoteFile, bool]] = {}
        remote_reads = self.native.remote_pieces()
        for read, shard, begin, end in remote_reads:
            if shard not in shards:
                shards[shard] = index.remote(shard), index.storage.is_packed(index.names[shard])
            # One task does all reads of a shard that is cached whole, before it can be evicted.
            _, is_cached_whole = shards[shard]
            task = (shard, None if is_cached_whole else read)
            reads_by_task.setdefault(task, []).append((read, begin, end))
        download = _Download(index.storage, self.native, self._stop)
        for (shard, _), ranges in reads_by_task.items():
            index.storage.threads.submit(download, shard, shards[shard][0], ranges)
        if self.seek_tables:
            self.seek_tables.download(shards)
        if len(remote_reads) < self.native.reads():
            if readers is None:
                self.native.work()
            else:
                readers.submit(self.native)
        return self

    def wait(self) -> None:
        while not self.native.wait_for_all(100):  # Return to Python often, to handle Ctrl-C.
            pass

    def cancel(self) -> None:
        self._stop.set()
        self.native.cancel()

    def __del__(self) -> None:
        self._stop.set()


class _Download:
    """Downloads byte ranges of remote shards into a C++ buffer. Several threads may call it."""

    def __init__(self, storage: Storage, fetch: _core.Fetch, stop: Stop) -> None:
        self._storage, self._fetch, self._stop = storage, fetch, stop
        # The shard and the cause of the first read that ran out of retries. Later reads then fail
        # at once, because otherwise each read in the queue would wait for its own timeout.
        self._outage: tuple[str, str] | None = None

    def __call__(self, number: int, shard: RemoteFile, ranges: list[_Read]) -> None:
        fetch = self._fetch
        try:
            if self._outage:
                name, cause = self._outage
                if name != shard.name:
                    cause = f"the download was skipped, because reading {name} failed: {cause}"
                raise TransientError(cause)
            pairs = [(begin, end) for _, begin, end in ranges]
            needs = functools.partial(fetch.needs, number)
            contents = self._storage.read_each(shard, pairs, self._stop, needs)
            for (read, _, _), data in zip(ranges, contents, strict=True):
                fetch.fill(read, data)
        except CancelledError:
            fetch.cancel()
        except BaseException as error:  # The decoding threads would wait forever unless told.
            if isinstance(error, TransientError) and not self._outage:
                self._outage = shard.name, error.cause
            code = next((n for kind, n in _ERRNO_BY_TYPE.items() if isinstance(error, kind)), 0)
            for read, _, _ in ranges:
                fetch.fail(read, describe(error).encode(errors="backslashreplace"), code)


class PackedFetch(NamedTuple):
    """The downloaded bytes of one batch, in a form that can be sent to a worker process."""

    content: bytes
    failures: list[tuple[int, bytes, int]]  # The arguments of `_core.Fetch.fail` for each member.

    @classmethod
    def pack(cls, reading: Readable, samples: Ints, sources: Sequence[Fetch]) -> "PackedFetch":
        """Wait for the downloads in `sources`, and copy out the bytes that belong to `samples`."""
        for source in sources:
            source.wait()
        members = _fetch_by_member(reading, samples)
        return cls(*members.native.copy_out([source.native for source in sources]))

    def unpack(self, reading: Readable, samples: Ints) -> Fetch:
        """In a worker process, wrap the bytes that the parent downloaded as a finished `Fetch`."""
        fetch = _fetch_by_member(reading, samples)
        for failure in self.failures:
            fetch.native.fail(*failure)
        fetch.native.fill_all(self.content)
        if fetch.seek_tables:
            fetch.seek_tables.attach(shard for _, shard, _, _ in fetch.native.remote_pieces())
        return fetch


# The fetches that hold one batch's bytes, by the numbers of the binding and of its reading.
Fetched: TypeAlias = Mapping[tuple[int, int], list[Fetch] | PackedFetch]


def on_demand(reading: Readable, samples: Ints, sparing: bool = False) -> Fetch:
    """Start downloading remote samples that were not prefetched, as ``dataset[i]`` must."""
    return Fetch(reading, samples, samples, _on_demand_buffers, sparing).start()


def _fetch_by_member(reading: Readable, samples: Ints) -> Fetch:
    return Fetch(reading, samples, np.empty(0, np.int64), _on_demand_buffers)

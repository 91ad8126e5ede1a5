"""Reads the bytes of future batches early, so that decoding does not wait for slow storage.

The order of an epoch is known in advance. Its samples are divided into consecutive groups, and each
group is fetched as a whole, so that samples which are neighbours in a shard share one read. With
`Blocks` a group is one shuffle window, and otherwise it is a fixed number of samples.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._engine.fetch import Fetch
from pyshard._order.blocks import Blocks
from pyshard._order.plans import BatchPlan, Plans
from pyshard._table.table import Table

# These limit a group when the order does not use Blocks.
_MAX_GROUP_BYTES = 8 << 20
_MAX_GROUP_SAMPLES = 4096

_MAX_GROUPS_AHEAD = 4
_MAX_WINDOWS_AHEAD = 2

# These limit the search for the rest of a window in a mix. The window of a source with a small
# weight could otherwise extend over any number of batches.
_MAX_SAMPLES_AHEAD = 1 << 18
_MAX_BATCHES_AHEAD = 4096


class BatchRequest(NamedTuple):
    """The samples of a batch, and the reads or downloads that have been started for them."""

    plan: BatchPlan
    fetches: dict[tuple[int, int], list[Fetch]]  # By the numbers of the binding and its reading.


@dataclass
class _Unfetched:
    """The samples of one batch that are not being read yet. Each dataset of a `mix` has its own."""

    request: BatchRequest
    indices: Ints
    groups: Ints  # The number of each sample's group.


@dataclass
class _Source:
    """The queue of samples that are waiting to be prefetched, and the groups already in memory.

    With ``shuffle=Blocks()``, each dataset of a `mix` has its own queue. Otherwise there is one.
    """

    unfetched: deque[_Unfetched] = field(default_factory=deque)
    # For each group in memory, the last batch that needs it, and its size in bytes.
    in_memory: deque[tuple[BatchRequest, int]] = field(default_factory=deque)


class ReadAhead(Iterator[BatchRequest]):
    """Yields each batch's samples with their pending reads, and starts reading later batches.

    It holds at most ``read_ahead_mb`` in memory. With ``shuffle=Blocks()``, the datasets of a `mix`
    share that amount equally.
    """

    def __init__(self, table: Table, plans: Plans) -> None:
        self._table, self._plans, self._steps = table, plans, iter(plans.steps)
        self._uses_blocks = isinstance(plans.shuffle, Blocks)
        options = table.bindings[0].index.storage.options
        source_count = len(plans.source_bounds) - 1 if self._uses_blocks else 1
        self._sources = [_Source() for _ in range(source_count)]
        self._bytes_per_source = options.read_ahead_mb * 1e6 / source_count
        self._bytes_per_sample = max(table.bytes_per_sample, 1)
        self._readers = _core.ThreadPool(options.connections)
        self._buffers = _core.BufferPool(1)
        self._requests: deque[BatchRequest] = deque()
        self._started: weakref.WeakSet[Fetch] = weakref.WeakSet()
        self._planned_samples = 0
        self._has_warned = False
        group_size = min(_MAX_GROUP_BYTES / self._bytes_per_sample, _MAX_GROUP_SAMPLES)
        self._group_size = max(int(group_size), 1)
        if table.is_remote and plans.shuffle is True and not plans.is_scattered:
            warn(
                "with shuffle=True, each remote sample is downloaded in a separate request, which "
                "is slow. Use shuffle=pyshard.Blocks() to download neighbouring samples together."
            )

    def __next__(self) -> BatchRequest:
        if not self._requests and not self._plan_next_batch():
            raise StopIteration
        request = self._requests[0]
        for source in self._sources:
            while self._should_fetch(source, request) and (group := self._next_group(source)):
                self._fetch_group(source, group)
            while source.in_memory and source.in_memory[0][0] is request:
                source.in_memory.popleft()
        return self._requests.popleft()

    def close(self) -> None:
        for fetch in list(self._started):
            fetch.cancel()
        self._readers.close()

    def _should_fetch(self, source: _Source, request: BatchRequest) -> bool:
        """Return True if the next group of samples to prefetch is needed now, or fits in memory."""
        if source.unfetched and source.unfetched[0].request is request:
            return True
        sizes = [size for _, size in source.in_memory]
        max_groups = _MAX_WINDOWS_AHEAD if self._uses_blocks else _MAX_GROUPS_AHEAD
        expected_bytes = sum(sizes) + max(sizes, default=0)
        return len(sizes) < max_groups and expected_bytes <= self._bytes_per_source

    def _plan_next_batch(self) -> bool:
        """Queue the samples of one more batch. Return False if the epoch has no more batches."""
        if (step := next(self._steps, None)) is None:
            return False
        plan = self._plans.at(step)
        if self._uses_blocks:
            groups = self._plans.windows_at(step)
        else:
            groups = (self._planned_samples + np.arange(len(plan.indices))) // self._group_size
        self._planned_samples += len(groups)
        self._requests.append(request := BatchRequest(plan, {}))
        if len(self._sources) == 1:
            self._sources[0].unfetched.append(_Unfetched(request, plan.indices, groups))
            return True
        numbers = np.searchsorted(self._plans.source_bounds, plan.indices, "right") - 1
        for number in np.unique(numbers).tolist():
            rows = numbers == number
            part = _Unfetched(request, plan.indices[rows], groups[rows])
            self._sources[number].unfetched.append(part)
        return True

    def _upcoming(self, source: _Source) -> Iterator[_Unfetched]:
        """Yield the samples that still have to be read, batch by batch, queueing more as needed."""
        yield from source.unfetched
        max_batches = min(max(_MAX_SAMPLES_AHEAD // self._plans.batch_size, 2), _MAX_BATCHES_AHEAD)
        while len(self._sources) == 1 or len(self._requests) < max_batches:
            count = len(source.unfetched)
            if not self._plan_next_batch():
                return
            if len(source.unfetched) > count:
                yield source.unfetched[-1]

    def _next_group(self, source: _Source) -> list[Ints]:
        """Return the indices of the next samples to read together, as one array for each batch."""
        # The fields may need only a small part of each sample, so allow four times the budget.
        samples_left = int(4 * self._bytes_per_source / self._bytes_per_sample) + 1
        indices: list[Ints] = []
        for part in self._upcoming(source):
            is_in_group = part.groups == source.unfetched[0].groups[0]
            count = min(int(np.argmin(np.append(is_in_group, False))), samples_left)
            if count:
                indices.append(part.indices[:count])
            samples_left -= count
            if count < len(part.indices):
                break
        return indices

    def _fetch_group(self, source: _Source, group: list[Ints]) -> None:
        """Start reading a group of samples, or as many as fit in half of their memory limit."""
        indices = np.concatenate(group)
        while True:
            fetches = {
                key: Fetch(reading, samples, indices[rows], self._buffers, self._plans.is_scattered)
                for key, reading, samples, rows in self._table.locate_reads(indices)
            }
            size = sum(fetch.size for fetch in fetches.values())
            if size <= self._bytes_per_source / 2 or len(indices) == 1:
                break
            self._warn_of_large_window(size)
            indices = indices[: max(int(len(indices) * self._bytes_per_source / 2.5 / size), 1)]

        self._started.update(fetch.start(self._readers) for fetch in fetches.values())
        count = len(indices)
        while count > 0:
            part = source.unfetched[0]
            for key, fetch in fetches.items():
                part.request.fetches.setdefault(key, []).append(fetch)
            if count < len(part.indices):
                part.indices, part.groups = part.indices[count:], part.groups[count:]
                break
            count -= len(source.unfetched.popleft().indices)
        source.in_memory.append((part.request, size))

    def _warn_of_large_window(self, size: int) -> None:
        if not self._uses_blocks or self._has_warned:
            return
        self._has_warned = True
        sources = len(self._sources)
        shared = f" (shared equally by {sources} mixed datasets)" if sources > 1 else ""
        warn(
            "a shuffle window of Blocks (the samples that are read and shuffled together) holds "
            f"at least {size / 1e6:,.0f} MB on this rank, which "
            f"is over half of read_ahead_mb={self._bytes_per_source * sources / 1e6:g}{shared}. "
            "The window is therefore read in many small parts, which is slower. Raise "
            "read_ahead_mb in storage_options, or give Blocks a smaller window or fewer lanes."
        )

"""Reads far ahead of decoding, from the known order, so that slow storage doesn't hold it up."""

import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np

from pyshard import _core
from pyshard._base.errors import warn
from pyshard._base.types import Ints
from pyshard._engine.batch import Timings
from pyshard._engine.fetch import Fetch, Fetched, PackedFetch
from pyshard._order.blocks import Blocks
from pyshard._order.plans import BatchPlan, Plans
from pyshard._table.table import Table

# Outside Blocks, whose fetches are its windows.
_FETCH_BYTES = 8 << 20
_FETCH_SAMPLES = 4096
_FETCHES_AHEAD = 4

# How far to look for the rest of a window of a mix's source. A rare one's would lie ever so far.
_MOST_SAMPLES_AHEAD = 1 << 18
_MOST_BATCHES_AHEAD = 4096

_SAMPLES_TO_JUDGE = 64


class _Request:
    """A batch, and the fetches that hold its bytes so far."""

    def __init__(self, plan: BatchPlan) -> None:
        self.plan = plan
        self.fetches: dict[tuple[int, int], list[Fetch]] = {}  # By binding and reading.


class _Portion:
    """A batch's samples in one track, of which the first `fetched` are in fetches."""

    def __init__(self, request: _Request, indices: Ints, groups: Ints) -> None:
        self.request = request
        self.indices = indices
        self.groups = groups  # Samples of one group are fetched together.
        self.fetched = 0


class _Track:
    """Samples whose groups follow one another: all, or under Blocks those of one source."""

    def __init__(self) -> None:
        self.portions: deque[_Portion] = deque()  # Those that are not wholly in fetches.
        self.held: deque[tuple[_Request, int]] = deque()  # Each group's last batch, and its bytes.

    def is_waiting(self, request: _Request) -> bool:
        return bool(self.portions) and self.portions[0].request is request

    def release(self, request: _Request) -> None:
        if self.is_waiting(request):
            self.portions.popleft()
        while self.held and self.held[0][0] is request:
            self.held.popleft()


class ReadAhead(Iterator[tuple[BatchPlan, Fetched]]):
    """The plans of batches, with the fetches that hold their bytes.

    It is always on for remote shards and for Blocks. Otherwise the decoding threads read for
    themselves, which is cheapest from the page cache, until `observe` shows them waiting.
    """

    def __init__(self, table: Table, plans: Plans, *, for_workers: bool) -> None:
        self._table, self._plans, self._steps = table, plans, iter(plans.steps)
        self.steps = plans.steps
        self._blocks = isinstance(plans.shuffle, Blocks)
        self._for_workers = for_workers
        self.is_on = self._blocks or table.is_remote
        options = table.bindings[0].index.storage.options
        self._bounds = plans.source_bounds
        self._tracks = [_Track() for _ in range(len(self._bounds) - 1 if self._blocks else 1)]
        self._budget = options.read_ahead_mb * 1e6 / len(self._tracks)  # Of each track.
        self._readers = _core.ThreadPool(options.connections)
        self._memory = _core.BufferPool(1)
        self._requests: deque[_Request] = deque()
        self._started: weakref.WeakSet[Fetch] = weakref.WeakSet()
        self._pulled = 0
        self._observed = np.zeros(4)
        self._warned = False
        samples = min(_FETCH_BYTES / max(table.bytes_per_sample, 1), _FETCH_SAMPLES)
        self._group_size = max(int(samples), 1)
        if table.is_remote and plans.shuffle is True and not plans.is_scattered:
            warn(
                "with shuffle=True, each remote sample is a request of its own; "
                "shuffle=pyshard.Blocks() is the efficient choice"
            )

    def __next__(self) -> tuple[BatchPlan, Fetched]:
        if not self._requests and not self._pull():
            raise StopIteration
        request = self._requests[0]
        for track in self._tracks:
            while self.is_on and (track.is_waiting(request) or self._has_room(track)):
                if not self._fetch_next_group(track):
                    break
            track.release(request)
        self._requests.popleft()
        return request.plan, self._deliver(request)

    def observe(self, timings: Timings) -> None:
        self._observed += timings[:4]
        samples, seconds, reading_seconds, slow_reads = self._observed
        if samples >= _SAMPLES_TO_JUDGE:
            # Both, because a busy machine makes a few reads slow, and small samples many.
            self.is_on |= bool(slow_reads > samples / 16 and reading_seconds > seconds / 3)
            self._observed[:] = 0

    def close(self) -> None:
        for fetch in list(self._started):
            fetch.cancel()
        self._readers.close()

    def _has_room(self, track: _Track) -> bool:
        sizes = [size for _, size in track.held]
        most = 2 if self._blocks else _FETCHES_AHEAD
        return len(sizes) < most and sum(sizes) + max(sizes, default=0) <= self._budget

    def _pull(self) -> bool:
        if (step := next(self._steps, None)) is None:
            return False
        plan = self._plans.at(step)
        if self._blocks:
            groups = self._plans.windows_at(step)
        else:
            groups = (self._pulled + np.arange(len(plan.indices))) // self._group_size
        self._pulled += len(groups)
        self._requests.append(request := _Request(plan))
        if len(self._tracks) == 1:
            self._tracks[0].portions.append(_Portion(request, plan.indices, groups))
            return True
        owners = np.searchsorted(self._bounds, plan.indices, "right") - 1
        for owner in np.unique(owners).tolist():
            own = owners == owner
            self._tracks[owner].portions.append(_Portion(request, plan.indices[own], groups[own]))
        return True

    def _pull_for(self, track: _Track) -> bool:
        """Pull batches until one has samples of this track."""
        most = min(max(_MOST_SAMPLES_AHEAD // self._plans.batch_size, 2), _MOST_BATCHES_AHEAD)
        before = len(track.portions)
        while len(track.portions) == before:
            if (len(self._tracks) > 1 and len(self._requests) >= most) or not self._pull():
                return False
        return True

    def _waiting(self, track: _Track) -> Iterator[_Portion]:
        yield from track.portions
        while self._pull_for(track):
            yield track.portions[-1]

    def _next_group(self, track: _Track) -> list[tuple[_Portion, int]]:
        """Its batches, each with its number of samples in the group."""
        # Beyond this, even members that are a small part of their samples can't be near the budget.
        room = int(4 * self._budget / max(self._table.bytes_per_sample, 1)) + 1
        members: list[tuple[_Portion, int]] = []
        group = None
        for portion in self._waiting(track):
            rest = portion.groups[portion.fetched :]
            group = rest[0] if group is None else group
            count = min(int(np.argmin(np.append(rest == group, False))), room)
            members += [(portion, count)] if count else []
            room -= count
            if count < len(rest):
                break
        return members

    def _fetch_next_group(self, track: _Track) -> bool:
        if not (members := self._next_group(track)):
            return False
        indices = np.concatenate([p.indices[p.fetched :][:count] for p, count in members])
        while True:
            fetches = {
                number: Fetch(
                    reading, samples, indices[rows], self._memory, self._plans.is_scattered
                )
                for number, reading, samples, rows in self._table.locate_reads(indices)
            }
            size = sum(fetch.size for fetch in fetches.values())
            if size <= self._budget / 2 or len(indices) == 1:
                break
            self._warn_of_budget(size)
            indices = indices[: max(int(len(indices) * self._budget / 2.5 / size), 1)]

        self._started.update(fetch.start(self._readers) for fetch in fetches.values())
        left = len(indices)
        for portion, count in members:
            portion.fetched += min(count, left)
            if portion.fetched == len(portion.groups):
                track.portions.popleft()
            for number, fetch in fetches.items():
                portion.request.fetches.setdefault(number, []).append(fetch)
            if (left := left - count) <= 0:
                break
        track.held.append((portion.request, size))
        return True

    def _warn_of_budget(self, size: int) -> None:
        if self._blocks and not self._warned:
            self._warned = True
            sources = len(self._tracks)
            shared = f", shared equally by {sources} sources" if sources > 1 else ""
            warn(
                f"a window of Blocks holds {size / 1e6:,.0f} MB or more on this rank, which is "
                f"over half of read_ahead_mb={self._budget * sources / 1e6:g}{shared}, so reads "
                "are small. Raise that in storage_options, or choose a smaller window or fewer "
                "lanes"
            )

    def _deliver(self, request: _Request) -> Fetched:
        if not self._for_workers:
            return dict(request.fetches)
        return {  # A worker finds local bytes in the page cache.
            number: PackedFetch.pack(reading, samples, request.fetches[number])
            for number, reading, samples, _ in self._table.locate_reads(request.plan.indices)
            if reading.index.is_remote
        }

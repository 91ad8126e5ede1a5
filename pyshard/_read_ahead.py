"""Reads far ahead of decoding, from the known order, so that slow storage doesn't hold it up."""

import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np

from pyshard import _core
from pyshard._batch import Effort
from pyshard._contents import Contents
from pyshard._errors import warn
from pyshard._order import Order
from pyshard._picks import Picks, picks_from
from pyshard._stretch import Parcel, Stretch
from pyshard._views import Ints

# Outside Blocks, whose stretches are its windows.
_STRETCH_BYTES = 8 << 20
_STRETCH_SAMPLES = 4096
_STRETCHES_AHEAD = 4

# How far to look for the rest of a window of a mix's source. A rare one's would lie ever so far.
_MOST_SAMPLES_AHEAD = 1 << 18
_MOST_BATCHES_AHEAD = 4096

_SAMPLES_TO_JUDGE = 64


class _Request:
    """A batch, and the stretches that hold its bytes so far."""

    def __init__(self, picks: Picks) -> None:
        self.picks = picks
        self.stretches: dict[int, list[Stretch]] = {}  # By part.


class _Portion:
    """A batch's samples in one track, of which the first `planned` are in stretches."""

    def __init__(self, request: _Request, indices: Ints, groups: Ints) -> None:
        self.request = request
        self.indices = indices
        self.groups = groups  # Samples of one group are planned together.
        self.planned = 0


class _Track:
    """Samples whose groups follow one another: all, or under Blocks those of one source."""

    def __init__(self) -> None:
        self.portions: deque[_Portion] = deque()  # Those that are not wholly planned.
        self.held: deque[tuple[_Request, int]] = deque()  # Each group's last batch, and its bytes.

    def is_unplanned(self, request: _Request) -> bool:
        return bool(self.portions) and self.portions[0].request is request

    def release(self, request: _Request) -> None:
        if self.is_unplanned(request):
            self.portions.popleft()
        while self.held and self.held[0][0] is request:
            self.held.popleft()


class ReadAhead(Iterator[Picks]):
    """The batches of these steps of a share, with the stretches that hold their bytes.

    It is always on for remote shards and for Blocks. Otherwise the decoding threads read for
    themselves, which is cheapest from the page cache, until `observe` shows them waiting.
    """

    def __init__(
        self,
        contents: Contents,
        order: Order,
        share: _core.Share,
        steps: range,
        *,
        for_workers: bool = False,
    ) -> None:
        self._contents, self._share, self._steps = contents, share, iter(steps)
        self.steps = steps
        self._batch_size, self._blocks = order.batch_size, order.blocks is not None
        self._for_workers = for_workers
        self.is_on = self._blocks or contents.is_remote
        options = contents.parts[0].index.storage.options
        self._bounds = order.source_bounds()
        self._tracks = [_Track() for _ in range(len(self._bounds) - 1 if self._blocks else 1)]
        self._budget = options.read_ahead_mb * 1e6 / len(self._tracks)  # Of each track.
        self._readers = _core.ThreadPool(options.connections)
        self._memory = _core.BufferPool(1)
        self._requests: deque[_Request] = deque()
        self._started: weakref.WeakSet[Stretch] = weakref.WeakSet()
        self._pulled = 0
        self._observed = np.zeros(4)
        self._warned = False
        samples = min(_STRETCH_BYTES / max(contents.bytes_per_sample, 1), _STRETCH_SAMPLES)
        self._group_size = max(int(samples), 1)
        if contents.is_remote and order.shuffle is True:
            warn(
                "with shuffle=True, each remote sample is a request of its own; "
                "shuffle=pyshard.Blocks() is the efficient choice"
            )

    def __next__(self) -> Picks:
        if not self._requests and not self._pull():
            raise StopIteration
        request = self._requests[0]
        for track in self._tracks:
            while self.is_on and (track.is_unplanned(request) or self._has_room(track)):
                if not self._plan_next_group(track):
                    break
            track.release(request)
        self._requests.popleft()
        return request.picks._replace(ahead=self._deliver(request))

    def observe(self, effort: Effort) -> None:
        self._observed += effort[:4]
        samples, seconds, reading_seconds, slow_reads = self._observed
        if samples >= _SAMPLES_TO_JUDGE:
            # Both, because a busy machine makes a few reads slow, and small samples many.
            self.is_on |= bool(slow_reads > samples / 16 and reading_seconds > seconds / 3)
            self._observed[:] = 0

    def close(self) -> None:
        for stretch in list(self._started):
            stretch.cancel()
        self._readers.close()

    def _has_room(self, track: _Track) -> bool:
        sizes = [size for _, size in track.held]
        most = 2 if self._blocks else _STRETCHES_AHEAD
        return len(sizes) < most and sum(sizes) + max(sizes, default=0) <= self._budget

    def _pull(self) -> bool:
        if (step := next(self._steps, None)) is None:
            return False
        first = step * self._batch_size
        picks = picks_from(self._share, first, self._batch_size)
        if self._blocks:
            groups = self._share.windows(first, self._batch_size)
        else:
            groups = (self._pulled + np.arange(len(picks.indices))) // self._group_size
        self._pulled += len(groups)
        self._requests.append(request := _Request(picks._replace(source_bounds=self._bounds)))
        if len(self._tracks) == 1:
            self._tracks[0].portions.append(_Portion(request, picks.indices, groups))
            return True
        owners = np.searchsorted(self._bounds, picks.indices, "right") - 1
        for owner in np.unique(owners).tolist():
            own = owners == owner
            self._tracks[owner].portions.append(_Portion(request, picks.indices[own], groups[own]))
        return True

    def _pull_for(self, track: _Track) -> bool:
        """Pull batches until one has samples of this track."""
        most = min(max(_MOST_SAMPLES_AHEAD // self._batch_size, 2), _MOST_BATCHES_AHEAD)
        before = len(track.portions)
        while len(track.portions) == before:
            if (len(self._tracks) > 1 and len(self._requests) >= most) or not self._pull():
                return False
        return True

    def _unplanned(self, track: _Track) -> Iterator[_Portion]:
        yield from track.portions
        while self._pull_for(track):
            yield track.portions[-1]

    def _next_group(self, track: _Track) -> list[tuple[_Portion, int]]:
        """Its batches, each with its number of samples in the group."""
        # Beyond this, even members that are a small part of their samples can't be near the budget.
        room = int(4 * self._budget / max(self._contents.bytes_per_sample, 1)) + 1
        members: list[tuple[_Portion, int]] = []
        group = None
        for portion in self._unplanned(track):
            rest = portion.groups[portion.planned :]
            group = rest[0] if group is None else group
            count = min(int(np.argmin(np.append(rest == group, False))), room)
            members += [(portion, count)] if count else []
            room -= count
            if count < len(rest):
                break
        return members

    def _plan_next_group(self, track: _Track) -> bool:
        if not (members := self._next_group(track)):
            return False
        indices = np.concatenate([p.indices[p.planned :][:count] for p, count in members])
        while True:
            stretches = {
                number: Stretch(self._contents.parts[number], samples, indices[rows], self._memory)
                for number, samples, rows in self._contents.locate_parts(indices)
            }
            size = sum(stretch.size for stretch in stretches.values())
            if size <= self._budget / 2 or len(indices) == 1:
                break
            self._warn_of_budget(size)
            indices = indices[: max(int(len(indices) * self._budget / 2.5 / size), 1)]

        self._started.update(stretch.start(self._readers) for stretch in stretches.values())
        left = len(indices)
        for portion, count in members:
            portion.planned += min(count, left)
            if portion.planned == len(portion.groups):
                track.portions.popleft()
            for number, stretch in stretches.items():
                portion.request.stretches.setdefault(number, []).append(stretch)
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

    def _deliver(self, request: _Request) -> dict[int, list[Stretch] | Parcel]:
        if not self._for_workers:
            return dict(request.stretches)
        return {  # A worker finds local bytes in the page cache.
            number: Parcel.pack(self._contents.parts[number], samples, request.stretches[number])
            for number, samples, _ in self._contents.locate_parts(request.picks.indices)
            if self._contents.parts[number].index.is_remote
        }

"""Gives the batch that is asked for, whatever happened while the one before was being taken."""

from collections.abc import Callable, Iterator
from typing import Protocol

from pyshard import _core
from pyshard._batch import Finish, Made
from pyshard._contents import Contents
from pyshard._errors import CancelledError, ReadError, TransientError, logger
from pyshard._memory import Memory
from pyshard._order import Order
from pyshard._prefetch import Prefetcher
from pyshard._read_ahead import ReadAhead

MOST_TRIES = 10


class Source(Protocol):
    """Makes the batches of some steps, ahead and in order."""

    upcoming: int | None  # The step that `take` would give. None once an exception has spoilt it.

    def take(self) -> Made: ...
    def close(self) -> None: ...


class BatchStream:
    """The batches of `steps`. The caller keeps the position, and moves it as its very last act.

    An interrupt can come between any two statements, here or in the caller. So nothing here counts
    a batch as handed out. A source that is not at the step asked for is replaced.
    """

    def __init__(self, steps: range, start: Callable[[range], Source]) -> None:
        self._steps, self._start = steps, start
        self._source: Source | None = None
        self._closed = False
        self._given_up_before = steps.start
        self.failed_step = -1
        self._failures: list[bool] = []  # Of that step: whether each was transient.
        self._lost_shards: set[str | None] = set()

    def take(self, step: int) -> tuple[int, Made] | None:
        """The batch of the first step from `step` on that is not given up. None after the last.

        A batch that fails raises. One with a bad sample is then given up, and one that could not
        be read is tried again.
        """
        while (step := max(step, self._given_up_before)) < self._steps.stop:
            made = self._make(step)
            if made.error is None:
                return step, made
            if self._note_failure(step, made.error):
                raise made.pop_error()
            made.pop_error()
        return None

    def __iter__(self) -> Iterator[Made]:
        """For a consumer that ends at the first error."""
        return map(self._whole, self._steps)

    def close(self) -> None:
        self._closed = True
        if self._source is not None:
            self._source.close()

    def _whole(self, step: int) -> Made:
        if (made := self._make(step)).error is not None:
            raise made.pop_error()
        return made

    def _make(self, step: int) -> Made:
        if not self._closed and (self._source is None or self._source.upcoming != step):
            if self._source is not None:
                self._source.close()
            self._source = self._start(range(step, self._steps.stop, self._steps.step))
        if self._closed:  # Another thread may have done that just now.
            self.close()
            raise CancelledError("the loader was closed; call iter() again")
        assert self._source is not None
        made = self._source.take()
        if step == self._steps[-1]:
            self._source.close()
        return made

    def _note_failure(self, step: int, error: BaseException) -> bool:
        """Decide whether to give the batch up. Returns whether the error is to be raised."""
        if step != self.failed_step:
            self.failed_step, self._failures = step, []
        if not isinstance(error, ReadError):
            if isinstance(error, Exception):
                self._given_up_before = step + self._steps.step
            return True
        self._failures.append(isinstance(error, TransientError))
        # A loop that catches every error has to end, and soon, also if a shard is gone for good.
        has_tries = self._failures.count(False) < 2 and len(self._failures) <= MOST_TRIES
        if has_tries and error.shard not in self._lost_shards:
            return True
        logger.warning("left out a batch that cannot be read: %s", str(error))
        self._lost_shards.add(error.shard)
        self._given_up_before = step + self._steps.step
        return len(self._failures) == 1


def stream_here(
    contents: Contents,
    order: Order,
    share: _core.Share,
    steps: range,
    finish: Finish,
    *,
    memory: Memory,
    threads: int,
    depth: int,
) -> BatchStream:
    """A stream whose Python runs on the thread that takes its batches."""

    def start(steps: range) -> Source:
        requests = ReadAhead(contents, order, share, steps)
        return Prefetcher(
            contents, requests, memory, finish, threads=threads, depth=depth, in_background=False
        )

    return BatchStream(steps, start)

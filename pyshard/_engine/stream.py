"""The one way from plans to batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pyshard._base.cpus import default_threads
from pyshard._base.errors import CancelledError, ReadError, TransientError, logger
from pyshard._engine.batch import Batch, BatchResult, Finish, Producer
from pyshard._engine.delivery import delivered, selected
from pyshard._engine.memory import Memory, PinnedMemory
from pyshard._engine.prefetch import Prefetcher
from pyshard._engine.read_ahead import ReadAhead
from pyshard._engine.workers import Workers
from pyshard._order.plans import Plans
from pyshard._table.table import Table

MOST_TRIES = 10
# One that it decodes, one to go on with, and one in a batch that waits for its slowest image.
_SAMPLES_A_THREAD = 3


class BatchStream:
    """The batches of `steps`. The caller keeps the position, and moves it as its very last act.

    An interrupt can come between any two statements, here or in the caller. So nothing here counts
    a batch as handed out. A producer that is not at the step asked for is replaced.
    """

    def __init__(self, steps: range, start: Callable[[range], Producer]) -> None:
        self._steps, self._start = steps, start
        self._producer: Producer | None = None
        self._closed = False
        self._given_up_before = steps.start
        self.failed_step = -1
        self._failures: list[bool] = []  # Of that step: whether each was transient.
        self._lost_shards: set[str | None] = set()

    def take(self, step: int) -> BatchResult | None:
        """The batch of the first step from `step` on that is not given up. None after the last.

        A batch that fails raises. One with a bad sample is then given up, and one that could not
        be read is tried again.
        """
        while (step := max(step, self._given_up_before)) < self._steps.stop:
            result = self._make(step)
            if result.error is None:
                return result
            if self._note_failure(step, result.error):
                raise result.pop_error()
            result.pop_error()
        return None

    def __iter__(self) -> Iterator[BatchResult]:
        """For a consumer that ends at the first error."""
        return map(self._whole, self._steps)

    def close(self) -> None:
        self._closed = True
        if self._producer is not None:
            self._producer.close()

    def _whole(self, step: int) -> BatchResult:
        if (result := self._make(step)).error is not None:
            raise result.pop_error()
        return result

    def _make(self, step: int) -> BatchResult:
        if not self._closed and (self._producer is None or self._producer.upcoming != step):
            if self._producer is not None:
                self._producer.close()
            self._producer = self._start(range(step, self._steps.stop, self._steps.step))
        if self._closed:  # Another thread may have done that just now.
            self.close()
            raise CancelledError("the loader was closed; call iter() again")
        assert self._producer is not None
        result = self._producer.take()
        if step == self._steps[-1]:
            self._producer.close()
        return result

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


def stream_batches(
    table: Table,
    plans: Plans,
    finish: Finish,
    *,
    depth: int = 2,
    threads: int | None = None,
    workers: int = 0,
    in_background: bool = False,
    memory: Memory | None = None,
    pin: bool = False,
    device: torch.device | None = None,
) -> BatchStream:
    """Read ahead, decode, and make each batch's value with `finish`.

    `finish` runs in the workers, or else on a thread of its own with `in_background`, or else on
    the thread that takes the batch. `depth` batches are under way, in each worker if there are any.
    Without workers there are more, if so few would leave threads idle, unless `depth` is 1.
    """
    count = threads or default_threads(workers or None)
    if pin and not workers:
        with selected(device):
            memory = pinned = PinnedMemory()
        finish = functools.partial(_finish_pinned, finish, pinned)

    def on_host(steps: range) -> Producer:
        requests = ReadAhead(table, plans.over(steps), for_workers=workers > 0)
        if workers:
            return Workers(table, requests, finish, workers, count, depth, pin)
        ahead = max(depth, _SAMPLES_A_THREAD * count // plans.batch_size) if depth > 1 else 1
        return Prefetcher(table, requests, finish, memory or Memory(), count, ahead, in_background)

    def start(steps: range) -> Producer:
        with selected(device):
            producer = on_host(steps)
        return producer if device is None else delivered(producer, steps, device)

    return BatchStream(plans.steps, start)


def _finish_pinned(finish: Finish, pinned: PinnedMemory, batch: Batch) -> Any:
    return pinned.pin(finish(batch))

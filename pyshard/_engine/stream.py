"""Loads an epoch's batches ahead of the training loop, and measures how long they take.

All code that loads batches ahead of time calls `stream_batches`.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pyshard._base.errors import CancelledError, ReadError, TransientError, logger
from pyshard._base.launch import default_threads
from pyshard._base.torch_utils import plain_modes
from pyshard._engine.batch import Batch, BatchResult, Finish, Timings
from pyshard._engine.delivery import CudaDelivery, Delivery, device_context
from pyshard._engine.memory import Memory, PinnedMemory, bytes_in
from pyshard._engine.prefetch import CLOSED_MESSAGE, Producer, ThreadProducer, WorkerProducer
from pyshard._order.plans import Plans
from pyshard._table.table import Table

_MAX_BATCH_TRIES = 10
_SLOW_PYTHON_WARNING_SECONDS = 5.0
_LARGE_GIL_SHARE = 0.2
# To stay busy, a thread needs one sample to decode, one to continue with, and one more for the
# samples that are stuck in a batch which is waiting for its slowest image.
_SAMPLES_PER_THREAD = 3
_MAX_BYTES_AHEAD = 4 << 30
_BATCHES_OF_ANY_SIZE = 8


class AheadLimit:
    """Limits the memory of the batches in progress, where pyshard chooses their number.

    A loader keeps one for all its passes. The size of a batch is only known once one exists, so the
    first batch is made alone if the size could matter.
    """

    def __init__(self) -> None:
        self._batch_bytes: int | None = None

    def measure(self, batch: Any) -> None:
        rounded = 1 << max(bytes_in(batch) - 1, 0).bit_length()  # As torch's pinned allocator does.
        self._batch_bytes = max(self._batch_bytes or 0, rounded)

    def is_undecided(self, batches: int) -> bool:
        return self._batch_bytes is None and batches > _BATCHES_OF_ANY_SIZE

    def fitting(self, batches: int) -> int:
        """Return how many of so many batches may be in progress."""
        return min(batches, max(_BATCHES_OF_ANY_SIZE, _MAX_BYTES_AHEAD // (self._batch_bytes or 1)))

    def workers(self, useful: int, depth: int) -> int:
        """Return how many of the `useful` workers may run, with `depth` batches in each."""
        return min(useful, max(self.fitting(useful * depth) // depth, 2))


class _Measured:
    """Wraps a producer, and tells `limit` the size of its first batch in the host's memory."""

    def __init__(self, producer: Producer, limit: AheadLimit) -> None:
        self._producer, self._limit, self._has_measured = producer, limit, False

    def wait(self) -> None:
        self._producer.wait()

    def take(self) -> BatchResult:
        result = self._producer.take()
        if result.error is None and not self._has_measured:
            self._has_measured = True
            self._limit.measure(result.value)
        return result

    def close(self) -> None:
        self._producer.close()


def stream_batches(
    table: Table,
    plans: Plans,
    finish: Finish,
    *,
    depth: int = 2,
    threads: int | None = None,
    workers: int = 0,
    may_use_fewer_workers: bool = False,
    limit: AheadLimit | None = None,
    in_background: bool = False,
    memory: Memory | None = None,
    pin: bool = False,
    device: torch.device | None = None,
) -> "BatchStream":
    """Return a stream that reads and decodes the planned batches ahead of its consumer.

    Args:
        table: The samples and their fields.
        plans: The samples that each batch holds.
        finish: Computes the value of a batch from its decoded samples.
        depth: The number of batches in progress, in each worker if there are workers. Without
            workers, a depth above 1 is increased if it would leave decoding threads idle.
        threads: The number of decoding threads, in each worker if there are workers.
        workers: The number of worker processes. If there are any, `finish` runs in them.
        may_use_fewer_workers: Let `limit` reduce the number of workers.
        limit: What earlier passes have found out about the size of a batch.
        in_background: Without workers, run `finish` on its own thread instead of the consumer's.
        memory: Allocates the tensors, unless they are pinned or come from workers.
        pin: Return tensors in pinned memory.
        device: Move the batches to this device. A CUDA device must have an index.
    """
    ahead = limit or AheadLimit()
    if pin and not workers:
        with device_context(device):
            memory = PinnedMemory()
        finish = functools.partial(_finish_and_pin, finish, memory)

    def on_threads(steps: range) -> tuple[Producer, range]:
        count = threads or default_threads()
        wanted = _SAMPLES_PER_THREAD * count // plans.batch_size if depth > 1 else 1
        steps = steps[:1] if ahead.is_undecided(wanted) else steps
        options = {"threads": count, "depth": max(depth, ahead.fitting(wanted))}
        return ThreadProducer(
            table,
            plans.over(steps),
            finish,
            memory=memory or Memory(),
            in_background=in_background,
            **options,
        ), steps

    def in_workers(steps: range) -> tuple[Producer, range]:
        count = ahead.workers(workers, depth) if may_use_fewer_workers else workers
        if may_use_fewer_workers and ahead.is_undecided(workers * depth):
            count, steps = 1, steps[:1]
        options = {"threads": threads or default_threads(count), "depth": depth, "workers": count}
        return WorkerProducer(table, plans.over(steps), finish, pin=pin, **options), steps

    def start(steps: range) -> tuple[Producer, range]:
        with device_context(device):
            producer, steps = (in_workers if workers else on_threads)(steps)
        producer = _Measured(producer, ahead)
        if device is None:
            return producer, steps
        if device.type == "cuda":
            return CudaDelivery(producer, device, len(steps)), steps
        return Delivery(producer, device), steps

    return BatchStream(plans.steps, start)


def _finish_and_pin(finish: Finish, memory: PinnedMemory, batch: Batch) -> Any:
    return memory.pin(finish(batch))


class BatchStream:
    """Returns an epoch's batches by number (`step`), and skips or retries those that fail.

    Ctrl-C can arrive between any two statements, so the stream never counts a batch as delivered.
    The caller keeps the position, and advances it as its very last action. If the requested batch
    is not the next one that was prefetched, the stream restarts prefetching from that batch.

    `start` returns a producer for the first of some steps, and says which those are.
    """

    def __init__(self, steps: range, start: Callable[[range], tuple[Producer, range]]) -> None:
        self._steps, self._start = steps, start
        self._producer: Producer | None = None
        self._producer_steps = range(0)  # Empty if an exception may have broken the producer.
        self._is_closed = False
        self._skip_to = steps.start
        self._failed_step = -1
        self._failures: list[bool] = []  # Whether each read error of that step was transient.
        self._lost_shards: set[str | None] = set()

    def take(self, step: int) -> BatchResult | None:
        """Return batch number `step`, or the next one if it was skipped, or None at the end.

        If the batch fails, its error is raised. The next call then skips the batch if a sample
        failed to decode, and retries it if the storage could not be read.
        """
        while (step := max(step, self._skip_to)) < self._steps.stop:
            result = self._produce(step)
            if result.error is None:
                return result
            if self._record_failure(step, result.error):
                raise result.pop_error()
            result.pop_error()
        return None

    def __iter__(self) -> Iterator[BatchResult]:
        """Yield every batch in order, and raise the first error without skipping or retrying."""
        for step in self._steps:
            if (result := self._produce(step)).error is not None:
                raise result.pop_error()
            yield result
            del result  # Its buffers can then be reused for the next batch that starts.

    def close(self) -> None:
        self._is_closed = True
        if self._producer is not None:
            self._producer.close()

    def _produce(self, step: int) -> BatchResult:
        # Batches are partly built on this thread, and forked workers inherit its modes.
        with plain_modes():
            if step not in self._producer_steps[:1] and not self._is_closed:
                self._producer_steps = range(0)
                if self._producer is not None:
                    self._producer.close()
                rest = range(step, self._steps.stop, self._steps.step)
                self._producer, self._producer_steps = self._start(rest)
            if self._is_closed:  # Another thread may have closed the stream a moment ago.
                self.close()
                raise CancelledError(CLOSED_MESSAGE)
            assert self._producer is not None
            self._producer.wait()
            left, self._producer_steps = self._producer_steps[1:], range(0)
            result = self._producer.take()
            self._producer_steps = left
        if not left:
            self._producer.close()
        return result

    def _record_failure(self, step: int, error: BaseException) -> bool:
        """Decide whether to skip or retry a failed batch. Return True to raise its error."""
        if step != self._failed_step:
            self._failed_step, self._failures = step, []
        if not isinstance(error, ReadError):
            if isinstance(error, Exception):
                self._skip_to = step + self._steps.step
            return True
        self._failures.append(isinstance(error, TransientError))
        # A loop that catches every error must still end soon, even if a shard is permanently gone.
        can_retry = self._failures.count(False) < 2 and len(self._failures) <= _MAX_BATCH_TRIES
        if can_retry and error.shard not in self._lost_shards:
            return True
        logger.warning("skipped a batch that could not be read: %s", str(error))
        self._lost_shards.add(error.shard)
        self._skip_to = step + self._steps.step
        return len(self._failures) == 1


@dataclass
class Stats:
    """Sums the time that a loader spends in each stage, and finds the stage that limits it."""

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    python_seconds: float = 0.0
    seek_table_hits: int = 0
    pixel_cache_hits: int = 0
    # These three sums leave out the first batch of each pass, which cannot have been prefetched.
    _steady_wait_seconds: float = 0.0
    _consumer_seconds: float = 0.0
    _gil_seconds: float = 0.0
    _threads_per_process: int = 1

    def add(self, samples: int, timings: Timings, waited: float, away: float | None) -> None:
        """Add one batch to the totals.

        Args:
            samples: The size of the batch, or 0 if it failed, in which case only its times count.
            timings: The time spent on building the batch.
            waited: The seconds for which the consumer waited for the batch.
            away: The seconds that the consumer spent on its own work since the previous batch, or
                None for the first batch of an iteration over the loader.
        """
        self.batches += samples > 0
        self.samples += samples
        self.wait_seconds += waited
        self.read_seconds += timings.reading_seconds
        self.decode_seconds += timings.seconds - timings.reading_seconds
        self.python_seconds += timings.python_seconds
        self.seek_table_hits += int(timings.seek_table_hits)
        self.pixel_cache_hits += int(timings.pixel_cache_hits)
        self._threads_per_process = timings.threads
        if away is not None:
            self._steady_wait_seconds += waited
            self._consumer_seconds += away
            self._gil_seconds += timings.gil_seconds

    def as_dict(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return {**totals, "gil_share": self.gil_share, "limit": self._bottleneck()}

    @property
    def gil_share(self) -> float:
        elapsed = self._steady_wait_seconds + self._consumer_seconds
        return min(self._gil_seconds / elapsed, 1.0) if elapsed else 0.0

    def competes_for_gil(self) -> bool:
        """Return True if Python code has long run beside a training loop that does not wait."""
        is_long = self._consumer_seconds > _SLOW_PYTHON_WARNING_SECONDS
        return is_long and self._bottleneck() is None and self.gil_share > _LARGE_GIL_SHARE

    def waits_for_python(self) -> bool:
        """Return True if Python code has slowed the loader for long enough to justify a warning."""
        is_long = self._steady_wait_seconds > _SLOW_PYTHON_WARNING_SECONDS
        return is_long and self._bottleneck() == "python"

    def _bottleneck(self) -> str | None:
        if self._steady_wait_seconds <= self._consumer_seconds / 10:
            return None
        native = self.read_seconds + self.decode_seconds
        if self.python_seconds > native / self._threads_per_process:
            return "python"
        return "reading" if self.read_seconds > native / 3 else "decoding"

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
from pyshard._engine.memory import Memory, PinnedMemory
from pyshard._engine.prefetch import CLOSED_MESSAGE, Producer, ThreadProducer, WorkerProducer
from pyshard._order.plans import Plans
from pyshard._table.table import Table

_MAX_BATCH_TRIES = 10
_SLOW_PYTHON_WARNING_SECONDS = 5.0
# To stay busy, a thread needs one sample to decode, one to continue with, and one more for the
# samples that are stuck in a batch which is waiting for its slowest image.
_SAMPLES_PER_THREAD = 3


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
        in_background: Without workers, run `finish` on its own thread instead of the consumer's.
        memory: Allocates the tensors, unless they are pinned or come from workers.
        pin: Return tensors in pinned memory.
        device: Move the batches to this device. A CUDA device must have an index.
    """
    threads = threads or default_threads(workers or None)
    on_host: Callable[..., Producer]
    if workers:
        on_host = functools.partial(WorkerProducer, workers=workers, pin=pin)
    else:
        if depth > 1:
            depth = max(depth, _SAMPLES_PER_THREAD * threads // plans.batch_size)
        if pin:
            with device_context(device):
                memory = PinnedMemory()
            finish = functools.partial(_finish_and_pin, finish, memory)
        on_host = functools.partial(
            ThreadProducer, memory=memory or Memory(), in_background=in_background
        )

    def start(steps: range) -> Producer:
        with device_context(device):
            producer = on_host(table, plans.over(steps), finish, threads=threads, depth=depth)
        if device is None:
            return producer
        if device.type == "cuda":
            return CudaDelivery(producer, device, len(steps))
        return Delivery(producer, device)

    return BatchStream(plans.steps, start)


def _finish_and_pin(finish: Finish, memory: PinnedMemory, batch: Batch) -> Any:
    return memory.pin(finish(batch))


class BatchStream:
    """Returns an epoch's batches by number (`step`), and skips or retries those that fail.

    Ctrl-C can arrive between any two statements, so the stream never counts a batch as delivered.
    The caller keeps the position, and advances it as its very last action. If the requested batch
    is not the next one that was prefetched, the stream restarts prefetching from that batch.
    """

    def __init__(self, steps: range, start: Callable[[range], Producer]) -> None:
        self._steps, self._start = steps, start
        self._producer: Producer | None = None
        self._producer_step: int | None = None  # None if an exception may have broken the producer.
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
            if step != self._producer_step and not self._is_closed:
                self._producer_step = None
                if self._producer is not None:
                    self._producer.close()
                self._producer = self._start(range(step, self._steps.stop, self._steps.step))
                self._producer_step = step
            if self._is_closed:  # Another thread may have closed the stream a moment ago.
                self.close()
                raise CancelledError(CLOSED_MESSAGE)
            assert self._producer is not None
            self._producer.wait()
            self._producer_step = None
            result = self._producer.take()
            self._producer_step = step + self._steps.step
        if step == self._steps[-1]:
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
    # These two sums leave out the first batch of each pass, which cannot have been prefetched.
    _steady_wait_seconds: float = 0.0
    _consumer_seconds: float = 0.0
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

    def as_dict(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return {**totals, "limit": self._bottleneck()}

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

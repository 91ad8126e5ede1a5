"""Turns plans into batches for a loader, with memory that it keeps between passes."""

from collections.abc import Sequence
from typing import Any

from pyshard._base import checks
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset
from pyshard._engine.batch import Finish
from pyshard._engine.memory import PooledMemory
from pyshard._engine.prefetch import stop_if_exiting
from pyshard._engine.replacing import ReplacementLog
from pyshard._engine.stream import BatchStream, stream_batches
from pyshard._order.plans import Plans


class BatchMaker:
    def __init__(
        self, dataset: ShardDataset | Arrangement, num_threads: int | None, prefetch_batches: int
    ) -> None:
        self.dataset = dataset
        self._num_threads = checks.thread_count(num_threads) or dataset._num_threads
        self._prefetch_batches = checks.integer("prefetch_batches", prefetch_batches, 1)
        # The consumer's last batch, the one it is being handed, and those ahead.
        self.memory = PooledMemory(most_kept=self._prefetch_batches + 2)
        self.log = ReplacementLog()

    def stream(self, plans: Plans, finish: Finish, **options: Any) -> BatchStream:
        stop_if_exiting()
        options.update(depth=self._prefetch_batches, threads=self._num_threads, memory=self.memory)
        return stream_batches(self.dataset._table, plans, finish, **options)


class SampleSource:
    """The items of a pass, from a stream whose values are lists of samples."""

    steps_per_batch = 1

    def __init__(self, stream: BatchStream, log: ReplacementLog) -> None:
        self._stream, self._log = stream, log

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        if (result := self._stream.take(step)) is None:
            return None
        self._log.add(result.replaced)
        return result.plan.step, result.value

    def close(self) -> None:
        self._stream.close()

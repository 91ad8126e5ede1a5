"""What Loader and IterableShardDataset share."""

from typing import Any

from pyshard._base import checks
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset
from pyshard._engine.batch import Finish
from pyshard._engine.memory import PooledMemory
from pyshard._engine.replacing import ReplacementLog
from pyshard._engine.stream import BatchStream, stream_batches
from pyshard._order.order import Order
from pyshard._order.passes import Passes
from pyshard._order.plans import Plans


class LoaderBase:
    def _set_up(
        self,
        dataset: ShardDataset | Arrangement,
        order: Order,
        num_threads: int | None,
        prefetch_batches: int,
    ) -> None:
        self._dataset, self._order = dataset, order
        self._passes = Passes(order)
        self._num_threads = checks.thread_count(num_threads) or dataset._num_threads
        self._prefetch_batches = checks.integer("prefetch_batches", prefetch_batches, 1)
        # The consumer's last batch, the one it is being handed, and those ahead.
        self._memory = PooledMemory(most_kept=self._prefetch_batches + 2)
        self._log = ReplacementLog()

    @property
    def dataset(self) -> ShardDataset | Arrangement:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._order.batch_size

    def _stream(self, plans: Plans, finish: Finish, **options: Any) -> BatchStream:
        options.update(depth=self._prefetch_batches, threads=self._num_threads, memory=self._memory)
        return stream_batches(self._dataset._table, plans, finish, **options)

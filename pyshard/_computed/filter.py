"""Evaluates the predicate of `ShardDataset.filter` on every sample."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, describe
from pyshard._computed.chunks import ChunkedComputation
from pyshard._engine.batch import Batch, BatchResult
from pyshard._storage.cache import Cache
from pyshard._table.selection import Masked, Selection
from pyshard._table.table import Table


class Filter(ChunkedComputation):
    """Runs the predicate of `ShardDataset.filter` on every sample, and stores one bit for each.

    Args:
        is_bare: The dataset has one field, and the predicate receives that field's value directly.
        cache_key: The user's name for the result. Without one, the result is not cached.
    """

    _progress_title, _bad_sample_action = "Filtering", "filter() dropped"

    def __init__(
        self,
        table: Table,
        cache: Cache,
        predicate: Callable[[Any], Any],
        is_bare: bool,
        cache_key: str | None,
        threads: int | None,
    ) -> None:
        super().__init__(table, cache, threads)
        self._predicate, self._is_bare = predicate, is_bare
        if cache_key is not None:
            self._store_in_cache("filters", (cache_key, is_bare), [predicate])

    def selection(self) -> Selection:
        """Return the subset of the dataset's samples for which the filter's predicate is true."""
        self.compute()
        bits = b"".join(map(self.content, self.chunks))
        return Masked(self.table.selection, np.frombuffer(bits, np.uint8))

    def _finish(self, batch: Batch) -> dict[int, Any]:
        return batch.good_samples()

    def _evaluate(self, results: Iterable[BatchResult]) -> bytes:
        masks = []
        for result in results:
            indices = result.plan.indices
            masks.append(kept := np.zeros(len(indices), np.bool_))
            for row, sample in result.value.items():
                try:
                    kept[row] = bool(self._predicate(sample[0] if self._is_bare else sample))
                except Exception as error:
                    raise self._predicate_error(int(indices[row]), error) from error
        return np.packbits(np.concatenate(masks), bitorder="little").tobytes()

    def _differ_in_one_value(self, first: bytes, second: bytes) -> bool:
        return (int.from_bytes(first, "little") ^ int.from_bytes(second, "little")).bit_count() == 1

    def _predicate_error(self, index: int, error: Exception) -> ShardError:
        binding, samples, _ = next(self.table.locate(np.array([index])))
        cause = f"the predicate passed to filter() raised {describe(error)}"
        return binding.index.error(int(samples[0]), cause)

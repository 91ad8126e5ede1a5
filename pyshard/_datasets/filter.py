"""Judges every sample of a view with a predicate."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, describe
from pyshard._datasets.piece_cache import PieceCache
from pyshard._datasets.pieces import Pieces
from pyshard._engine.batch import Batch, BatchResult
from pyshard._table.selection import Masked, Selection
from pyshard._table.table import Table


def select(
    table: Table,
    predicate: Callable[[Any], Any],
    is_bare: bool,
    cache_key: str | None,
    threads: int | None,
) -> Selection:
    """The part of the view for whose samples, or their only value, `predicate` is true."""
    verdicts = _Verdicts(table, predicate, is_bare, cache_key, threads)
    verdicts.complete()
    bits = b"".join(map(verdicts.content, verdicts.pieces))
    return Masked(table.selection, np.frombuffer(bits, np.uint8))


class _Verdicts(Pieces):
    """A piece has a bit for each sample."""

    _title, _verb = "Filtering", "filter() dropped"

    def __init__(
        self,
        table: Table,
        predicate: Callable[[Any], Any],
        is_bare: bool,
        cache_key: str | None,
        threads: int | None,
    ) -> None:
        super().__init__(table, threads)
        self._predicate, self._is_bare = predicate, is_bare
        if cache_key is not None:
            cache = PieceCache.of(table, "filters", (cache_key, is_bare))
            self._cache = self._cache_for_code(cache, [predicate])

    def _finish(self, batch: Batch) -> dict[int, Any]:
        return batch.good_samples()

    def _evaluate(self, results: Iterable[BatchResult], note: Callable[[int], None]) -> bytes:
        verdicts = []
        for result in results:
            indices = result.plan.indices
            verdicts.append(kept := np.zeros(len(indices), np.bool_))
            for row, sample in result.value.items():
                try:
                    kept[row] = bool(self._predicate(sample[0] if self._is_bare else sample))
                except Exception as error:
                    raise self._failure(int(indices[row]), error) from error
                note(0)
            note(len(indices))
        return np.packbits(np.concatenate(verdicts), bitorder="little").tobytes()

    def _differ_in_one_verdict(self, first: bytes, second: bytes) -> bool:
        return (int.from_bytes(first, "little") ^ int.from_bytes(second, "little")).bit_count() == 1

    def _failure(self, index: int, error: Exception) -> ShardError:
        binding, samples, _ = next(self.table.locate(np.array([index])))
        return binding.index.error(int(samples[0]), f"the filter's predicate: {describe(error)}")

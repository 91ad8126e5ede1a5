"""Judges every sample of a view with a predicate."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, describe
from pyshard._datasets.piece_cache import PieceCache
from pyshard._datasets.pieces import Pieces
from pyshard._engine.batch import Batch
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
    cache = None
    if cache_key is not None:
        cache = PieceCache(table, "filters", cache_key, predicate, is_bare)
    ask = (lambda sample: predicate(sample[0])) if is_bare else predicate
    verdicts = _Verdicts(table, cache, threads, ask)
    verdicts.complete()
    bits = b"".join(map(verdicts.content, verdicts.pieces))
    return Masked(table.selection, np.frombuffer(bits, np.uint8))


class _Verdicts(Pieces):
    """A piece has a bit for each sample."""

    _title, _verb = "Filtering", "filter() dropped"

    def __init__(
        self, table: Table, cache: PieceCache | None, threads: int | None, ask: Callable[[Any], Any]
    ) -> None:
        super().__init__(table, cache, threads)
        self._ask = ask

    def _make(self, piece: range, note: Callable[[int], None]) -> bytes:
        kept = np.zeros(len(piece), np.bool_)
        with contextlib.closing(self._batches(piece, Batch.good_samples)) as results:
            for result in results:
                indices = result.plan.indices.tolist()
                for row, sample in result.value.items():
                    try:
                        kept[indices[row] - piece.start] = bool(self._ask(sample))
                    except Exception as error:
                        raise self._failure(indices[row], error) from error
                    note(0)
                note(len(indices))
        return np.packbits(kept, bitorder="little").tobytes()

    def _failure(self, index: int, error: Exception) -> ShardError:
        binding, samples, _ = next(self.table.locate(np.array([index])))
        return binding.index.error(int(samples[0]), f"the filter's predicate: {describe(error)}")

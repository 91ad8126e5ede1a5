"""Judges every sample of a view with a predicate, piece by piece."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, describe
from pyshard._base.progress import Progress
from pyshard._datasets.filter_cache import FilterCache
from pyshard._engine.batch import Batch
from pyshard._engine.replacing import ReplacementLog
from pyshard._engine.stream import stream_batches
from pyshard._order.order import in_sequence
from pyshard._storage.claims import Claims
from pyshard._table.selection import Bits, Masked, Selection
from pyshard._table.table import Table

# A piece is what one process claims, judges and stores. It is a whole number of batches.
_MOST_PIECES = 256
_PIECE_UNIT = 8192

_LARGEST_BATCH = 512
_LARGEST_BATCH_OF_IMAGES = 32  # Decoded, they may be far larger than they are in the shard.
_BATCH_BYTES = 32 << 20


def select(
    table: Table,
    predicate: Callable[[Any], Any],
    is_bare: bool,
    cache_key: str | None,
    threads: int | None,
) -> Selection:
    """The part of the view for whose samples, or their only value, `predicate` is true."""
    bindings = [dataclasses.replace(binding, transform=None) for binding in table.bindings]
    table = Table(bindings, table.selection)
    size = table.selection.size
    step = _PIECE_UNIT * max(math.ceil(size / _PIECE_UNIT / _MOST_PIECES), 1)
    pieces = {str(start): range(start, min(start + step, size)) for start in range(0, size, step)}
    bits = np.zeros((size + 7) // 8, np.uint8)

    def keep(piece: range, result: Bits | None) -> bool:
        if result is not None:
            bits[piece.start // 8 :][: len(result)] = result
        return result is not None

    with Progress("Filtering", size, " samples", "if slow") as progress:
        ask = (lambda sample: predicate(sample[0])) if is_bare else predicate
        judge = _Judge(table, ask, threads, progress)
        if cache_key is None:
            for piece in pieces.values():
                keep(piece, judge.bits_of(piece))
            return Masked(table.selection, bits)
        cache = FilterCache(table, cache_key, predicate, is_bare)
        with Claims(cache.folder) as claims:
            for piece, is_mine in claims.in_turn(pieces, lambda some: keep(some, cache.read(some))):
                if is_mine:
                    keep(piece, result := judge.bits_of(piece, claims.keep_alive))
                    cache.write(piece, result)
                else:
                    judge.count(len(piece))
    return Masked(table.selection, bits)


class _Judge:
    def __init__(
        self, table: Table, predicate: Callable[[Any], Any], threads: int | None, progress: Progress
    ) -> None:
        self._table, self._predicate, self._threads = table, predicate, threads
        self._progress = progress
        self._done = 0
        self._log = ReplacementLog("filter() dropped")
        # Draws follow from positions in this order, so it doesn't matter who judges a piece.
        self._plans = in_sequence(table.selection.size, _batch_size(table))

    def count(self, samples: int) -> None:
        self._done += samples
        self._progress.set(self._done)

    def bits_of(self, piece: range, keep_alive: Callable[[], None] = lambda: None) -> Bits:
        size = self._plans.batch_size
        plans = self._plans.over(range(piece.start // size, math.ceil(piece.stop / size)))
        kept = np.zeros(len(piece), np.bool_)
        stream = stream_batches(self._table, plans, Batch.good_samples, threads=self._threads)
        with contextlib.closing(stream):
            for result in stream:
                self._log.add(result.replaced)
                indices = result.plan.indices.tolist()
                for row, sample in result.value.items():
                    try:
                        kept[indices[row] - piece.start] = bool(self._predicate(sample))
                    except Exception as error:
                        raise self._failure(indices[row], error) from error
                    keep_alive()
                self.count(len(indices))
        return np.packbits(kept, bitorder="little")

    def _failure(self, index: int, error: Exception) -> ShardError:
        binding, samples, _ = next(self._table.locate(np.array([index])))
        return binding.index.error(int(samples[0]), f"the filter's predicate: {describe(error)}")


def _batch_size(table: Table) -> int:
    """A power of two, so that it divides a piece."""
    has_images = any(work.pipeline for work in table.bindings[0].native.values())
    most = _LARGEST_BATCH_OF_IMAGES if has_images else _LARGEST_BATCH
    fitting = int(_BATCH_BYTES / max(table.bytes_per_sample, 1))
    return min(1 << max(fitting.bit_length() - 1, 0), most)

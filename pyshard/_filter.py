"""Judges every sample of a view with a predicate, piece by piece."""

import contextlib
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pyshard._batch import Batch, ReplacementLog
from pyshard._contents import Contents
from pyshard._errors import ShardError, describe
from pyshard._filter_cache import FilterCache
from pyshard._image import Image
from pyshard._index.cache import Claims
from pyshard._memory import Memory
from pyshard._order import Order
from pyshard._progress import Progress
from pyshard._stream import stream_here
from pyshard._views import Bits, Masked, View

# A piece is what one process claims, judges and stores. It is a whole number of batches.
_MOST_PIECES = 256
_PIECE_UNIT = 8192

_LARGEST_BATCH = 512
_LARGEST_BATCH_OF_IMAGES = 32  # Decoded, they may be far larger than they are in the shard.
_BATCH_BYTES = 32 << 20
_BATCHES_AHEAD = 2


def select(
    contents: Contents,
    predicate: Callable[[Any], Any],
    is_bare: bool,
    cache_key: str | None,
    threads: int,
) -> View:
    """The part of the view for whose samples, or their only value, `predicate` is true."""
    parts = [dataclasses.replace(part, transform=None) for part in contents.parts]
    contents = Contents(parts, contents.view)
    size = contents.view.size
    step = _PIECE_UNIT * max(math.ceil(size / _PIECE_UNIT / _MOST_PIECES), 1)
    pieces = [range(start, min(start + step, size)) for start in range(0, size, step)]
    bits = np.zeros((size + 7) // 8, np.uint8)
    with Progress("Filtering", size, " samples", "if slow") as progress:
        ask = (lambda sample: predicate(sample[0])) if is_bare else predicate
        judge = _Judge(contents, ask, threads, progress)
        results: Iterator[tuple[range, Bits]]
        if cache_key is None:
            results = ((piece, judge.bits_of(piece)) for piece in pieces)
        else:
            results = _shared(judge, pieces, FilterCache(contents, cache_key, predicate, is_bare))
        for piece, result in results:
            bits[piece.start // 8 :][: len(result)] = result
    return Masked(contents.view, bits)


def _shared(
    judge: "_Judge", pieces: list[range], cache: FilterCache
) -> Iterator[tuple[range, Bits]]:
    """Each piece's result, in any order: stored, judged here, or awaited from another process."""
    waiting, done = deque(pieces), 0
    with Claims(cache.folder) as claims:
        while waiting:
            for _ in range(len(waiting)):
                piece = waiting.popleft()
                claim = str(piece.start)
                if (bits := cache.read(piece)) is None:
                    if not claims.take(claim):
                        waiting.append(piece)
                        continue
                    bits = cache.read(piece)  # The claim's last holder may have just finished.
                    if bits is None:
                        bits = judge.bits_of(piece, claims.keep_alive)
                        cache.write(piece, bits)
                    claims.release(claim)
                done += len(piece)
                judge.set_done(done)
                yield piece, bits
            if waiting:
                time.sleep(0.05)


class _Judge:
    def __init__(
        self, contents: Contents, predicate: Callable[[Any], Any], threads: int, progress: Progress
    ) -> None:
        self._contents, self._predicate, self._threads = contents, predicate, threads
        self._progress = progress
        self._done = 0
        self._log = ReplacementLog("filter() dropped")
        # Draws follow from positions in this order, so it doesn't matter who judges a piece.
        self._order = Order(
            range(contents.view.size),
            _batch_size(contents),
            shuffle=False,
            seed=0,
            drop_last=False,
            samples_per_epoch=None,
            rank=0,
            world_size=1,
        )

    def set_done(self, samples: int) -> None:
        self._done = samples
        self._progress.set(self._done)

    def bits_of(self, piece: range, keep_alive: Callable[[], None] = lambda: None) -> Bits:
        size = self._order.batch_size
        steps = range(piece.start // size, math.ceil(piece.stop / size))
        kept = np.zeros(len(piece), np.bool_)
        stream = stream_here(
            self._contents,
            self._order,
            self._order.full_share(),
            steps,
            Batch.good_samples,
            memory=Memory(),
            threads=self._threads,
            depth=_BATCHES_AHEAD,
        )
        with contextlib.closing(stream):
            for first, made in zip(range(0, len(piece), size), stream, strict=True):
                self._log.add(made.replaced)
                for row, sample in made.value.items():
                    try:
                        kept[first + row] = bool(self._predicate(sample))
                    except Exception as error:
                        raise self._failure(piece[first + row], error) from error
                    keep_alive()
                self.set_done(self._done + min(size, len(piece) - first))
        return np.packbits(kept, bitorder="little")

    def _failure(self, index: int, error: Exception) -> ShardError:
        part, samples, _ = next(self._contents.locate(np.array([index])))
        return part.index.error(int(samples[0]), f"the filter's predicate: {describe(error)}")


def _batch_size(contents: Contents) -> int:
    """A power of two, so that it divides a piece."""
    has_images = any(isinstance(field, Image) for field in contents.schema.fields.values())
    most = _LARGEST_BATCH_OF_IMAGES if has_images else _LARGEST_BATCH
    fitting = int(_BATCH_BYTES / max(contents.bytes_per_sample, 1))
    return min(1 << max(fitting.bit_length() - 1, 0), most)

"""A pass over every sample of a view, in pieces that processes share through the cache."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any

from pyshard._base.progress import Progress
from pyshard._datasets.piece_cache import PieceCache
from pyshard._engine.batch import BatchResult, Finish
from pyshard._engine.replacing import ReplacementLog
from pyshard._engine.stream import stream_batches
from pyshard._order.order import in_sequence
from pyshard._storage.claims import Claims
from pyshard._table.table import Table

# A piece is what one process claims, works out and stores. It is a whole number of batches.
_MOST_PIECES = 256
_PIECE_UNIT = 8192

_LARGEST_BATCH = 512
_LARGEST_BATCH_OF_IMAGES = 32  # Decoded, they may be far larger than they are in the shard.
_BATCH_BYTES = 32 << 20


class Pieces(ABC):
    """The samples are taken without the dataset's transform."""

    _title: str  # Of the progress bar.
    _verb: str  # What becomes of a bad sample.

    def __init__(self, table: Table, cache: PieceCache | None, threads: int | None) -> None:
        self.table = table.transformed(None)
        self._cache, self._threads = cache, threads
        size = table.selection.size
        step = _PIECE_UNIT * max(math.ceil(size / _PIECE_UNIT / _MOST_PIECES), 1)
        self.pieces = [range(start, min(start + step, size)) for start in range(0, size, step)]
        self._held: dict[range, bytes] = {}  # Those that are not in the cache.
        self._log = ReplacementLog(self._verb)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}}

    @abstractmethod
    def _make(self, piece: range, note: Callable[[int], None]) -> bytes:
        """`note` is to be told of the samples that are done, and often."""

    def complete(self, is_needless: Callable[[], bool] = lambda: False) -> None:
        """Make the pieces that nobody has made, and wait for those that others are making."""
        cache, done = self._cache, 0
        size = self.table.selection.size
        with Progress(self._title, size, " samples", "if slow") as progress:
            turns: Iterator[tuple[range, bool]]
            if cache is None:
                claims, turns = None, ((piece, piece not in self._held) for piece in self.pieces)
            else:
                claims = Claims(cache.folder)
                turns = claims.in_turn(
                    {str(piece.start): piece for piece in self.pieces},
                    lambda piece: piece in self._held or is_needless() or cache.has(piece),
                )

            def note(samples: int) -> None:
                nonlocal done
                if samples:
                    progress.set(done := done + samples)
                if claims is not None:
                    claims.keep_alive()

            with claims or contextlib.nullcontext():
                for piece, is_mine in turns:
                    if is_mine:
                        self._keep(piece, self._make(piece, note))
                    else:
                        note(len(piece))

    def content(self, piece: range) -> bytes:
        if piece in self._held:
            return self._held[piece]
        if self._cache is None or (content := self._cache.read(piece)) is None:
            self._keep(piece, content := self._make(piece, lambda _: None))
        return content

    def forget(self) -> None:
        self._held.clear()

    def _keep(self, piece: range, content: bytes) -> None:
        if self._cache is None or not self._cache.write(piece, content):
            self._held[piece] = content

    def _batches(self, piece: range, finish: Finish) -> Generator[BatchResult, None, None]:
        # Draws follow from positions in this order, so it doesn't matter who makes a piece.
        size = _batch_size(self.table)
        plans = in_sequence(self.table.selection.size, size)
        plans = plans.over(range(piece.start // size, math.ceil(piece.stop / size)))
        stream = stream_batches(self.table, plans, finish, threads=self._threads)
        with contextlib.closing(stream):
            for result in stream:
                self._log.add(result.replaced)
                yield result


def _batch_size(table: Table) -> int:
    """A power of two, so that it divides a piece."""
    work = table.native_work()
    most = _LARGEST_BATCH_OF_IMAGES if any(each.has_pixels for each in work) else _LARGEST_BATCH
    fitting = int(_BATCH_BYTES / max(table.bytes_per_sample, 1))
    size = min(1 << max(fitting.bit_length() - 1, 0), most)
    is_small = all(each.probe for each in work)  # A probe seldom keeps its member.
    return min(4 * size, _PIECE_UNIT) if is_small else size

"""A pass over every sample of a view, in pieces that processes share through the cache."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from pyshard._base.progress import Progress
from pyshard._base.types import Ints
from pyshard._datasets.digests import callables_in
from pyshard._datasets.piece_cache import PieceCache
from pyshard._datasets.user_code import code_digests
from pyshard._engine.batch import Batch, BatchResult
from pyshard._engine.replacing import ReplacementLog
from pyshard._engine.stream import stream_batches
from pyshard._order.order import in_sequence
from pyshard._order.plans import Plans
from pyshard._storage.cache import digest
from pyshard._storage.claims import Claims
from pyshard._table.table import Table

# A piece is what one process claims, works out and stores. It is a whole number of batches.
_MOST_PIECES = 256
_PIECE_UNIT = 8192

_LARGEST_BATCH = 512
_LARGEST_BATCH_OF_IMAGES = 32  # Decoded, they may be far larger than they are in the shard.
_BATCH_BYTES = 32 << 20

# At each launch, the user's code is run on at least this many evenly spaced runs of samples.
_CHECKED_RUNS = 32
_CHECKED_RUN_LENGTH = 8


class Pieces(ABC):
    """The samples are taken without the dataset's transform."""

    _title: str  # Of the progress bar.
    _verb: str  # What becomes of a bad sample.

    def __init__(self, table: Table, threads: int | None) -> None:
        self.table = table.transformed(None)
        self._cache: PieceCache | None = None
        self._checked_outputs: bytes | None = None  # Of the spot check, if there was one.
        self._threads = threads
        size = table.selection.size
        step = _PIECE_UNIT * max(math.ceil(size / _PIECE_UNIT / _MOST_PIECES), 1)
        self.pieces = [range(start, min(start + step, size)) for start in range(0, size, step)]
        self._held: dict[range, bytes] = {}  # Those that are not in the cache.
        self._log = ReplacementLog(self._verb)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}}

    @abstractmethod
    def _finish(self, batch: Batch) -> Any:
        """The value of each result that `_evaluate` is given."""

    @abstractmethod
    def _evaluate(self, results: Iterable[BatchResult], note: Callable[[int], None]) -> bytes:
        """The output for these batches. It calls `note` often, with the number of samples done."""

    def _agree(self, first: bytes, second: bytes) -> bool:
        """Whether two outputs for the same samples count as equal."""
        return first == second

    @abstractmethod
    def _differ_in_one_verdict(self, first: bytes, second: bytes) -> bool:
        """Whether two outputs differ only in one boolean or integer."""

    def _cache_for_code(self, cache: PieceCache, functions: list[Any]) -> PieceCache:
        """The cache for these functions and those of the fields, as they behave now."""
        functions = functions + callables_in(self.table.schema.fields)
        before = code_digests(functions)
        outputs = self._spot_check()
        after = code_digests(functions)
        # A value that the functions change themselves, such as a count of calls, is not an input.
        code = digest(content for route, content in before.items() if after.get(route) == content)
        self._checked_outputs = outputs
        return cache.for_code(code, outputs, lambda stored: self._agree(stored, outputs))

    def _check_repeatable(self, *, is_final: bool) -> None:
        """A function that is random or has a memory cannot be checked, and checking disturbs it."""
        if self._cache is None or (expected := self._checked_outputs) is None:
            return
        if self._agree(expected, outputs := self._spot_check()):
            return
        if is_final:
            # The function repeated itself before the pass, so one difference in hundreds of
            # samples is taken for a score that rounding moved across a threshold.
            has_many = self.table.selection.size >= _CHECKED_RUNS * _CHECKED_RUN_LENGTH
            if has_many and self._differ_in_one_verdict(expected, outputs):
                return
            self._cache.remove()
        raise ValueError(
            "the result cannot be cached under cache_key=, because your function gave different "
            "results when it was run twice on the same samples. Make it depend only on the sample, "
            "and take any random numbers from a pyshard.Seed() field. Or leave out cache_key=, so "
            "that it runs once for each sample, and save the result yourself. If the function "
            "keeps state, such as a set of the samples seen, reset that state before you try "
            "again, because this check has already run the function"
        )

    def _spot_check(self) -> bytes:
        """The output for a few hundred samples, which are the same in every process."""
        if not self.pieces:
            return b""
        with contextlib.closing(self._checked_batches()) as results:
            return self._evaluate(results, lambda _: None)

    def _checked_batches(self) -> Generator[BatchResult, None, None]:
        size, indices = self.table.selection.size, cheap_indices(self.table)
        count = size if indices is None else len(indices)
        stride = max(math.ceil(count / _CHECKED_RUN_LENGTH) // _CHECKED_RUNS, 1)
        if indices is None:
            plans = in_sequence(size, _CHECKED_RUN_LENGTH)
            yield from self._batches(plans.over(plans.steps[::stride]), None)
            return
        # A batch has one sample here, because its neighbours in the view may be in other shards.
        plans = in_sequence(size, 1)
        indices = indices[np.arange(count) // _CHECKED_RUN_LENGTH % stride == 0]
        for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
            yield from self._batches(plans.over(range(run[0], run[-1] + 1)), None)

    def _make(self, piece: range, note: Callable[[int], None]) -> bytes:
        # Draws follow from positions in this order, so it doesn't matter who makes a piece.
        size = _batch_size(self.table)
        plans = in_sequence(self.table.selection.size, size)
        plans = plans.over(range(piece.start // size, math.ceil(piece.stop / size)))
        with contextlib.closing(self._batches(plans, self._log)) as results:
            return self._evaluate(results, note)

    def complete(self, is_needless: Callable[[], bool] = lambda: False) -> None:
        """Make the pieces that nobody has made, and wait for those that others are making."""
        cache, done, has_made_any = self._cache, 0, False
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
                        if not has_made_any:
                            self._check_repeatable(is_final=False)  # Fail early, if possible.
                        self._keep(piece, self._make(piece, note))
                        has_made_any = True
                    else:
                        note(len(piece))
        if has_made_any:
            self._check_repeatable(is_final=True)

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

    def _batches(
        self, plans: Plans, log: ReplacementLog | None
    ) -> Generator[BatchResult, None, None]:
        stream = stream_batches(self.table, plans, self._finish, threads=self._threads)
        with contextlib.closing(stream):
            for result in stream:
                if log is not None:
                    log.add(result.replaced)
                yield result


def cheap_indices(table: Table) -> Ints | None:
    """The indices that a check of a few samples should choose from, or None for all of them.

    If remote shards must be downloaded whole, these are the indices of the view's largest shard.
    """
    indexes = (index for binding in table.bindings for index in binding.indexes())
    if not any(
        not path and index.storage.is_packed(name)
        for index in indexes
        if index.is_remote
        for name, path in zip(index.names, index.opened.paths, strict=True)
    ):
        return None
    bounds = table.shard_bounds()
    shard = int(np.argmax(table.selection.count_between(bounds)))
    return table.selection.indices_within(bounds[[shard]], bounds[[shard + 1]])


def _batch_size(table: Table) -> int:
    """A power of two, so that it divides a piece."""
    work = table.native_work()
    most = _LARGEST_BATCH_OF_IMAGES if any(each.has_pixels for each in work) else _LARGEST_BATCH
    fitting = int(_BATCH_BYTES / max(table.bytes_per_sample, 1))
    size = min(1 << max(fitting.bit_length() - 1, 0), most)
    is_small = all(each.probe for each in work)  # A probe seldom keeps its member.
    return min(4 * size, _PIECE_UNIT) if is_small else size

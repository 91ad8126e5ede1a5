"""Checks that the ranks make the same passes, since each computes its share of an epoch alone.

Each rank keeps a short history of its passes in the job's store. A few times in a pass, it updates
that history and compares it with those of its two neighbours. So the work of a rank does not grow
with the world size, and the later of two ranks sees what the earlier one wrote.
"""

import atexit
import functools
import sys
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from pyshard._base.errors import logger
from pyshard._order.history import (
    FIRST_REPORT,
    LOOK_BATCHES,
    Entry,
    History,
    Sequel,
    conflict,
    skipped_pass,
)
from pyshard._order.job_store import JobStore, collective_count, joined_store
from pyshard._order.order import Order
from pyshard._order.plans import Place
from pyshard._order.population import population_of
from pyshard._storage.cache import digest

_MAX_BATCHES_BETWEEN_REPORTS = 256
_COMPARED_INDICES = 1024


class PassCheck:
    """Reports one pass, and raises ValueError if a neighbouring rank disagrees.

    Args:
        site: Identifies the loader on all ranks.
        batches: The batch that the consumer is at when the last one is asked for.
        batches_ahead: How many batches a DataLoader prefetches.
        is_in_background: True if another thread drives the pass, and may be far ahead of its use.
        alone: The arguments that make one rank load everything, for error messages.
    """

    _most_recent: object = None  # Identifies the pass that had the latest batch in this process.

    def __init__(
        self,
        store: JobStore,
        order: Order,
        start: Place,
        *,
        site: object,
        batches: int,
        batches_ahead: int,
        is_nested: bool,
        is_in_worker: bool,
        is_in_background: bool,
        alone: str,
    ) -> None:
        self._store, self._order, self._start = store, order, start
        self._site, self._is_nested, self._alone = digest([site])[:12], is_nested, alone
        self._is_in_worker = is_in_worker
        # Ranks may draw from several shuffled loaders at random, which a worker cannot see.
        self._may_drift = is_in_background or (is_in_worker and bool(order.shuffle))
        self._look_may_finish = batches_ahead > 0 and batches <= LOOK_BATCHES
        self._nearly_finished_at = max(batches - batches_ahead - LOOK_BATCHES, 1)
        self._next_report = min(FIRST_REPORT, self._nearly_finished_at)
        self._has_clock = not (is_in_worker or is_in_background)
        self._started_at = self._now()
        self._token = object()
        self._batches = 0
        self._has_reported = self._is_nearly_finished = self._was_interrupted = False

    def advance(self, batches: int) -> None:
        if PassCheck._most_recent is not self._token:
            self._was_interrupted |= self._batches > 0
            PassCheck._most_recent = self._token
        self._batches = batches
        if batches >= self._next_report:
            doubled = max(2 ** (batches - 1).bit_length() + 1, FIRST_REPORT)  # 5, 9, 17 and so on.
            self._next_report = min(doubled, batches + _MAX_BATCHES_BETWEEN_REPORTS)
            if batches < self._nearly_finished_at:
                self._next_report = min(self._next_report, self._nearly_finished_at)
            self._report(is_at_end=False)

    def finish(self) -> None:
        self._report(is_at_end=True)

    def _now(self) -> int:
        return collective_count() if self._has_clock else 0

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        order = self._order
        varies = not order.is_same_in_every_epoch
        is_cut_by_batch = order.drop_last or order.is_gathered or order.yields_batches
        return {
            "dataset": f"{len(order.dataset):,} samples ({digest(_identity(order.dataset))[:12]})",
            "seed": order.seed if varies else None,
            "shuffle": repr(order.blocks or order.shuffle),
            "batch_size": order.batch_size if varies or is_cut_by_batch else None,
            "drop_last": order.drop_last,
            "samples_per_epoch": order.samples_per_epoch,
            "repeats": order.repeats,
            "epoch": self._start.epoch if varies and not order.repeats_first_epoch else None,
            "position": self._start.position,
        }

    def _report(self, is_at_end: bool) -> None:
        store, key = self._store, digest([self._description])[:12]
        is_near_end = is_at_end or self._batches >= self._nearly_finished_at
        mine = History(store.rank, {})

        def change(text: str | None) -> str:
            nonlocal mine
            mine = History.parse(store.rank, text)
            self._record(mine, key, is_near_end, is_at_end)
            return mine.dump()

        store.update(change)
        self._has_reported, self._is_nearly_finished = True, is_near_end
        for theirs in _neighbours(store):
            pair = mine, theirs
            if (
                error := conflict(*pair, self._site)
                or skipped_pass(*pair)
                or skipped_pass(*pair[::-1])
            ):
                raise ValueError(error)

    def _record(self, history: History, key: str, is_near_end: bool, is_at_end: bool) -> None:
        is_finished = is_at_end and not self._look_may_finish
        new = Entry(self._description, may_have_been_dropped=history.is_full)
        entry = history.entries.pop(key, new)
        # Earlier passes finished before this one began, unless one of them interrupted it.
        is_later = not (self._has_reported or self._was_interrupted or self._is_in_worker)
        batches = max(entry.batches, 0 if is_later else self._batches)
        passes = entry.nearly_finished - self._is_nearly_finished
        for other in history.entries.values():
            if other.finished > (other.followed_by[-1][0] if other.followed_by else 0):
                other.followed_by = [
                    *other.followed_by[-1:],
                    Sequel(other.finished, key, passes, batches),
                ]
        now = self._now()
        if not (self._has_reported or self._is_nested):
            for earlier in history.runs(self._site)[-1:]:
                history.entries[earlier].lasted_until = self._started_at
        entry.site, entry.started_at, entry.lasted_until = self._site, self._started_at, now
        entry.first_finished_at = entry.first_finished_at or now * is_finished
        entry.batches = 0 if is_finished else self._batches
        entry.longest = max(
            entry.longest,
            self._batches,
            is_at_end * FIRST_REPORT,
            is_finished * (LOOK_BATCHES + 1),
        )
        entry.is_nested &= self._is_nested
        entry.is_interleaved |= self._was_interrupted or self._may_drift
        entry.nearly_finished += is_near_end and not self._is_nearly_finished
        entry.finished += is_finished
        history.entries[key], history.alone = entry, self._alone


def _identity(dataset: Any) -> list[object]:
    """A state knows only the length of torch's wrappers, but ranks can compare their contents."""
    if isinstance(dataset, Subset):
        some = dataset.indices[:: len(dataset) // _COMPARED_INDICES + 1]
        return [*_identity(dataset.dataset), *map(int, some)]
    if isinstance(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in _identity(each)]
    return [population_of(dataset).fingerprint()]


def _neighbours(store: JobStore) -> list[History]:
    ranks = {(store.rank + step) % store.world_size for step in (-1, 1)}
    return [History.parse(rank, store.read(rank)) for rank in sorted(ranks)]


@atexit.register
def _check_at_exit() -> None:
    """A rank that exits will make no more passes, which is evidence too."""
    store = joined_store()
    has_crashed = hasattr(sys, "last_value")
    if store is None or not (store.is_own and store.outlives_ranks) or has_crashed:
        return
    mine = History.parse(store.rank, store.read(store.rank))
    mine.has_exited = True
    store.update(lambda _: mine.dump())
    for theirs in _neighbours(store):
        # A failed exit would make torchrun kill ranks that may still be saving a checkpoint.
        if error := skipped_pass(theirs, mine):
            logger.error("%s", error)

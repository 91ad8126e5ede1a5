"""Checks that all ranks iterate over the same data, since each picks its samples independently.

A pass is one iteration over a loader. Each rank keeps a short log of its recent passes, called its
history, in the key-value store of torch.distributed. A few times in a pass, it updates that history
and compares it with those of its two neighbours. So the work of a rank does not grow with the world
size, and the later of two ranks sees what the earlier one wrote.

A rank that is merely slower is never reported. Only these two cases are errors:

- The same loader is in different passes on two ranks. Either neither rank has made the other's
  pass, or they are making both at the same point in the program.
- One rank has finished a pass and moved on. The other has reached that later point without it.

A point in the program is a batch of a pass, or a count of the group's collective operations, which
all ranks issue in the same order.
"""

import atexit
import dataclasses
import functools
import itertools
import json
import sys
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from pyshard._base.errors import logger
from pyshard._order.job_store import JobStore, collective_count, connected_store
from pyshard._order.order import Order
from pyshard._order.plans import EpochOffset
from pyshard._storage.cache import digest

# A pass of up to this many batches may be a peek at the data. Because of prefetching threads, two
# ranks at the same step may also appear to be this many batches apart.
MAX_PEEK_BATCHES = 8
_FIRST_REPORT = MAX_PEEK_BATCHES // 2 + 1
_MAX_BATCHES_BETWEEN_REPORTS = 256
_MAX_ENTRIES = 32
_COMPARED_INDICES = 1024
# A GPU rank can queue some collective operations before the other ranks have reached the first.
_MAX_QUEUED_COLLECTIVES = 32

_FIXES = {
    "dataset": "Give every rank the same shards in the same order, with the same filters and "
    "weights; pyshard splits them over the ranks itself",
    "seed": "Use the same seed on every rank; each sample still gets its own augmentation",
    "epoch": "Call set_epoch() with the same epoch before each loop over the loader, and "
    "load_state_dict() on every rank. Without set_epoch(), an extra loop on one rank, or several "
    "calls of next(iter(loader)), move that rank to a later epoch",
    "position": "Call load_state_dict() with the same state on every rank",
}


_Runs = tuple[list[str], list[str]]  # The result of `History.runs` for each of two ranks.


class LaterBatch(NamedTuple):
    """A batch that a rank loaded after it had finished an earlier iteration over some loader.

    If another rank reaches this batch without having run that earlier iteration, it has skipped it.
    """

    finished: int  # How often the rank had finished the earlier pass.
    key: str  # The key of the later pass in the history.
    passes: int  # How many passes with that key came before it.
    batches: int


@dataclasses.dataclass
class Entry:
    """A log entry that says how far one rank has iterated over a loader, and how often.

    Iterations with the same dataset, options, epoch and starting position share one entry.
    """

    description: dict[str, Any]
    may_have_been_dropped: bool = False  # The history was full, so the counts may be too low.
    site: str = ""
    batches: int = 0  # The number of batches in the latest pass, or 0 if it has finished.
    longest: int = 0  # The maximum number of batches. A finished pass is longer than any peek.
    is_nested: bool = True  # Every pass began inside another pass of the same loader.
    is_interleaved: bool = False  # Each rank may advance this loader at its own pace.
    nearly_finished: int = 0
    finished: int = 0
    followed_by: list[LaterBatch] = dataclasses.field(default_factory=list)
    # These times are counts of collective operations, or 0 if they are unknown.
    started_at: int = 0  # When the latest pass began.
    lasted_until: int = 0  # At its latest report, or when the loader began its next pass.
    first_finished_at: int = 0


@dataclasses.dataclass
class History:
    """A log of one rank's recent passes (iterations over loaders), which other ranks can read.

    It is stored as JSON in the key-value store of torch.distributed.
    """

    rank: int
    entries: dict[str, Entry]  # The most recently updated entry is the last.
    has_exited: bool = False

    @classmethod
    def parse(cls, rank: int, text: str | None) -> "History":
        entries, *rest = json.loads(text) if text else [{}]
        return cls(rank, {key: Entry(*values) for key, values in entries.items()}, *rest)

    def dump(self) -> str:
        newest = list(self.entries.items())[-_MAX_ENTRIES:]
        entries = {key: list(vars(entry).values()) for key, entry in newest}
        return json.dumps([entries, self.has_exited], separators=(",", ":"))

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= _MAX_ENTRIES

    def has_run(self, key: str) -> bool:
        return key in self.entries and self.entries[key].longest >= _FIRST_REPORT

    def runs(self, site: str) -> list[str]:
        """Return the keys in `entries` that belong to the loader whose identifier is `site`.

        Iterations that took only a few batches, or that began while the same loader was already
        being iterated, are left out.
        """
        keys = (key for key, e in self.entries.items() if e.site == site and not e.is_nested)
        return list(filter(self.has_run, keys))


class PassCheck:
    """Checks that the neighbouring ranks iterate over the same data as this rank does.

    It logs the progress of one iteration over a loader where other ranks can read it. It raises
    ValueError if their logs show another dataset, seed or epoch, or that one rank has skipped a
    whole iteration.

    Args:
        site: A value that identifies the loader on all ranks.
        batches: The number of batches in the iteration, minus those that a DataLoader prefetches.
        batches_ahead: The number of batches that a DataLoader prefetches.
        is_in_background: True if a background thread iterates, perhaps far ahead of the consumer.
    """

    _most_recent: object = None  # The token of the pass with the latest batch in this process.

    def __init__(
        self,
        store: JobStore,
        order: Order,
        start: EpochOffset,
        *,
        site: object,
        batches: int,
        batches_ahead: int,
        is_nested: bool,
        is_in_worker: bool,
        is_in_background: bool,
    ) -> None:
        self._store, self._order, self._start = store, order, start
        self._site = digest([site])[:12]
        self._is_nested, self._is_in_worker = is_nested, is_in_worker
        # Ranks may draw from several shuffled loaders at random, which a worker cannot see.
        self._may_drift = is_in_background or (is_in_worker and bool(order.shuffle))
        self._peek_may_finish = batches_ahead > 0 and batches <= MAX_PEEK_BATCHES
        self._nearly_finished_at = max(batches - batches_ahead - MAX_PEEK_BATCHES, 1)
        self._next_report = min(_FIRST_REPORT, self._nearly_finished_at)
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
            doubled = max(2 ** (batches - 1).bit_length() + 1, _FIRST_REPORT)  # 5, 9, 17 and so on.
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
                error := _conflict(*pair, self._site)
                or _skipped_pass(*pair)
                or _skipped_pass(*pair[::-1])
            ):
                raise ValueError(error)

    def _record(self, history: History, key: str, is_near_end: bool, is_at_end: bool) -> None:
        is_finished = is_at_end and not self._peek_may_finish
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
                    LaterBatch(other.finished, key, passes, batches),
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
            is_at_end * _FIRST_REPORT,
            is_finished * (MAX_PEEK_BATCHES + 1),
        )
        entry.is_nested &= self._is_nested
        entry.is_interleaved |= self._was_interrupted or self._may_drift
        entry.nearly_finished += is_near_end and not self._is_nearly_finished
        entry.finished += is_finished
        history.entries[key] = entry


def _identity(dataset: Any) -> list[object]:
    """Return values that identify a dataset's samples, so that ranks can compare datasets.

    A resume state records only the length of a Subset or a ConcatDataset. This also looks inside.
    """
    if isinstance(dataset, Subset):
        some = dataset.indices[:: len(dataset) // _COMPARED_INDICES + 1]
        return [*_identity(dataset.dataset), *map(int, some)]
    if isinstance(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in _identity(each)]
    return [Order.of(dataset).fingerprint()]


def _neighbours(store: JobStore) -> list[History]:
    ranks = {(store.rank + step) % store.world_size for step in (-1, 1)}
    return [History.parse(rank, store.read(rank)) for rank in sorted(ranks)]


@atexit.register
def _check_at_exit() -> None:
    """At exit, log an error if this rank never ran a loader that a neighbouring rank finished."""
    store = connected_store()
    has_crashed = hasattr(sys, "last_value")
    if store is None or not (store.is_owner and store.outlives_ranks) or has_crashed:
        return
    mine = History.parse(store.rank, store.read(store.rank))
    mine.has_exited = True
    store.update(lambda _: mine.dump())
    for theirs in _neighbours(store):
        # A failed exit would make torchrun kill ranks that may still be saving a checkpoint.
        if error := _skipped_pass(theirs, mine):
            logger.error("%s", error)


def _conflict(mine: History, theirs: History, site: str) -> str | None:
    """Return an error message if two ranks run a loader with different data, options or epochs."""
    first, second = sorted((mine, theirs), key=lambda history: history.rank)
    runs = first.runs(site), second.runs(site)
    if not (pair := _simultaneous(first, second, runs) or _exclusive(first, second, runs)):
        return None
    one, other = pair
    names = _differing(one, other)
    differences = "; ".join(
        f"the {name} is {one.description[name]} on rank {first.rank}, but "
        f"{other.description[name]} on rank {second.rank}"
        for name in names
    )
    fix = _FIXES.get(names[0], "Create the loader with the same options on every rank")
    return (
        "the ranks disagree about a pass over the data (an iteration over a loader), so samples "
        f"would be lost and repeated: {differences}. {fix}. If each rank is meant to load its own "
        "data, pass rank=0, world_size=1"
    )


def _simultaneous(first: History, second: History, runs: _Runs) -> tuple[Entry, Entry] | None:
    """Detect that two ranks were loading different data or epochs at the same time.

    Returns the two ranks' log entries, or None. Two iterations over a loader ran at the same time
    if both began after the same number of collective operations, such as all-reduces, and another
    such operation took place before either ended.
    """
    for keys in itertools.product(runs[0][-2:], runs[1][-2:]):
        one, other = pair = first.entries[keys[0]], second.entries[keys[1]]
        is_together = 0 < one.started_at == other.started_at < min(e.lasted_until for e in pair)
        if keys[0] != keys[1] and is_together and not any(e.is_interleaved for e in pair):
            return pair
    return None


def _exclusive(first: History, second: History, runs: _Runs) -> tuple[Entry, Entry] | None:
    """Detect that two ranks each last loaded data or an epoch that the other has never loaded.

    One rank then cannot simply be behind the other. Returns the two ranks' log entries, or None.
    """
    if not all(runs) or second.has_run(runs[0][-1]) or first.has_run(runs[1][-1]):
        return None
    if (first.is_full or second.is_full) and set(runs[0]).isdisjoint(runs[1]):
        return None  # One rank may be so far ahead that it has forgotten the other's pass.
    pair = first.entries[runs[0][-1]], second.entries[runs[1][-1]]
    is_short = min(entry.longest for entry in pair) <= MAX_PEEK_BATCHES
    # One rank may only be peeking at another epoch.
    return None if is_short and {"epoch", "position"} >= set(_differing(*pair)) else pair


def _differing(one: Entry, other: Entry) -> list[str]:
    return [name for name, value in one.description.items() if other.description[name] != value]


def _skipped_pass(ahead: History, behind: History) -> str | None:
    """Return an error message if one rank has skipped an iteration over a loader, or else None.

    `ahead` is the log of the rank that finished the iteration, and `behind` that of the other rank.
    """
    for key, entry in _unmatched(ahead, behind).items():
        done = behind.entries[key].nearly_finished if key in behind.entries else 0
        has_passed = any(
            later.finished > done and _has_reached(behind, later, key in behind.entries)
            for later in map(LaterBatch._make, entry.followed_by)
        )
        has_exited = behind.has_exited and not (behind.has_run(key) or behind.is_full)
        is_mutual = not (ahead.is_full or behind.is_full) and _unmatched(behind, ahead)
        if has_passed or has_exited or is_mutual or _is_long_overdue(key, ahead, behind):
            epoch = entry.description["epoch"]
            return (
                f"rank {ahead.rank} has finished a loop over {entry.description['dataset']}"
                f"{'' if epoch is None else f' in epoch {epoch}'} that rank {behind.rank} has "
                "skipped. Each rank loads only its own share, so some samples were never loaded. "
                "To load all samples on one rank, for example for validation, pass rank=0, "
                "world_size=1. Otherwise iterate over the same loaders in the same order on every "
                "rank"
            )
    return None


def _is_long_overdue(key: str, ahead: History, behind: History) -> bool:
    """Return True if one rank finished iterating a loader long ago, and another has not started.

    `ahead` and `behind` are the logs of the two ranks, and `key` names the iteration's log entry.
    Time is counted in collective operations, such as all-reduces, in which both ranks take part.
    """
    *_, latest = ahead.entries.values()
    since = ahead.entries[key].first_finished_at
    is_late = latest.batches == 0 and 0 < since < latest.lasted_until - _MAX_QUEUED_COLLECTIVES
    return is_late and key not in behind.entries and not behind.is_full


def _unmatched(ahead: History, behind: History) -> dict[str, Entry]:
    """Return the log entries of the data that rank `ahead` has loaded more often than `behind`.

    Only recent iterations that ran to the end of their loader count.
    """
    everything = [*ahead.entries.values(), *behind.entries.values()]
    interleaved = {entry.site for entry in everything if entry.is_interleaved}
    absent = Entry({})
    return {
        key: entry
        for key, entry in list(ahead.entries.items())[-_MAX_ENTRIES // 4 :]
        if entry.finished > (other := behind.entries.get(key, absent)).nearly_finished
        and not (other.may_have_been_dropped or {entry.site, other.site} & interleaved)
    }


def _has_reached(history: History, later: LaterBatch, is_known: bool) -> bool:
    """Return True if a rank's log, `history`, shows that it has got past the batch `later`.

    The caller suspects that this rank skipped an iteration over some loader, which another rank
    finished before it loaded that batch. `is_known` is True if the log mentions that iteration.
    """
    keys, (_, key, passes, batches) = list(history.entries), later
    if (entry := history.entries.get(key)) is None:
        return False
    is_long_ago = key in keys[: _MAX_ENTRIES // 2] or entry.finished > passes + 1
    if history.is_full and is_long_ago and not is_known:
        return False  # The history may have dropped the pass that seems to be missing.
    is_in_pass = key == keys[-1] and entry.finished == passes
    return entry.finished > passes or (is_in_pass and entry.batches > batches + MAX_PEEK_BATCHES)
